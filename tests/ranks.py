"""Checks that every rank of a process group runs. Started by test_distributed.py, under torchrun."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from support import LAYOUTS, distance, mlp, recorded_layers, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from cutlass_glu import GatedMLP, glu, patch, unpatch
from cutlass_glu._bench.reference import merged_mlp, trainable

DEVICE = sys.argv[1]
DTYPE, TOLERANCE = (torch.float64, 1e-12) if DEVICE == "cpu" else (torch.bfloat16, 2e-2)


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(64, 128),
            nn.Linear(64, 128),
            nn.Linear(128, 64),
        )

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(64, 256), nn.Linear(128, 64)

    def forward(self, x):
        return self.down_proj(nn.functional.glu(self.gate_up_proj(x)))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert distance(whole(one), other.double()) < TOLERANCE


def check_functions(mesh):
    columns = {"x": Replicate(), "down": Shard(1), "down_bias": Replicate()}
    plans = [
        lambda name: columns.get(name, Shard(0)),
        lambda name: Shard(0) if name == "x" else columns.get(name, Shard(0)),
        lambda name: Shard(0) if name == "x" else Replicate(),
        lambda name: Shard(1) if name in ("x", "w") else Replicate(),
    ]
    for plan, layout, down, n in itertools.product(plans, LAYOUTS, (False, True), (128, 7)):
        leaves = trainable(merged_mlp(mlp(9, 64, n, DEVICE, DTYPE, down=down), layout))
        shards = {
            name: distribute_tensor(t.detach(), mesh, [plan(name)]).requires_grad_()
            for name, t in leaves.given().items()
        }
        out, exact = run(leaves._replace(**shards), layout=layout), run(leaves, layout=layout)
        if plan is plans[0] and layout in (None, "interleaved") and n == 128:
            assert out.placements[0].is_partial() or out.placements == (Shard(1),) or mesh.size() == 1
        for result in (out.full_tensor(), exact):
            result.square().sum().backward()
        assert_close(
            [out, *(t.grad for t in shards.values())], [exact, *(t.grad for t in leaves.given().values())]
        )

    x, w, v = (distribute_tensor(t, mesh, [Shard(0)]) for t in mlp(8, 64, 128, DEVICE, DTYPE)[:3])
    expected = glu(*map(whole, (x, w, v)))
    assert_close([torch.ops.cutlass_glu.forward(x, w, v)], [expected])
    with pytest.raises(TypeError, match="x is an ordinary tensor; expected a DTensor"):
        glu(whole(x), w, v)


def check_model(build, parallelise, fuses=True, shares_batch=False):
    reference = nn.Sequential(build(), build()).to(DEVICE, DTYPE)
    model = copy.deepcopy(reference)
    patch(model)
    model = parallelise(model)
    x = torch.randn(8, 5, 64).to(DEVICE, DTYPE)
    part = (lambda t: t.chunk(dist.get_world_size())[dist.get_rank()]) if shares_batch else lambda t: t
    with recorded_layers() as calls:
        out = model(part(x))
    assert len(calls) == 2 * fuses
    exact = reference(x)
    out.square().mean().backward()
    exact.square().mean().backward()
    assert_close(
        [out, *(p.grad for p in model.parameters())], [part(exact), *(p.grad for p in reference.parameters())]
    )


def check_models(mesh):
    def sharded(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def sharded_then_patched(model):
        unpatch(model)
        assert patch(sharded(model)).patched == ["0", "1"]
        return model

    def tensor_parallel(model, gathers=False):
        columns = {"output_layouts": Replicate()} if gathers else {}
        for block in model:
            plan = {name: ColwiseParallel(**columns) for name, _ in block.named_children()}
            plan["down_proj"] = RowwiseParallel(input_layouts=Replicate() if gathers else None)
            parallelize_module(block, mesh, plan)
        return model

    ours = [lambda layout=layout: GatedMLP(64, 128, True, layout=layout) for layout in LAYOUTS]
    for build in (Split, Merged, ours[0]):
        check_model(build, nn.parallel.DistributedDataParallel, shares_batch=True)
        check_model(build, sharded, shares_batch=True)
    check_model(Split, sharded_then_patched, shares_batch=True)
    for build in (Split, *ours):
        check_model(build, tensor_parallel)
    check_model(Merged, lambda model: tensor_parallel(model, gathers=True))
    assert patch(tensor_parallel(nn.Sequential(Split().to(DEVICE)))).patched == ["0"]
    if mesh.size() > 1:
        with pytest.raises(RuntimeError, match="pairs the wrong rows"):
            check_model(Merged, tensor_parallel)
        assert "pairs the wrong rows" in patch(tensor_parallel(nn.Sequential(Merged()))).skipped["0"]


dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
torch.manual_seed(0)
world = init_device_mesh(DEVICE, (dist.get_world_size(),))
check_functions(world)
check_models(world)
print(f"rank {dist.get_rank()} passed")
dist.destroy_process_group()
