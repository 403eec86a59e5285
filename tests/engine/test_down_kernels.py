"""The kernels for a 16-bit down projection: each forced in turn, and where the planner takes one."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from elementwise_checks import framed_in_nan
from launches import require
from support import (
    HALVES,
    assert_rounded_once,
    assert_same,
    kernels_for,
    kernels_launched,
    misaligned,
    mlp,
    poison_next_output,
    run,
)

from cutlass_glu import backend, gate, gated_mlp, glu
from cutlass_glu._bench.reference import GradientOracle, step_results, trainable
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def dual_gemms_in(function):
    return sum("dual_gemm_kernel" in name for name in kernels_launched(function))


def assert_projects_y(tensors):
    exact = F.linear(glu(*tensors.layer()).double(), tensors.down.double())
    exact += 0 if tensors.down_bias is None else tensors.down_bias
    poison_next_output(exact.to(tensors.x.dtype))
    assert_rounded_once(out := run(tensors), exact)
    assert_same(run(tensors), out)


@pytest.mark.parametrize("kernel", kernels_for(Pass.LINEAR))
def test_ragged_edges_in_windows_of_nan(kernel):
    require(kernel)
    edges = [(1, 8, 512), (7, 1365, 520), (17, 97, 2056), (64, 2730, 1000), (203, 264, 584)]
    for (m, k, n), (dtype, bias) in zip(edges, itertools.cycle(itertools.product(HALVES, (True, False)))):
        tensors = mlp(m, k, n, "cuda", dtype, bias)
        tensors = tensors._replace(
            **{name: framed_in_nan(getattr(tensors, name)) for name in ("x", "w", "v", "down")}
        )
        with forced_kernel(kernel):
            assert_projects_y(tensors)
    with forced_kernel(kernel):
        assert dual_gemms_in(lambda: run(tensors)) == 2


@pytest.mark.parametrize(("m", "count"), [(1, 2), (16, 2), (2048, 1)])
def test_the_planner_takes_one_for_few_tokens(m, count):
    tensors = mlp(m, 2048, 8192, "cuda")
    for setting, expected in (("auto", count), ("dual_gemm", count), ("fallback", 0)):
        with backend(setting):
            assert dual_gemms_in(lambda: run(tensors)) == expected


def test_a_call_that_must_first_be_prepared_gives_the_same_bits(dual_gemm):
    @gate
    def halved_reglu(gate, value):
        return 0.5 * torch.relu(gate) * value

    tensors = mlp(4, 2048, 8192, "cuda")
    assert_same(run(tensors._replace(x=misaligned(tensors.x))), run(tensors))
    assert_same(run(tensors, halved_reglu), run(tensors, halved_reglu))  # The first loads its kernel.


@pytest.mark.parametrize(("n", "h"), [(0, 16), (24, 0)])
def test_an_empty_projection_of_a_batch(dual_gemm, n, h):
    x, w, v, *_ = mlp(6, 16, n, "cuda")
    bias = torch.randn(h).to(x)
    assert_same(gated_mlp(x.view(2, 3, 16), w, v, x.new_ones(h, n), down_bias=bias), bias.expand(2, 3, h))


def test_a_weight_that_it_cannot_read_is_left_to_cublas(dual_gemm):
    tensors = mlp(4, 2048, 8192, "cuda")
    expected = run(tensors)
    for down in (tensors.down.T.contiguous().T, misaligned(tensors.down)):
        other = tensors._replace(down=down)
        assert dual_gemms_in(lambda other=other: run(other)) == 1
        torch.testing.assert_close(run(other), expected, rtol=0.02, atol=0.02)


def test_a_training_step_with_few_tokens(dual_gemm):
    tensors = mlp(16, 2048, 8192, "cuda")
    leaves, dout = trainable(tensors), torch.randn_like(tensors.x)
    assert dual_gemms_in(lambda: run(leaves)) == 2
    assert GradientOracle(tensors, "silu", dout).faults(step_results(run(leaves), leaves.given(), dout)) == []
