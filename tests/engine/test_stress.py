"""Thousands of drawn cases on a GPU, and a few on the CPU. A failure prints the seed of its case."""

import random
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from draws import case, size
from elementwise_checks import assert_close_to_float64, assert_pass_is_right
from experts import (
    WEIGHTS,
    Mixture,
    assert_close,
    assert_step_is_close,
    by_k,
    forced_in_both_passes,
    framed,
    free_buffers_of_nan,
    mixture,
    require_expert_kernels,
)
from guard_bands import guard_bands
from launches import takes_low_rank
from support import (
    ACTIVATIONS,
    DENSE_PASSES,
    EXPERT_GRADIENT_PASSES,
    EXPERT_PASSES,
    HALVES,
    KERNELS,
    LAYOUTS,
    VIEWS,
    assert_same,
    kernels_for,
    mlp,
    new_memory_is_nan,
)

from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._engine.library import describe_gpu, native

BLOCK = 250


@pytest.mark.gpu
@pytest.mark.parametrize("block", range(16))
def test_any_kernel_inside_guard_bands(block):
    dense = {*kernels_for(*DENSE_PASSES)}
    for seed in range(block * BLOCK, (block + 1) * BLOCK):
        with case(seed) as draw:
            m, k, n = size(draw, 3000), size(draw, 1100), size(draw, 3000)
            fit = [
                (name, Pass(purpose))
                for index, (name, purpose) in enumerate(zip(KERNELS, native.KERNEL_PASSES, strict=True))
                if name in dense and native.decide(purpose, (m, n, k, 0), describe_gpu(0), index).plan
            ]
            name, purpose = draw.choice([*fit, (KERNELS[0], None)])  # The last is the element-wise backward.
            options = [draw.choice(choices) for choices in (HALVES, ACTIVATIONS, LAYOUTS, (False, True))]
            offsets = draw.choices([8, 8, 8, 1, 2, 4], k=3)
            rank = size(draw, 150) if takes_low_rank(name) and draw.random() < 0.3 else 0
            with forced_kernel(name):
                assert_pass_is_right(purpose, m, k, n, *options, offsets, rank)


@pytest.mark.parametrize("block", range(2))
def test_any_step_with_any_strides(device, block):
    limit, count = (600, BLOCK) if device == "cuda" else (40, 30)
    for seed in range(block * BLOCK, block * BLOCK + count):
        with case(seed) as draw, new_memory_is_nan():
            bias, down, recompute = (draw.random() < 0.5 for _ in range(3))
            tensors = mlp(*(size(draw, limit) for _ in range(3)), device, draw.choice(HALVES), bias, down)
            # Without relu, whose slope a rounding can flip.
            activation = draw.choice([name for name in ACTIVATIONS if name != "relu"])
            views = draw.choices([torch.clone, *VIEWS], k=8)
            assert_close_to_float64(tensors, activation, [draw.choice(LAYOUTS)], recompute, views)


def drawn_experts(draw, dtype, tokens, k, h):
    """On the CPU, so that a seed gives the same numbers everywhere."""
    n = 2048 + size(draw, 100) if draw.random() < (0.35 if tokens > 128 else 0.05) else size(draw, 300)
    experts = size(draw, min(1024, max(2, 300_000 // (n * max(k, h)))))
    top_k = draw.choice([1, 2, 3, 4, 8, 9, 35] if tokens * n < 20_000 else [1, 2, 3])
    given = mixture("cpu", dtype, tokens=tokens, experts=experts, top_k=top_k, k=k, n=n, h=h)
    given = given._replace(**{name: None for name in ("b", "down_bias") if draw.random() < 0.4})
    given = given._replace(c=None) if given.b is None else given
    given.down.div_(2)  # Or a chain of products would overflow float16.

    candidates = [*draw.sample(range(experts), min(experts, 12)), *[-1, experts] * (draw.random() < 0.5)]
    skew, index = draw.choice([0, 1, 4, 20]), draw.choice([torch.int32, torch.int64])
    ids = draw.choices(candidates, [draw.uniform(0.1, 1) ** skew for _ in candidates], k=tokens * top_k)
    ids = torch.tensor(ids, dtype=index).view(tokens, top_k)
    if draw.random() < 0.3:
        return given.in_groups((ids[:, :1] <= torch.arange(experts)).sum(0).to(index))
    weights = given.expert_weights.to(draw.choice([dtype, torch.float32]))
    return given._replace(expert_ids=ids, expert_weights=weights)


class Link(NamedTuple):
    """A layer of experts whose x is the output of the link before, if that has the same seed."""

    seed: int
    given: Mixture
    stored: Mixture
    activation: str
    layout: str | None
    kernel: str | None


def drawn_chain(seed, device):
    kernels = kernels_for(*EXPERT_PASSES) if device == "cuda" else []
    with case(seed) as draw:
        dtype, tokens = draw.choice(HALVES), size(draw, draw.choice([16, 700]))
        # An output with aligned rows is read in place, so no kernel of torch's comes between two of ours.
        widths = [size(draw, 330), 8 * size(draw, 33), 8 * size(draw, 33), size(draw, 330)]
        for place in range(3):
            given = drawn_experts(draw, dtype, tokens, *widths[place : place + 2])
            given, layout = given.changed(lambda t: t.to(device), given.given()), draw.choice(LAYOUTS)
            transposed = draw.choice([(), ("w", "v"), ("down",), WEIGHTS])
            stored = given.merged(layout).changed(by_k, transposed).changed(framed, ["x", *WEIGHTS])
            kernel = kernels[(3 * seed + place) % len(kernels)] if draw.random() < 0.7 and kernels else None
            yield Link(seed, given, stored, draw.choice(ACTIVATIONS), layout, kernel)


def run_links(links):
    """The input and the output of each."""
    results, last_seed = [], None
    for seed, _, stored, activation, layout, kernel in links:
        x, last_seed = results[-1][1] if seed == last_seed else stored.x, seed
        with forced_kernel(kernel) if kernel else nullcontext():
            results.append((x, stored._replace(x=x).run(activation=activation, layout=layout)))
    return results


def assert_links_are_right(links, results):
    for link, (x, out) in zip(links, results, strict=True):
        with case(link.seed):
            assert_close(out, link.given._replace(x=x), link.activation, least=1)


def test_chains_of_experts_on_the_cpu():
    links = [link for seed in range(8) for link in drawn_chain(seed, "cpu")]
    assert_links_are_right(links, run_links(links))


@pytest.mark.gpu
@pytest.mark.parametrize("block", range(4))
def test_chains_of_experts_back_to_back_and_in_a_graph(dual_gemm, block):
    require_expert_kernels()
    links = [link for seed in range(25 * block, 25 * (block + 1)) for link in drawn_chain(seed, "cuda")]
    free_buffers_of_nan("cuda")
    torch.cuda._sleep(50_000_000)  # The host gets ahead, so that kernels start early.
    assert_links_are_right(links, run_links(links))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_links(links)
    for _ in range(2):
        for link in links:
            link.stored.changed(lambda t: t.copy_(t.roll(1, 0)), ["x", "expert_ids"])
            link.stored.changed(lambda offsets: offsets.sub_(1), ["offsets"])
        graph.replay()
        for link, result, expected in zip(links, results, run_links(links), strict=True):
            with case(link.seed):
                assert_same(result[1], expected[1])


def assert_steps_of_experts_are_right(seeds, device):
    """All are launched before any is checked, each with a random choice of frozen inputs."""
    links, steps = [link for seed in seeds for link in drawn_chain(seed, device)], []
    kernels = kernels_for(*EXPERT_PASSES, *EXPERT_GRADIENT_PASSES) if device == "cuda" else []
    for place, (seed, given, stored, activation, layout, _) in enumerate(links):
        draw = random.Random(3 * seed + place % 3)
        names = [name for name in stored.floats() if draw.random() < 0.7] or ["x"]
        activation = "silu" if activation == "relu" else activation  # A rounding can flip its slope.
        leaves = stored.trainable(names)
        out = leaves.run(activation=activation, layout=layout, recompute=draw.random() < 0.5)
        with forced_in_both_passes(draw.choice(kernels)) if kernels else nullcontext():
            found = torch.autograd.grad(
                out, [getattr(leaves, name) for name in names], dout := torch.randn_like(out)
            )
        steps.append((seed, (dict(zip(names, found, strict=True)), given, dout, activation, layout)))
    for seed, arguments in steps:
        with case(seed):
            assert_step_is_close(*arguments)


def test_steps_of_experts_on_the_cpu():
    assert_steps_of_experts_are_right(range(8), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("block", range(4))
def test_steps_of_experts_back_to_back(dual_gemm, block):
    require_expert_kernels()
    free_buffers_of_nan("cuda")
    assert_steps_of_experts_are_right(range(20 * block, 20 * (block + 1)), "cuda")


@pytest.mark.parametrize("offset", [-1, 6])
def test_the_bands_find_a_stray_write(offset):
    with pytest.raises(AssertionError, match="outside a buffer"), guard_bands():  # noqa: PT012
        buffer = torch.ones(1).new_empty(2, 3)
        buffer.as_strided((), (), buffer.storage_offset() + offset).zero_()
