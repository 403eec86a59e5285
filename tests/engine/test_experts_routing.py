"""How a call of experts would run on cards that need not be here."""

import pytest
import torch
from experts import WEIGHTS, by_k, mixture
from support import LAYOUTS, every_other, kernels_for, misaligned, needs_library

from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.library import native
from cutlass_glu._engine.misfits import expert_passes
from cutlass_glu._engine.routing import Explanation, route_on
from cutlass_glu._spec.layer import Layer

pytestmark = [
    needs_library,
    pytest.mark.skipif(not kernels_for(Pass.EXPERT_UP), reason="built without Hopper"),
]

KB, MB = 2**10, 2**20
H200 = 90, 132, 228 * KB, 60 * MB, 4.8e6, "NVIDIA H200"
A100 = 80, 108, 164 * KB, 40 * MB, 2.0e6, "NVIDIA A100-SXM4-80GB"


def as_layer(given, layout=None):
    x, w, v, down, b, c, down_bias, *_ = given
    return Layer(x, w, v, b, c, down, down_bias, layout=layout)


def route(given, card=H200, weighs=True, layout=None):
    rows = given.expert_ids.numel()
    return route_on(as_layer(given, layout), torch.bfloat16, native.Device(*card), weighs, expert_rows=rows)


def large(**sizes):
    return mixture(
        "meta", **{"tokens": 1, "experts": 128, "top_k": 8, "k": 2048, "n": 768, "h": 2048, **sizes}
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_gemm_goes_by_the_storage_of_its_weights(layout):
    for names, up, down in [
        ((), Pass.EXPERT_UP, Pass.EXPERT_DOWN),
        (("w", "v"), Pass.EXPERT_UP_BY_K, Pass.EXPERT_DOWN),
        (("down",), Pass.EXPERT_UP, Pass.EXPERT_DOWN_BY_K),
    ]:
        given = mixture().merged(layout).changed(by_k, names)
        assert expert_passes(as_layer(given, layout), torch.bfloat16) == ([up, down], {})
        assert route(given, layout=layout).kernel in kernels_for(up)


@pytest.mark.parametrize("name", ["w", "v"])
def test_of_two_weights_in_different_orders_the_one_by_k_is_copied(name):
    found = route(mixture().changed(by_k, [name]), weighs=False)
    assert found.copies == (name,)
    assert found.kernel in kernels_for(Pass.EXPERT_UP)


def test_auto_copies_x_and_biases_but_no_large_weight():
    assert route(large().changed(every_other, ["x", "b", "down_bias"])).copies == ("x", "b", "down_bias")
    for name in WEIGHTS:
        given = large().changed(misaligned, [name])
        assert f"a copy of {name}," in route(given).reasons[1]
        assert route(given, weighs=False).copies == (name,)


def test_an_x_that_spans_too_much_for_the_gather_is_copied():
    given = large(tokens=64)
    assert route(given._replace(x=given.x.new_empty(64, 2**30)[:, :2048])).copies == ("x",)
    assert route(large(tokens=2)._replace(x=given.x.new_empty(2, 2**34)[:, :2048])).copies == ()


def test_reasons():
    assert "no kernel for experts on compute capability 8.0" in route(large(), A100).reasons[0]
    assert "K is 131072" in route(large(k=2**17)).reasons[0]
    assert "K is 131072" in route(large(n=2**17)).reasons[0]


@pytest.mark.parametrize("size", ["tokens", "top_k", "experts", "k", "n", "h"])
def test_an_empty_problem_needs_no_kernel(size):
    assert route(large(**{size: 0}), weighs=False) == Explanation("dual_gemm")
