"""Each compiled kernel a few times, and no more: this is what scripts/sanitize runs."""

import pytest
import torch
from elementwise_checks import assert_pass_is_right
from launches import pass_of, require
from support import HALVES, KERNELS, assert_accurate, layer

from cutlass_glu import backend
from cutlass_glu._backend import forced_kernel

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_gemm(kernel):
    require(kernel)
    purpose, rank = pass_of(kernel), 24 if "pingpong" in kernel else 0
    with forced_kernel(kernel):
        for dtype in HALVES:
            assert_pass_is_right(purpose, 200, 584, 264, dtype, "gelu", "gate_last", rank=rank)
            assert_pass_is_right(purpose, 65, 517, 97, dtype, offsets=(1, 2, 3))
        if (
            "pingpong" in kernel
        ):  # Three tiles or more for each block, so that both consumers go on to another.
            assert_pass_is_right(purpose, 2900, 72, 3400, torch.bfloat16, bias=False)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_the_elementwise_kernels(dtype):
    for n in (264, 97):
        with backend("fallback"):
            assert_accurate(layer(200, 64, n, "cuda", dtype))
        assert_pass_is_right(None, 200, 64, n, dtype)
