"""The checks that the drawn cases rest on can fail."""

from contextlib import nullcontext

import pytest
import torch
from experts import all_at_once, loop, mixture, step
from guard_bands import guard_bands
from stress_blocks import Block
from stress_kinds import KINDS
from support import kernels_for, kernels_launched
from verdicts import Verdicts, expect_within

from cutlass_glu._bench.measure import allowing_tf32
from cutlass_glu._codegen.tiles import Pass


def write_at(buffer, offset):
    buffer.as_strided((), (), buffer.storage_offset() + offset).zero_()


def judge_with_a_fault(name, device, spoil, judge):
    """`spoil` gets the output of one case. It returns the failure's lines."""
    precision = allowing_tf32() if name == "tf32" else nullcontext()
    with Verdicts() as verdicts, precision, torch.autograd.set_multithreading_enabled(False):
        block = Block(KINDS[name]._replace(chains=False), range(2), device)
        link = block.links[1]

        def run(x):
            results = link.case.run(x)
            spoil(next(iter(results.values())))
            return results

        block.links[1] = link._replace(case=link.case._replace(run=run))
        judge(block)
        with pytest.raises(AssertionError, match="seed 1") as failure:
            verdicts.read()
    return str(failure.value)


@pytest.mark.parametrize("offset", [-1, 6])
@pytest.mark.parametrize(
    "allocate", [lambda like: like.new_empty(2, 3), torch.empty_like], ids=["new", "strided"]
)
def test_the_bands_find_a_stray_write(allocate, offset):
    like = torch.ones(2, 3)
    with pytest.raises(AssertionError, match="outside a buffer"), guard_bands("cpu"):
        write_at(allocate(like), offset)
    assert allocate(like).storage_offset() == 0


@pytest.mark.parametrize(
    "name", ["glu", "mlp", "experts", "experts_step", "float8", "float8_experts", "tf32"]
)
def test_a_write_before_an_output_of_the_library_is_found(place, name):
    if place == "cpu" and name not in ("glu", "tf32"):
        pytest.skip("torch's own ops allocate the fallback's output")
    failure = judge_with_a_fault(name, place, lambda out: write_at(out, -1), Block.judge_inside_guard_bands)
    assert "outside a buffer" in failure


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper", "dual_gemm")
def test_a_workspace_lies_between_bands():
    given = mixture("cuda")
    with guard_bands("cuda") as bands:
        given.run()
        assert len(bands.take()) >= 4  # Two for the output.


@pytest.mark.parametrize("judge", [Block.judge_inside_guard_bands, Block.judge_in_a_graph])
@pytest.mark.parametrize("name", KINDS)
def test_one_wrong_element_names_its_seed(place, name, judge):
    failure = judge_with_a_fault(name, place, lambda out: out[-1, -1].add_(16), judge)
    assert "times its bound" in failure
    assert "seed 0" not in failure


def test_nan_is_within_no_bound():
    with pytest.raises(AssertionError, match="off by nan"):
        expect_within(torch.tensor([0, torch.nan]), torch.zeros(2), 1)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.skipif(not kernels_for(Pass.LINEAR), reason="no 16-bit kernel runs a down projection")
def test_drawn_down_projections_take_the_forced_kernel():
    """No backend refuses cuBLAS for those."""
    with Verdicts():
        block = Block(KINDS["mlp"], range(30), "cuda")
        launched = kernels_launched(block.judge_inside_guard_bands)
    assert sum("dual_gemm_kernel" in name for name in launched) == 2 * len(block.links)


def test_the_two_oracles_of_experts_agree():
    given = mixture(dtype=torch.float64, tokens=20, top_k=3, k=5, n=6, h=7)
    given.expert_ids[::3, 0], given.expert_ids[1] = 4, -1
    given = given.changed(torch.Tensor.double)
    for one in (given, given.in_groups([-1, 9, 4, 17]), given.in_groups([0, 5, 50, 7])):
        torch.testing.assert_close(step(one, function=all_at_once), step(one, function=loop))
