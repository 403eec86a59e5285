"""Experts under DDP, FSDP2 and the example's expert parallelism. Run it with torchrun."""

import itertools
import runpy
import sys
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from experts import WEIGHTS, loop, merge, mixture, step
from routed_models import COUNT, Model, assert_near, backward, batch, exact_twin
from support import EXAMPLES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
DTYPE, TOLERANCE = (torch.float32, 1e-5) if DEVICE == "cpu" else (torch.bfloat16, 4e-2)
# The parameters are float32. FSDP2 casts them itself, and under DDP autocast does.
AUTOCAST = partial(torch.autocast, DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def with_ddp(model, **options):
    return DistributedDataParallel(model, **options), AUTOCAST


def with_compiled_ddp(model):
    torch.compiler.reset()
    return torch.compile(DistributedDataParallel(model), backend="aot_eager"), AUTOCAST


def with_fsdp(model, shards_sets):
    mesh = init_device_mesh(DEVICE, (RANKS,))
    for module in (*(block.experts for block in model.blocks if shards_sets), *model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(DTYPE, torch.float32))
    return model, nullcontext


def batches(last_rank):
    """One for each rank."""
    given = [batch(0 if last_rank == "has no tokens" and r == RANKS - 1 else 150 + r) for r in range(RANKS)]
    if last_rank == "chooses no expert":
        given[-1][1].fill_(COUNT)
    return given


def check_data_parallelism(wrap, **options):
    """A rank that gave some parameter no gradient would hang, or fail in the step after."""
    model = Model(**options)
    twin, (wrapped, around) = exact_twin(model), wrap(model.to(DEVICE))
    for last_rank in ("is as the others", "has no tokens", "chooses no expert", "is as the others"):
        given = batches(last_rank)
        model.zero_grad()
        for weight in twin.parameters():
            weight.grad = torch.zeros_like(weight)
        exact_dx = [backward(twin, *own) if len(own[0]) else own[0] for own in given][RANK]
        dx = backward(wrapped, *given[RANK], around)
        gradients = [weight.grad for weight in model.parameters()]
        whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in gradients]
        assert_near(
            [dx, *whole], [exact_dx, *(weight.grad / RANKS for weight in twin.parameters())], TOLERANCE
        )


def check_expert_parallelism(parallel_moe, tokens, chosen):
    """Rank r has `tokens[r]` tokens, which choose among the first `chosen` of six experts."""
    whole = mixture(DEVICE, DTYPE, tokens=sum(tokens), experts=6, top_k=3, bias=False)
    whole.expert_ids.remainder_(chosen)
    dout = torch.randn(sum(tokens), 56).to(whole.x)
    exact = step(whole.changed(torch.Tensor.double), dout, loop)
    exact["w"] = merge(exact["w"], exact["v"], "gate_first")

    def share(name, tensor):
        return (tensor.chunk(RANKS) if name in WEIGHTS else tensor.split(tokens))[RANK]

    def run(own):
        return parallel_moe(own.x, own.w, own.down, own.expert_ids, own.expert_weights)

    whole = whole.merged("gate_first")
    own = whole._replace(**{name: share(name, tensor) for name, tensor in whole.given().items()})
    found = step(own, share("out", dout), run)
    assert_near(found.values(), [share(name, exact[name]).cpu() for name in found], TOLERANCE)


dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
CHECKPOINTS = [None, *(partial(checkpoint, use_reentrant=kind) for kind in (False, True))]
WRAPPERS = [
    with_ddp,
    partial(with_ddp, static_graph=True, gradient_as_bucket_view=True),
    partial(with_fsdp, shards_sets=False),
    partial(with_fsdp, shards_sets=True),
]
for wrapper, recomputes, around_blocks in itertools.product(WRAPPERS, (False, True), CHECKPOINTS):
    check_data_parallelism(wrapper, recompute=recomputes, around=around_blocks)
if DEVICE == "cpu":
    check_data_parallelism(with_compiled_ddp)

example = runpy.run_path(str(EXAMPLES / "expert_parallel.py"))["parallel_moe"]
# With two ranks, the first three experts are all on the first.
for counts, experts in itertools.product(([90, 71], [90, 0]), (6, 3)):
    check_expert_parallelism(example, counts[:RANKS], experts)
print(f"rank {RANK} passed")
dist.barrier()
dist.destroy_process_group()
