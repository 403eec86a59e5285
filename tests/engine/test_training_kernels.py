"""Every kernel of the training passes, forced in turn, on matrices that are windows of larger ones."""

import itertools

import pytest
import torch
from elementwise_checks import assert_pass_is_right
from launches import pass_of, require
from support import ACTIVATIONS, HALVES, LAYOUTS, kernels_for

from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[*kernels_for(Pass.SAVE, Pass.RECOMPUTE, Pass.DOWN), "elementwise"])
def purpose(request):
    """None for the gate's own backward kernel."""
    if request.param == "elementwise":
        yield None
        return
    require(request.param)
    with forced_kernel(request.param):
        yield pass_of(request.param)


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
