"""The gradients' values."""

import itertools

import pytest
import torch
from elementwise_checks import assert_close_to_float64
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    HALVES,
    LAYOUTS,
    VIEWS,
    assert_gradients_accurate,
    each_half,
    each_mode,
    mlp,
    new_memory_is_nan,
    pad_as_on_a_gpu,
    require_memory,
    run,
    step,
)

from cutlass_glu import backend, explain, fused_glu
from cutlass_glu._bench.reference import (
    TORCH_ACTIVATIONS,
    GradientOracle,
    Mlp,
    merged_mlp,
    trainable,
)
from cutlass_glu._ops import schemas


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck(activation, layout, down, recompute):
    inputs = tuple(trainable(merged_mlp(mlp(3, 2, 3, dtype=torch.float64, down=down), layout)))

    def function(*tensors):
        return run(Mlp(*tensors), activation, layout, recompute)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck_through_the_gate_kernels(layout, down, recompute):
    inputs = tuple(trainable(merged_mlp(mlp(3, 2, 3, "cuda", torch.float64, down=down), layout)))
    assert torch.autograd.gradcheck(lambda *tensors: run(Mlp(*tensors), "gelu", layout, recompute), inputs)


@each_mode
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_against_float64(device, dtype, down, recompute):
    if dtype not in HALVES and explain(*mlp(8, 8, 8, device)[:5]).backend == "dual_gemm":
        with pytest.raises(RuntimeError, match=f"the dtype is {dtype}"):
            step(mlp(8, 8, 8, device, dtype, down=down), recompute=recompute)
        return
    for activation, (bias, n) in itertools.product(ACTIVATIONS, ((True, 136), (False, 131))):
        tensors = mlp(70, 64, n, device, dtype, bias, down)
        assert_gradients_accurate(tensors, activation, LAYOUTS, recompute)


def test_the_checker_rejects_wrong_gradients():
    tensors = mlp(70, 64, 136)
    dout = torch.randn_like(tensors.x)
    oracle, right = GradientOracle(tensors, "silu", dout), step(tensors, dout)
    assert oracle.faults(right) == []
    assert len(oracle.faults({name: torch.zeros_like(result) for name, result in right.items()})) == 8
    assert len(oracle.faults({"w": right["v"], "b": right["c"], "x": right["x"][1:]})) == 3


@each_mode
@pytest.mark.parametrize(("k", "n"), [(1024, 2730), (1280, 3420), (512, 1365), (13, 7), (1, 33)])
def test_unaligned_sizes(device, k, n, down, recompute):
    if device == "cpu":
        k, n = min(k, 13), min(n, 101)
    # Short gradients have no stable norm, so the smallest sizes are judged element by element.
    check = assert_gradients_accurate if min(k, n) > 100 else assert_close_to_float64
    check(mlp(300, k, n, device, down=down), "silu", LAYOUTS, recompute)


@each_mode
def test_the_gpus_padding_on_the_cpu(monkeypatch, down, recompute):
    pad_as_on_a_gpu(monkeypatch)
    for m in (200, 300):  # With few tokens the GEMMs skip the padding.
        assert_gradients_accurate(mlp(m, 64, 131, down=down), "silu", LAYOUTS, recompute)
    dy, gate, value = torch.randn(3, 9, 21)
    with new_memory_is_nan():
        of_w, _, y, *_ = schemas.branch_gradients(
            dy, (gate, value), None, 21, "silu", "gate_last", None, [True] * 5
        )
    assert of_w.shape == (9, 64)
    assert of_w.isfinite().all()
    assert y.isfinite().all()


@each_mode
@pytest.mark.parametrize("tokens", [slice(5, 45), slice(0)], ids=["some", "none"])
def test_a_batch_that_is_sliced_in_its_tokens(device, tokens, down, recompute):
    tensors = mlp(1, 64, 136, device, down=down)
    x = torch.randn(2, 50, 64).to(tensors.x)[:, tokens]
    dout = torch.randn_like(run(tensors._replace(x=x)))
    results = step(tensors._replace(x=x), dout, recompute=recompute)
    flat = step(tensors._replace(x=x.flatten(0, 1)), dout.flatten(0, 1), recompute=recompute)
    assert results["x"].shape == x.shape
    assert all(torch.equal(result, flat[name].view(result.shape)) for name, result in results.items())


@each_mode
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gate", [11, 40, 300, 60000, -11, -40, -300, -60000])
def test_a_large_gate_gives_every_input_a_finite_gradient(device, gate, activation, down, recompute):
    zeros = torch.zeros(8, 8, device=device, dtype=torch.float16)
    one = torch.eye(8).to(zeros)
    tensors = Mlp(one[:1], zeros, zeros, zeros[0] + gate, zeros[0] + 1, one if down else None)
    results = step(tensors, one[:1], activation, recompute=recompute)
    exact = torch.tensor(gate, dtype=torch.float64, requires_grad=True)
    activated = TORCH_ACTIVATIONS[activation](exact)
    (slope,) = torch.autograd.grad(activated, exact)
    assert all(result.isfinite().all() for result in results.values())
    found = [results[name].flatten()[0].item() for name in "wbvc"]
    assert found == pytest.approx([slope.item()] * 2 + [activated.item()] * 2, rel=1e-3, abs=2e-4)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 200), st.integers(1, 300)),
    dtype=st.sampled_from(HALVES),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    # Without relu, whose slope a rounding can flip.
    activation=st.sampled_from([name for name in ACTIVATIONS if name != "relu"]),
    layout=st.sampled_from(LAYOUTS),
    views=st.lists(st.sampled_from([torch.clone, *VIEWS]), min_size=8, max_size=8),
)
def test_any_step(device, sizes, dtype, flags, activation, layout, views):
    (m, k, n), (bias, down, recompute) = sizes, flags
    tensors = mlp(m if device == "cuda" else m % 9 + 1, k, n, device, dtype, bias, down)
    assert_close_to_float64(tensors, activation, [layout], recompute, views)


@each_mode
@pytest.mark.parametrize("leading", [(), (6, 20), (2, 1, 3, 10)])
def test_leading_sizes_and_the_gradient_of_a_sum(device, leading, down, recompute):
    tensors = mlp(1, 64, 136, device, down=down)
    leaves = trainable(tensors._replace(x=torch.randn(*leading, 64).to(tensors.x)))
    out = run(leaves, recompute=recompute)
    out.sum().backward()
    flat = step(
        leaves._replace(x=leaves.x.view(-1, 64)),
        torch.ones_like(out).view(-1, out.shape[-1]),
        recompute=recompute,
    )
    assert all(torch.equal(leaf.grad, flat[name].view(leaf.shape)) for name, leaf in leaves.given().items())


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 64, 16), (0, 64, 13), (5, 64, 0), (5, 0, 13), (0, 0, 0)])
def test_empty(device, m, k, n, layout, down, recompute):
    tensors = mlp(m, k, n, device, down=down)
    if m * n == 0:
        results = step(merged_mlp(tensors, layout), layout=layout, recompute=recompute)
        assert not any(results[name].any() for name in results.keys() - {"out", "down_bias"})
    if k > 0 or m > 0:
        assert_close_to_float64(tensors, "silu", [layout], recompute)


@each_mode
@pytest.mark.parametrize("layout", [None, "gate_last"])
def test_each_subset_of_inputs(device, layout, down, recompute):
    tensors = merged_mlp(mlp(70, 64, 131, device, down=down), layout)
    dout = torch.randn_like(run(tensors, layout=layout))
    whole, names = step(tensors, dout, layout=layout, recompute=recompute), tensors.given()
    for count in range(1, len(names)):
        for subset in itertools.combinations(names, count):
            leaves = {name: names[name].detach().requires_grad_() for name in subset}
            run(tensors._replace(**leaves), layout=layout, recompute=recompute).backward(dout)
            for name, leaf in leaves.items():
                if name == "down" and count <= 2:  # y may then come from another kernel.
                    torch.testing.assert_close(leaf.grad, whole[name], rtol=2e-2, atol=0.2)
                else:
                    assert torch.equal(leaf.grad, whole[name]), (subset, name)


def test_fused_glu(device):
    x, w, v, b, c, *_ = leaves = trainable(mlp(70, 64, 136, device, down=False))
    dy = torch.randn(70, 136).to(x)
    fused_glu(x, v, c, w, b, "gelu").backward(dy)
    assert (
        GradientOracle(leaves, "gelu", dy).faults({name: t.grad for name, t in leaves.given().items()}) == []
    )


def slopes(gates, activation, down, recompute):
    """act'(gates), with a value of 1."""
    x = torch.nn.functional.pad(gates[:, None], (0, 7))
    w = torch.eye(8).to(gates)
    w[1:] = 0
    tensors = Mlp(x, w, torch.zeros_like(w), None, w.new_ones(8), w if down else None)
    # Only x is trained: the other gradients are sums of gates, which may really be too large.
    (dx,) = torch.autograd.grad(run(tensors, activation, recompute=recompute)[:, 0].sum(), x)
    return dx[:, 0]


@each_half
@each_mode
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_slopes_of_every_gate(device, dtype, activation, down, recompute):
    """Every finite 16-bit number, so this includes those whose square or cube overflows."""
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)
    # Tensor cores may flush the tiniest.
    gates = every_value[every_value.isfinite() & (every_value.abs() >= torch.finfo(dtype).tiny)]
    wide = gates.double().clamp(-100, 100).requires_grad_()
    (exact,) = torch.autograd.grad(TORCH_ACTIVATIONS[activation](wide).sum(), wide)
    found = slopes(gates.requires_grad_(), activation, down, recompute)
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)


@each_mode
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_reaches_every_weight(device, poison, activation, down, recompute):
    tensors = mlp(40, 64, 72, device, torch.float16, down=down)
    dout = torch.randn_like(run(tensors))
    dout[3, 5] = poison
    results = step(tensors, dout, activation, recompute=recompute)
    assert not any(results[name].isfinite().all() for name in tensors.given())
    assert results["x"].isfinite().all(1).tolist() == [row != 3 for row in range(40)]


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("name", ["dual_gemm", "fallback"])
def test_many_waves_give_the_same_bits_on_every_run(name, down, recompute):
    tensors = mlp(4500, 520, 3001, "cuda", down=down)
    with backend(name):
        dout = assert_gradients_accurate(tensors, "silu", [None], recompute)
        first, *others = (step(tensors, dout, recompute=recompute) for _ in range(4))
    assert all(torch.equal(first[key], other[key]) for other in others for key in first)


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("name", ["dual_gemm", "fallback"])
@pytest.mark.parametrize(("m", "layout"), [(65600, None), (32800, "gate_last")])
def test_offsets_past_32_bits(name, m, layout, down, recompute):
    require_memory(36)
    tensors = mlp(m, 64, 32768, "cuda", down=down)
    dout = tensors.x.new_zeros(m, 64 if down else 32768)
    dout[-100:].normal_()
    with backend(name):
        results = step(merged_mlp(tensors, layout), dout, layout=layout, recompute=recompute)
    assert not results["x"][:-100].any()
    results |= {key: results[key][-100:] for key in ("x", "out")}
    assert (
        GradientOracle(tensors._replace(x=tensors.x[-100:]), "silu", dout[-100:]).faults(results, layout)
        == []
    )
