"""Every kernel of the training passes, forced in turn, on matrices that are windows of larger ones."""

import itertools

import pytest
import torch
from support import ACTIVATIONS, HALVES, KERNELS, LAYOUTS, kernels_for, mlp

from cutlass_glu import _dual_gemm, _fallback
from cutlass_glu._arguments import Tensors, check, find_activation
from cutlass_glu._backend import forced_kernel
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._library import native
from cutlass_glu._reference import TORCH_ACTIVATIONS, merged, trainable

pytestmark = pytest.mark.gpu

GUARD = 77.0


@pytest.fixture(params=[*kernels_for(Pass.SAVE, Pass.RECOMPUTE, Pass.DOWN), "elementwise"])
def purpose(request):
    """None for the gate's own backward kernel."""
    if request.param == "elementwise":
        yield None
        return
    if request.param.startswith("sm90") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this kernel needs Hopper")
    with forced_kernel(request.param):
        yield Pass(native.KERNEL_PASSES[KERNELS.index(request.param)])


def window(like, m, n, fill, offset=8):
    """Rows start `offset` elements past a 16-byte boundary."""
    frame = like.new_full((m + 2, n + -n % 8 + 16), fill)
    return frame[1:-1, offset : offset + n]


def framed_in_nan(matrix):
    return window(matrix, *matrix.shape, torch.nan).copy_(matrix)


def assert_pass_is_right(
    purpose, m, k, n, dtype, activation="silu", layout=None, bias=True, offsets=(8, 8, 8)
):
    """An offset of None leaves that result out."""
    tensors, known = mlp(m, k, n, "cuda", dtype, bias), find_activation(activation)
    exact = trainable(tensors, torch.float64)
    gate, value = (torch.nn.functional.linear(exact.x, *pair) for pair in (exact[1:4:2], exact[2:5:2]))
    writes = [None if offset is None else window(tensors.x, m, n, GUARD, offset) for offset in offsets]
    sums, dy = [], framed_in_nan(torch.randn(m, n).to(tensors.x))

    if purpose in (Pass.SAVE, Pass.RECOMPUTE):
        call = check(merged(Tensors(*tensors[:5]), layout), activation, layout)
        assert _dual_gemm.run_pass(call, "dual_gemm", purpose, writes, dy)
    else:
        saved = [framed_in_nan(branch.detach().to(dtype)) for branch in (gate, value)]
        gate, value = (branch.double().requires_grad_() for branch in saved)
        if purpose is Pass.DOWN:
            dout, down = framed_in_nan(torch.randn_like(tensors.x)), framed_in_nan(tensors.w.T)
            assert _dual_gemm.run_down(known, "dual_gemm", dout, down, saved, writes)
            dy = dout.double() @ down.double()
        else:
            sums = [window(dy, 1, n, GUARD)[0] for _ in range(2)] if bias else []
            _fallback.gate_backward(known, *saved, dy, writes, sums or [None, None])

    y = TORCH_ACTIVATIONS[activation](gate) * value
    branches = (gate, value) if purpose is Pass.SAVE else torch.autograd.grad(y, (gate, value), dy.double())
    # Only a gate of nearly zero can fall on the other side of relu's step.
    unsure = (gate.abs() < 1e-5) & (activation == "relu")
    eps = torch.finfo(dtype).eps
    for found, expected in zip(writes, (*branches, y), strict=True):
        if found is not None:
            torch.testing.assert_close(torch.where(unsure, expected, found), expected, rtol=eps, atol=1e-3)
    for found, terms in zip(sums, branches, strict=False):
        torch.testing.assert_close(found.double(), terms.sum(0), rtol=eps, atol=1e-3 * m**0.5)
    for found in (*writes, *sums):
        if found is not None:
            found.fill_(GUARD)
            assert (found._base == GUARD).all()


def test_every_activation_dtype_layout_and_bias(purpose):
    cases = itertools.product(HALVES, (False, True), ACTIVATIONS)
    for (dtype, bias, activation), layout in zip(cases, itertools.cycle(LAYOUTS)):
        assert_pass_is_right(purpose, 300, 256, 520, dtype, activation, layout, bias)


EDGES = [
    (1, 512, 8),
    (1, 8, 1),
    (7, 576, 1365),
    (17, 1000, 2730),
    (129, 72, 100),
    (385, 64, 3416),
    (65, 517, 97),
]


def test_ragged_edges(purpose):
    for sizes, dtype in zip(EDGES, itertools.cycle(HALVES)):
        assert_pass_is_right(purpose, *sizes, dtype)


def test_misaligned_or_absent_results_alone(purpose):
    for offsets in [(1, 8, 8), (8, 2, 8), (8, 8, 3), (None, 8, 8), (8, None, None), (None, None, 5)]:
        assert_pass_is_right(purpose, 150, 64, 203, torch.bfloat16, offsets=offsets)


@pytest.mark.parametrize("k", [8, 520])
def test_many_waves(purpose, k):
    assert_pass_is_right(purpose, 4500, k, 3001, torch.bfloat16)
