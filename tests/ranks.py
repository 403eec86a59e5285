"""Checks that every rank of a process group runs. Started by test_distributed.py, under torchrun."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import LAYOUTS, distance, mlp, recorded_layers, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu import GatedMLP, glu, patch, unpatch
from cutlass_glu._bench.reference import merged_mlp, trainable
from cutlass_glu._models.graphs import fuse_glus

DEVICE = sys.argv[1]
DTYPE, TOLERANCE = (torch.float64, 1e-12) if DEVICE == "cpu" else (torch.bfloat16, 2e-2)
BY_COLUMNS = dict.fromkeys(("w", "v", "b", "c"), Shard(0)) | {"down": Shard(1)}
BY_TOKENS = {"x": Shard(0)}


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


def sharded_mlp(mesh, placements, layout=None, n=128):
    """Those that are not named are replicated."""
    tensors = merged_mlp(mlp(8, 64, n, DEVICE, DTYPE), layout)
    shards = {
        name: distribute_tensor(tensor, mesh, [placements.get(name, Replicate())])
        for name, tensor in tensors.given().items()
    }
    return trainable(tensors._replace(**shards))


def check_inference_mode(mesh):
    for placements in (BY_COLUMNS, BY_TOKENS, BY_COLUMNS | BY_TOKENS):
        tensors = sharded_mlp(mesh, placements)
        dense = tensors._make(map(whole, tensors))
        with torch.inference_mode():
            tensors = tensors._replace(x=tensors.x.clone())
            found = torch.ops.cutlass_glu.forward(*tensors[:5]), glu(*tensors[:5])
            assert found[0].placements == found[1].placements
            assert_close(found, [glu(*dense[:5])] * 2)
            out = torch.ops.cutlass_glu._layer(*tensors, "silu", None, False, None)
            assert_close([out], [run(dense)])


def check_flops(mesh):
    def counts(function, tensors):
        with FlopCounterMode(display=False) as forward:
            out = function(tensors)
        with FlopCounterMode(display=False) as backward:
            out.sum().backward()
        with torch.inference_mode(), FlopCounterMode(display=False) as inference:
            function(tensors)
        return [counter.get_total_flops() for counter in (forward, backward, inference)]

    for placements in (BY_COLUMNS, BY_TOKENS, {}):
        expected = counts(lambda tensors: swiglu(*tensors), sharded_mlp(mesh, placements))
        assert counts(run, sharded_mlp(mesh, placements)) == expected
    uneven = sharded_mlp(mesh, BY_COLUMNS, n=7)
    assert counts(run, uneven) == counts(run, trainable(uneven._make(map(whole, uneven))))


def swiglu(x, w, v, b, c, down, down_bias):
    return F.linear(F.silu(F.linear(x, w, b)) * F.linear(x, v, c), down, down_bias)


def merged_swiglu(x, w, *_):
    gate, value = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * value


def check_compile_backend(mesh):
    def check(function, tensors, count):
        counts = []

        def backend(graph, inputs):
            counts.append(fuse_glus(graph))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        outs = compiled(*tensors), function(*tensors)
        assert (counts, outs[0].placements) == ([count], outs[1].placements)
        leaves = [tensors.x, tensors.w]
        found, expected = ([out, *torch.autograd.grad(whole(out).square().sum(), leaves)] for out in outs)
        assert_close(found, map(whole, expected))

    for placements in (BY_COLUMNS, BY_TOKENS):
        check(swiglu, sharded_mlp(mesh, placements), 1)
        check(lambda *tensors: swiglu(*tensors[:6], None), sharded_mlp(mesh, placements), 1)
    check(merged_swiglu, sharded_mlp(mesh, BY_TOKENS, "gate_first"), 1)
    if mesh.size() > 1:  # The op would gather these weights, where torch gathers the smaller branches.
        check(merged_swiglu, sharded_mlp(mesh, BY_COLUMNS, "gate_first"), 0)
        check(swiglu, sharded_mlp(mesh, dict.fromkeys(("x", "w", "v"), Shard(1))), 0)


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
check_inference_mode(world)
check_flops(world)
check_compile_backend(world)
check_models(world)
print(f"rank {dist.get_rank()} passed")
dist.barrier()
dist.destroy_process_group()
