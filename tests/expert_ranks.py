"""Patched experts under DDP and FSDP2, and ours under transformers' expert parallelism, for torchrun."""

import copy
import sys

import torch
import torch.distributed as dist
from families import TOKENS, logits, transformers
from mixtures import recorded_experts, sets_in
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from cutlass_glu import patch


def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)


def step(model, tokens=TOKENS):
    out = model(tokens, labels=tokens)
    out.loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return out.logits, [one.full_tensor() if hasattr(one, "full_tensor") else one for one in gradients]


def check_ddp(reference, patch_first):
    """Each rank has its own sequence, so short that some experts get none of its tokens."""
    model, tokens = copy.deepcopy(reference), TOKENS[:, :2]
    report = patch(model) if patch_first else None
    wrapped = DistributedDataParallel(model)
    assert len((report or patch(wrapped)).patched) == 2
    for _ in range(2):
        model.zero_grad()
        with recorded_experts() as calls:
            _, found = step(wrapped, tokens[dist.get_rank(), None])
        assert len(calls) == 2
        torch.testing.assert_close(found, step(copy.deepcopy(reference), tokens)[1], rtol=1e-4, atol=2e-5)


def check_fsdp(reference, patch_first, shards_sets):
    model, mesh = copy.deepcopy(reference), init_device_mesh("cpu", (dist.get_world_size(),))
    report = patch(model) if patch_first else None
    for module in (*(sets_in(model).values() if shards_sets else ()), *model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert (report or patch(model)).patched == [*sets_in(model)]
    with recorded_experts() as calls:
        found = step(model)
    assert len(calls) == 2
    torch.testing.assert_close(found, step(copy.deepcopy(reference)), rtol=1e-4, atol=2e-5)


def check_fsdps_casts(reference):
    """They reach experts that ignore autocast."""
    model, mesh = copy.deepcopy(reference), init_device_mesh("cpu", (dist.get_world_size(),))
    patch(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with recorded_experts() as calls:
        _, gradients = step(model)
    assert [call.layer.w.dtype for call in calls] == [torch.bfloat16] * 2
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients)


@torch.no_grad()
def check_expert_parallelism(reference, implementation):
    plan = DistributedConfig(tp_size=dist.get_world_size(), enable_expert_parallel=True)
    model = load(distributed_config=plan, experts_implementation=implementation)
    report = patch(model)
    assert [*report.skipped] == [*sets_in(model)]
    assert all("DTensors" in reason for reason in report.skipped.values())
    with recorded_experts() as calls:
        torch.testing.assert_close(logits(model), logits(reference), rtol=1e-4, atol=2e-5)
    assert [len(call.layer.w) for call in calls] == [3, 3] * (implementation == "cutlass_glu")


dist.init_process_group("gloo")
whole = load()
for first in (True, False):
    check_ddp(whole, first)
    for each in (True, False):
        check_fsdp(whole, first, each)
check_fsdps_casts(whole)
for name in ("grouped_mm", "cutlass_glu"):
    check_expert_parallelism(whole, name)
print(f"rank {dist.get_rank()} passed")
dist.barrier()
dist.destroy_process_group()
