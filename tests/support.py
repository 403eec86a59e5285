import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from cutlass_glu import explain, gated_mlp, glu
from cutlass_glu._bench.reference import (
    TORCH_ACTIVATIONS,
    GradientOracle,
    Oracle,
    merged,
    merged_mlp,
    random_layer,
    random_mlp,
    trainable,
)
from cutlass_glu._codegen.tiles import Format, Pass
from cutlass_glu._engine import padding
from cutlass_glu._engine.library import MISSING, native
from cutlass_glu._gates.export import gates_in
from cutlass_glu._models import fusion
from cutlass_glu._ops.autograd import run as run_layer
from cutlass_glu._spec.layer import Layer

EXAMPLES = Path(__file__).parents[1] / "examples"
ACTIVATIONS = list(TORCH_ACTIVATIONS)
LAYOUTS = [None, "gate_first", "gate_last", "interleaved"]
HALVES = [torch.float16, torch.bfloat16]
KERNELS = [] if MISSING else native.KERNELS
DENSE_PASSES = Pass.FORWARD, Pass.SAVE, Pass.RECOMPUTE, Pass.DOWN
EXPERT_PASSES = Pass.EXPERT_UP, Pass.EXPERT_UP_BY_K, Pass.EXPERT_DOWN, Pass.EXPERT_DOWN_BY_K
EXPERT_GRADIENT_PASSES = Pass.EXPERT_BRANCHES, Pass.EXPERT_BRANCHES_BY_K, Pass.EXPERT_WEIGHTS
FLOAT8_PASSES = Pass.FORWARD, Pass.LINEAR, Pass.EXPERT_UP, Pass.EXPERT_DOWN

needs_library = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)
each_mode = pytest.mark.parametrize(
    ("down", "recompute"),
    [(False, False), (False, True), (True, False), (True, True)],
    ids=["glu", "glu-recompute", "mlp", "mlp-recompute"],
)


def example_gates():
    return gates_in(EXAMPLES / "gates.py")


def kernels_for(*purposes, family="half"):
    return [
        name
        for index, name in enumerate(KERNELS)
        if native.KERNEL_PASSES[index] in purposes and Format(native.KERNEL_FORMATS[index]).family == family
    ]


def layer(m, k, n, device="cpu", dtype=torch.bfloat16, bias=True):
    return random_layer(m, k, n, bias=bias, dtype=dtype, device=device)


def poison_next_output(like):
    """The allocator hands back the block that it freed last, which might otherwise hold the right answer."""
    torch.full(like.shape, torch.nan, dtype=like.dtype, device=like.device)


def assert_accurate(tensors, activation="silu", layout=None, oracle=None):
    """Stores the split `tensors` in `layout`, and holds y to the accuracy of the backend that ran."""
    oracle = oracle or Oracle(tensors, activation, one_gemm=layout is not None)
    arguments = merged(tensors, layout)
    route = explain(*arguments, activation=activation, layout=layout)
    poison_next_output(oracle.exact.to(tensors.x.dtype))
    y = glu(*arguments, activation=activation, layout=layout)
    assert (y.shape, y.dtype, y.is_contiguous()) == (oracle.exact.shape, tensors.x.dtype, True)
    assert oracle.accepts(y, route.backend), (route, activation, layout, oracle.error(y), oracle.eager_error)
    return y


def assert_rounded_once(y, exact):
    """Element by element, so it also suits outputs too small for a stable norm."""
    torch.testing.assert_close(y.double(), exact, rtol=torch.finfo(y.dtype).eps, atol=3e-4)


def mlp(m, k, n, device="cpu", dtype=torch.bfloat16, bias=True, down=True):
    tensors = random_mlp(m, k, n, bias=bias, dtype=dtype, device=device)
    return tensors if down else tensors._replace(down=None, down_bias=None)


def run(tensors, activation="silu", layout=None, recompute=False):
    """`gated_mlp`, or `glu` if there is no down projection."""
    x, w, v, b, c, down, down_bias = tensors
    options = {"activation": activation, "layout": layout, "recompute": recompute}
    return (
        glu(x, w, v, b, c, **options)
        if down is None
        else gated_mlp(x, w, v, down, b, c, down_bias, **options)
    )


def with_last_columns_as_term(tensors, rank, layout=None, recompute=False):
    """A layer's own last columns make a low-rank term whose exact result is known."""
    x, w, v, *others = tensors
    first, last = (
        [None if t is None else t[:, part].contiguous() for t in (x, w, v)]
        for part in (slice(-rank), slice(-rank, None))
    )
    return run_layer(Layer(*first, *(*others, None, None)[:4], "silu", layout, recompute, None, *last))


def step(tensors, dout=None, activation="silu", layout=None, recompute=False):
    """The output and every gradient, named as GradientOracle names them."""
    leaves = trainable(tensors)
    out = run(leaves, activation, layout, recompute)
    dout = torch.randn_like(out) if dout is None else dout
    gradients = torch.autograd.grad(out, [*leaves.given().values()], dout)
    return {"out": out.detach(), **dict(zip(leaves.given(), gradients, strict=True))}


@contextmanager
def new_memory_is_nan():
    """So that neither a missing store nor a read of padding can go unseen."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*CuBLAS.*")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def pad_as_on_a_gpu(monkeypatch):
    # On some CPUs oneDNN reads past a row's end, into the padding. cuBLAS does not.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(padding, "padded_width", lambda n, _: n + -n % 32 if n % 8 else n)


def assert_gradients_accurate(tensors, activation, layouts, recompute):
    """Stores the split `tensors` in each of `layouts`, and returns the random dout that it used."""
    dout = torch.randn(len(tensors.x), len(tensors.w if tensors.down is None else tensors.down)).to(tensors.x)
    oracle = GradientOracle(tensors, activation, dout)
    for layout in layouts:
        with new_memory_is_nan():
            results = step(merged_mlp(tensors, layout), dout, activation, layout, recompute)
        faults = oracle.faults(results, layout)
        assert not faults, f"{activation}, {layout}: {faults}"
        assert all(result.is_contiguous() and result.dtype == dout.dtype for result in results.values())
    return dout


def row_strided(tensor):
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 24)[..., 8:-16].copy_(tensor)


def misaligned(tensor):
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 8)[..., 1:-7].copy_(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def every_other(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def sliced_in_front(tensor):
    return tensor.repeat_interleave(2, dim=0)[::2]


VIEWS = [row_strided, misaligned, transposed, every_other, sliced_in_front]


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def kernels_launched(function):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def gradients(leaves, function, dout=None):
    out = function(leaves)
    dout = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out) if dout is None else dout
    return out, *torch.autograd.grad(out, [t for t in leaves.given().values() if t.requires_grad], dout)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@contextmanager
def recorded_layers():
    """The arguments of each call that a module gives to the op."""
    calls, original = [], fusion.run_layer
    with mock.patch.object(fusion, "run_layer", lambda given: calls.append(given) or original(given)):
        yield calls


def allowing_unfused():
    """For a test in which a block is meant to run its own code, which `dual_gemm` refuses."""
    return mock.patch.object(fusion, "_why_refused", return_value=None)


def distance(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def run_python(script, *arguments, ranks=None):
    """What it prints. With `ranks`, under torchrun."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    done = subprocess.run(
        [sys.executable, *launcher, script, *arguments], capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout
