import pytest
import torch

from cutlass_glu import explain, glu
from cutlass_glu._library import MISSING, native
from cutlass_glu._reference import TORCH_ACTIVATIONS, Oracle, merged, random_layer

ACTIVATIONS = list(TORCH_ACTIVATIONS)
LAYOUTS = [None, "gate_first", "gate_last", "interleaved"]
HALVES = [torch.float16, torch.bfloat16]
KERNELS = [] if MISSING else native.KERNELS

needs_library = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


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
