"""Trains a stack of gated MLPs with FSDP2:  torchrun --standalone --nproc-per-node 2 examples/fsdp.py"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import cutlass_glu

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
model = torch.nn.Sequential(
    cutlass_glu.GatedMLP(128, 512), torch.nn.RMSNorm(128), cutlass_glu.GatedMLP(128, 512)
)
# The weights stay in float32, and are gathered in bfloat16, which the kernel takes.
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

torch.manual_seed(dist.get_rank())
x = torch.randn(64, 128, device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(10):
    loss = torch.nn.functional.mse_loss(model(x).float(), x.flip(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}")
dist.barrier()  # Without this, a thread of gloo's may still hold a tensor as Python exits, and abort.
dist.destroy_process_group()
