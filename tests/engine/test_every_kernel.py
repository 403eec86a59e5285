"""Each compiled kernel a few times, and no more: this is what scripts/sanitize runs.

Nothing here calls a 16-bit cuBLAS GEMM, since racecheck can abort on one.
"""

import pytest
import torch
from elementwise_checks import assert_pass_is_right
from launches import pass_of, require, takes_low_rank
from support import HALVES, KERNELS, assert_rounded_once, example_gates

from cutlass_glu._bench.reference import gated
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._gates.definition import find_activation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_gemm(kernel):
    require(kernel)
    purpose, rank = pass_of(kernel), 24 if takes_low_rank(kernel) else 0
    with forced_kernel(kernel):
        for dtype in HALVES:
            assert_pass_is_right(purpose, 200, 584, 264, dtype, "gelu", "gate_last", rank=rank)
            assert_pass_is_right(purpose, 65, 517, 97, dtype, offsets=(1, 2, 3))
        if "pingpong" in kernel:
            # Three tiles or more for each block, so that both consumers go on to another.
            assert_pass_is_right(purpose, 2900, 72, 3400, torch.bfloat16, bias=False)


def assert_elementwise_kernels_are_right(dtype, activation):
    for n in (264, 97):
        gate, value, y = torch.randn(3, 200, n, device="cuda", dtype=dtype)
        assert passes._try_gate("_gate_pass", find_activation(activation), gate, value, y)
        assert_rounded_once(y, gated(activation, gate.double(), value.double()))
        assert_pass_is_right(None, 200, 64, n, dtype, activation)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_the_elementwise_kernels(dtype):
    assert_elementwise_kernels_are_right(dtype, "silu")


@pytest.mark.parametrize(
    "kernel",
    [
        "sm90_pingpong_128x80x64_cluster1x2x1",
        "sm90_pingpong_down_64x64x64",
        "sm90_decode_16x64x64_cluster1x1x2",
        "sm80_multistage_128x64x32",
        "elementwise",
    ],
)
@pytest.mark.filterwarnings("error:cutlass_glu")  # Which says that plain torch ops ran.
def test_each_kind_of_kernel_with_a_users_gate(kernel):
    name = example_gates()["mish_glu"].name
    if kernel == "elementwise":
        assert_elementwise_kernels_are_right(torch.float16, name)
        return
    require(kernel)
    with forced_kernel(kernel):
        assert_pass_is_right(pass_of(kernel), 200, 584, 264, torch.float16, name)
