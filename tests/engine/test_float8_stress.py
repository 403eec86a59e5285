"""Drawn cases for the kernels of float8 and TF32, and their accuracy over a long K."""

import pytest
import torch
from draws import case, size
from experts import free_buffers_of_nan, mixture, require_expert_kernels
from float8_cases import float8_case
from float8_layers import FORMS, assert_right, in_float8, ours
from launches import pass_of
from support import (
    ACTIVATIONS,
    DENSE_PASSES,
    FLOAT8_PASSES,
    HALVES,
    LAYOUTS,
    assert_same,
    each_half,
    kernels_for,
    mlp,
)
from tf32_checks import assert_tf32_is_right

from cutlass_glu._codegen.tiles import Pass

pytestmark = pytest.mark.gpu

BLOCK = 100


def drawn_case(seed):
    with case(seed) as draw:
        kernel = draw.choice(kernels_for(draw.choice(FLOAT8_PASSES), family="float8"))
        split = int(kernel[-1]) if "cluster" in kernel else 1
        is_routed = pass_of(kernel) >= Pass.EXPERT_UP
        m, k, n = (
            size(draw, 2000),
            128 * (split - 1) + size(draw, 700 if is_routed else 5000),
            size(draw, 2000),
        )
        form = draw.choice(FORMS[:2] if "pingpong" in kernel else [*FORMS, "block"])
        n = n + -n % 128 if form == "block" and draw.random() < 0.4 else n
        options = draw.choice(HALVES), form, draw.choice(LAYOUTS), draw.choice(ACTIVATIONS)
        flags = {name: draw.random() < 0.5 for name in ("bias", "is_mixed")}
        return float8_case(
            kernel, m, k, n, *options, **flags, experts=size(draw, 12), top_k=draw.randint(0, 4)
        )


@pytest.mark.parametrize("block", range(8))
def test_float8_back_to_back_and_in_a_graph(block):
    require_expert_kernels()
    seeds = range(block * BLOCK, (block + 1) * BLOCK)
    cases = [*map(drawn_case, seeds)]
    free_buffers_of_nan("cuda")
    torch.cuda._sleep(50_000_000)  # The host gets ahead, so that kernels start early.
    results = [one.run() for one in cases]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [one.run() for one in cases]
    graph.replay(), graph.replay()
    for seed, one, out, again in zip(seeds, cases, results, replayed, strict=True):
        with case(seed):
            one.check(out)
            assert_same(again, out)


@pytest.mark.parametrize("block", range(4))
def test_any_kernel_in_tf32(tf32, block):
    require_expert_kernels()
    for seed in range(block * BLOCK, (block + 1) * BLOCK):
        with case(seed) as draw:
            kernel = draw.choice(kernels_for(*DENSE_PASSES, family="tf32"))
            options = (draw.choice(choices) for choices in (ACTIVATIONS, LAYOUTS, (False, True)))
            assert_tf32_is_right(kernel, size(draw, 3000), size(draw, 600), size(draw, 3000), *options)


@each_half
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("k", [4096, 8192, 16384])
def test_a_long_k(dual_gemm, dtype, form, k):
    require_expert_kernels()
    layers = [mlp(m, k, 4096, "cuda", dtype, down=False) for m in (16, 2048)]
    layers += [mlp(512, 256, k, "cuda", dtype), mixture("cuda", dtype, tokens=300, k=k, n=k // 8, h=256)]
    for tensors in layers:
        given, exact = in_float8(tensors, form)
        assert_right(ours(given), exact, dtype, roundings={"w": form, "down": form})
