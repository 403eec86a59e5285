"""Experts with LoRA's factors, against the same experts with their product added to the weights."""

from itertools import compress

import pytest
import torch
from experts import by_k, force_groups, loop, mixture
from support import distance, each_half, new_memory_is_nan
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu import backend
from cutlass_glu._bench.reference import step_results
from cutlass_glu._engine import expert_backward, expert_fallback, groups
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._ops import experts
from cutlass_glu._spec.layer import Layer
from cutlass_glu._spec.layouts import halves
from cutlass_glu._spec.routed import FACTORS, Routed, as_routed

each_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recompute"])


@pytest.fixture
def device(experts_device, monkeypatch):
    """On a GPU, `auto` must find its own way to the fallback."""
    if experts_device == "cuda":
        monkeypatch.setenv("CUTLASS_GLU_BACKEND", "auto")
    return experts_device


def factors_for(given, rank=8, names=FACTORS):
    """The second of each pair has its experts last in memory, as PEFT's has."""
    found = {}
    for name, weight in (("up", given.w), ("down", given.down)):
        count, rows, columns = weight.shape
        found[f"{name}_a"] = torch.randn(count, rank, columns).to(weight) / columns**0.5
        found[f"{name}_b"] = (torch.randn(rows, rank, count).to(weight) / rank**0.5).permute(2, 0, 1)
    return {name: found[name] for name in names}


def routed_from(given, factors, layout="gate_first", recompute=False):
    x, w, v, down, b, c, down_bias, *routing = given
    return Routed(Layer(x, w, v, b, c, down, down_bias, "silu", layout, recompute), *routing, **factors)


def ours(given, factors, layout="gate_first", recompute=False):
    return experts.run(routed_from(given, factors, layout, recompute))


def with_deltas(given, factors, layout="gate_first"):
    w, down = (
        weight + factors[f"{name}_b"] @ factors[f"{name}_a"] if f"{name}_a" in factors else weight
        for name, weight in (("up", given.w), ("down", given.down))
    )
    (w, v), (b, c) = halves(w, layout, 1), halves(given.b, layout, 1)
    return loop(given._replace(w=w, v=v, b=b, c=c, down=down))


def results(function, given, factors, dout, frozen=(), **options):
    given = given.trainable([name for name in given.floats() if name not in frozen])
    factors = {name: factor.detach().requires_grad_() for name, factor in factors.items()}
    leaves = {name: t for name, t in (given.floats() | factors).items() if t.requires_grad}
    return step_results(function(given, factors, **options), leaves, dout.to(given.x.device))


def in_float64(given, factors):
    return given.changed(torch.Tensor.double), {name: factor.double() for name, factor in factors.items()}


@each_half
@each_recompute
@pytest.mark.parametrize(
    ("names", "rank", "layout"),
    [(FACTORS, 8, "gate_first"), (FACTORS[:2], 16, "interleaved"), (FACTORS[2:], 3, "gate_last")],
)
def test_a_step_is_as_exact_as_with_the_deltas(device, dtype, recompute, names, rank, layout):
    tokens = mixture(device, dtype, tokens=512, experts=5, top_k=4).merged(layout)
    tokens.expert_ids[::5, 0] = -1
    factors, dout = factors_for(tokens, rank, names), torch.randn(512, 56).to(tokens.x)
    for given in (tokens, tokens.in_groups([70, 70, 300, 301, 500]).changed(by_k, ["w", "down"])):
        exact = results(with_deltas, *in_float64(given, factors), dout, layout=layout)
        eager = results(with_deltas, given, factors, dout, layout=layout)
        with new_memory_is_nan():
            found = results(ours, given, factors, dout, layout=layout, recompute=recompute)
        for name, expected in exact.items():
            assert distance(found[name], expected) <= 2 * distance(eager[name], expected), name


@each_recompute
def test_every_kind_of_derivative(recompute):
    given = mixture(dtype=torch.float64, tokens=5, experts=3, k=4, n=3, h=2).merged("gate_first")

    def function(x, *factors):
        return ours(given._replace(x=x), dict(zip(FACTORS, factors, strict=True)), recompute=recompute)

    inputs = [tensor.requires_grad_() for tensor in (given.x.clone(), *factors_for(given, 2).values())]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_inference_autocast_and_compile(device):
    given = mixture(device).merged("gate_first")
    factors, dout = factors_for(given), torch.randn(96, 56)
    exact = results(with_deltas, *in_float64(given, factors), dout, frozen=["w", "down"])
    assert distance(ours(given, factors), exact["out"]) < 0.01
    torch.compiler.reset()
    for function in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        with torch.autocast(device, torch.bfloat16):
            wide = {name: factor.float() for name, factor in factors.items()}
            found = results(function, given, wide, dout, frozen=["w", "down"])
        assert (found["out"].dtype, found["up_b"].dtype) == (torch.bfloat16, torch.float32)
        assert max(distance(found[name], exact[name]) for name in exact) < 0.015


@each_recompute
@pytest.mark.parametrize("names", [(), FACTORS], ids=["plain", "factors"])
def test_a_step_in_grouped_gemms_reads_no_value_on_the_host(monkeypatch, names, recompute):
    """Meta tensors have none to read."""
    force_groups(monkeypatch, groups.Grouped)
    # Without the library, a bias on the branches would take the loop.
    tokens, silu = mixture("meta").merged("gate_first")._replace(b=None), find_activation("silu")
    for given in (tokens, tokens.in_groups([9, 20, 50, 90])):
        routed = routed_from(given, factors_for(given, names=names))
        out, kept = expert_fallback.run(routed, silu, saves=True)
        needs = [tensor is not None and tensor.is_floating_point() for tensor in routed.tensors()]
        found = expert_backward.gradients(routed, silu, out, None if recompute else kept, as_routed(*needs))
        assert [one.shape for one in found] == [one.shape for one in compress(routed.tensors(), needs)]


def test_the_flop_counter_counts_the_factors():
    given = mixture(dtype=torch.float32).merged("gate_first")
    with FlopCounterMode(display=False) as counter:
        ours(given, factors_for(given))
    assert counter.get_total_flops() == 2 * 192 * (96 * 64 + 8 * (96 + 64) + 56 * 48 + 8 * (56 + 48))


def test_dual_gemm_names_the_factors():
    given = mixture().merged("gate_first")
    with backend("dual_gemm"), pytest.raises(RuntimeError, match="LoRA's factors"):
        ours(given, factors_for(given))


def test_bad_factors():
    given = mixture().merged("gate_first")
    factors = factors_for(given)
    with pytest.raises(ValueError, match=r"shapes \[\[4, 8, 64\]\]"):
        ours(given, {"up_a": factors["up_a"]})
    with pytest.raises(ValueError, match=r"shapes \[\[4, 56, 8\]\]"):
        ours(given, {"down_b": factors["down_b"]})
    with pytest.raises(TypeError, match=r"down_a has dtype torch\.float32"):
        ours(given, factors | {"down_a": factors["down_a"].float()})
    with pytest.raises(ValueError, match="expected a merged w"):
        ours(mixture(), factors, layout=None)
