"""Each compiled kernel a few times, and no more: this is what scripts/sanitize runs.

Nothing here calls a 16-bit cuBLAS GEMM, since racecheck can abort on one.
"""

import random

import pytest
import torch
from elementwise_checks import assert_pass_is_right, window
from experts import (
    WEIGHTS,
    assert_close,
    assert_step_is_close,
    by_k,
    forced_in_both_passes,
    framed,
    mixture,
    require_expert_kernels,
    step,
    stored_for,
    with_absent_choices,
    with_counts,
)
from float8_cases import float8_case
from launches import pass_of, require, takes_low_rank
from support import (
    DENSE_PASSES,
    EXPERT_GRADIENT_PASSES,
    EXPERT_PASSES,
    FLOAT8_PASSES,
    HALVES,
    assert_rounded_once,
    example_gates,
    kernels_for,
    mlp,
    run,
)
from tf32_checks import assert_tf32_is_right

from cutlass_glu import glu
from cutlass_glu._bench.reference import gated
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._engine.library import OPS
from cutlass_glu._gates.definition import find_activation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kernel", kernels_for(*DENSE_PASSES))
def test_a_gemm(kernel):
    require(kernel)
    purpose, rank = pass_of(kernel), 24 if takes_low_rank(kernel) else 0
    with forced_kernel(kernel):
        for dtype in HALVES:
            assert_pass_is_right(purpose, 200, 584, 264, dtype, "gelu", "gate_last", rank=rank)
            for whole, split in ((32, 16), (24, 8), (200, 136), (131, 8)) if rank else ():
                assert_pass_is_right(purpose, 200, 584, 264, dtype, rank=whole, split=split)
            assert_pass_is_right(purpose, 65, 517, 97, dtype, offsets=(1, 2, 3))
        if "pingpong" in kernel or "flexible" in kernel:
            # Three tiles or more for each block, so that both consumers go on to another.
            assert_pass_is_right(purpose, 2900, 72, 3400, torch.bfloat16, bias=False)
        if "flexible" in kernel:  # With a tail.
            assert_pass_is_right(purpose, 270, 136, 4500, torch.float16)


@pytest.mark.parametrize("kernel", kernels_for(Pass.LINEAR))
def test_a_down_projection(kernel):
    require(kernel)
    for dtype, sizes in zip(HALVES, [(70, 264, 584), (5, 104, 1032)], strict=True):
        tensors = mlp(*sizes, "cuda", dtype)
        with forced_kernel(kernel):
            y, out = glu(*tensors.layer()), run(tensors)
        assert_rounded_once(out, y.double() @ tensors.down.double().T + tensors.down_bias)


def assert_experts_are_right(kernel, dtype, activation="silu"):
    """With the sort's kernels, without them, and with offsets. The oracle is in float64."""
    require(kernel)
    sizes = {"top_k": 3, "k": 200, "n": 72, "h": 136}
    many, few = (with_counts(c, "cuda", dtype, **sizes) for c in ([5, 0, 410, 33, 1], [9, 0, 2, 17, 1]))
    for given in (many, few, many.in_groups([3, 3, 130, 90, 141]), many.in_groups([0, -1, 0, 7, 2**40])):
        with forced_kernel(kernel):
            out = stored_for(pass_of(kernel), given).run(activation=activation)
        assert_close(out, given, activation)


@pytest.mark.parametrize("kernel", kernels_for(*EXPERT_PASSES))
def test_a_gemm_of_experts(kernel):
    for dtype in HALVES:
        assert_experts_are_right(kernel, dtype)


@pytest.mark.parametrize("kernel", kernels_for(*EXPERT_GRADIENT_PASSES))
def test_a_gemm_of_the_experts_backward(kernel):
    require(kernel)
    cases = [((200, 72, 136), "interleaved", ["w"]), ((77, 43, 13), None, [])]
    for dtype, ((k, n, h), layout, transposed) in zip(HALVES, cases, strict=True):
        tokens = with_counts([5, 0, 410, 33, 1], "cuda", dtype, top_k=3, k=k, n=n, h=h)
        for given in (tokens, tokens.in_groups([3, 3, 130, 90, 141])):
            stored = stored_for(pass_of(kernel), given.merged(layout).changed(by_k, transposed))
            dout = torch.randn(len(given.x), h).to(given.x)
            with forced_in_both_passes(kernel):
                results = step(stored.changed(framed, ["x", *WEIGHTS]), dout, layout=layout)
            assert_step_is_close(results, given, dout, layout=layout)


@pytest.mark.parametrize("kernel", kernels_for(*FLOAT8_PASSES, family="float8"))
def test_a_gemm_in_float8(kernel):
    require(kernel)
    form = "tensor" if "pingpong" in kernel else "block"
    cases = [
        float8_case(kernel, 200, 1100, 264, torch.bfloat16, form, is_mixed=True),
        float8_case(kernel, 37, 1029, 97, torch.float16, "row", "gate_last", "gelu"),
        float8_case(kernel, 300, 1024, 256, torch.float16, form, "interleaved", bias=False, top_k=0),
    ]
    if "decode" not in kernel:  # Several tiles for each block.
        cases.append(float8_case(kernel, 2900, 200, 2200, torch.bfloat16, form, bias=False, top_k=1))
    for case in cases:
        case.check(case.run())


@pytest.mark.parametrize("kernel", kernels_for(*DENSE_PASSES, family="tf32"))
def test_a_gemm_in_tf32(kernel, tf32):
    require(kernel)
    for sizes, layout in (((200, 584, 264), "gate_last"), ((65, 517, 97), None), ((2900, 72, 3400), None)):
        assert_tf32_is_right(kernel, *sizes, "gelu", layout)


@pytest.mark.parametrize(
    "kernel",
    [
        "sm90_pingpong_float8_64x64x128",
        "sm90_cooperative_float8_128x128x128",
        "sm90_decode_float8_16x64x128_cluster1x1x2",
        "sm90_grouped_cooperative_expert_up_float8_128x128x128",
        "sm90_pingpong_tf32_64x32x32",
    ],
)
def test_float8_and_tf32_with_a_users_gate(kernel, tf32):
    require(kernel)
    name = example_gates()["mish_glu"].name
    if "tf32" in kernel:
        assert_tf32_is_right(kernel, 200, 584, 264, name)
    else:
        case = float8_case(kernel, 200, 584, 264, activation=name)
        case.check(case.run())


def test_experts_with_a_users_gate():
    assert_experts_are_right(kernels_for(Pass.EXPERT_UP)[0], torch.float16, example_gates()["mish_glu"].name)


def test_the_sort_of_many_pairs(dual_gemm):
    require_expert_kernels()
    given = mixture("cuda", tokens=700, experts=1024, top_k=32, k=8, n=8, h=13, bias=False)
    given.expert_ids.remainder_(8).mul_(341).sub_(682)  # Four are ours, with the first and the last.
    assert_close(given.run(), given)


def test_absent_choices(dual_gemm):
    require_expert_kernels()
    for dtype, (k, h) in zip(HALVES, [(77, 136), (141, 13)], strict=True):
        given = with_absent_choices("cuda", dtype, k, h)
        assert_close(given.run(), given)


def in_nan(matrix, draw):
    """Stored either way round, at any alignment, and now and then with gaps in both directions."""
    is_transposed, step = draw.random() < 0.5, draw.choice([1, 1, 1, 1, 2])
    m, n = (matrix.T if is_transposed else matrix).shape
    frame = window(matrix, m, n * step, torch.nan, draw.choice([8, 8, 8, 1, 4]))[:, ::step]
    return (frame.T if is_transposed else frame).copy_(matrix)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_small_products(dtype):
    draw, product = random.Random(0), OPS["_small_product"]
    shapes = [
        (1, 1, 1),
        (64, 256, 512),
        (33, 70, 683),
        (570, 700, 131),
        (683, 256, 64),
        (7, 9, 1000),
        (1, 3100, 9),
    ]
    for m, n, k in shapes * 8:
        depths = [k, *[draw.randint(1, k)] * (draw.random() < 0.5)]
        factors = [torch.randn(shape, device="cuda") / k**0.25 for d in depths for shape in ((m, d), (d, n))]
        factors = [factor.to(dtype) for factor in factors]
        bias = torch.randn(n, device="cuda").to(dtype) if draw.random() < 0.5 else None
        exact = sum(a.double() @ b.double() for a, b in zip(factors[::2], factors[1::2], strict=True))
        found = product(*[*(in_nan(factor, draw) for factor in factors), None, None][:4], bias)
        assert_rounded_once(found, exact if bias is None else exact + bias)
        assert torch.equal(found, product(*[*factors, None, None][:4], bias))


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
        "sm90_pingpong_128x48x64_cluster2x1x1",
        "sm90_pingpong_down_64x64x64",
        "sm90_decode_16x64x64_cluster1x1x2",
        "sm90_flexible_144x64x64_cluster2x1x1",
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
