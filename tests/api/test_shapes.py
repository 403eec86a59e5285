"""Sizes, strides and offsets."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    HALVES,
    LAYOUTS,
    VIEWS,
    assert_accurate,
    assert_rounded_once,
    layer,
    require_memory,
)

from cutlass_glu import backend, explain, glu
from cutlass_glu._bench.reference import converted, eager, merged


@pytest.mark.parametrize("name", ["x", "w", "v", "b", "c"])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(device, name, view):
    tensors = layer(130, 64, 136, device)
    viewed = tensors._replace(**{name: view(getattr(tensors, name))})
    y = assert_accurate(viewed)
    assert all(map(torch.equal, viewed, tensors))
    if explain(*viewed).backend == "dual_gemm":
        assert torch.equal(y, glu(*tensors))


def test_expanded(device):
    x, w, v, b, c = tensors = layer(130, 64, 136, device)
    assert_accurate(tensors._replace(x=x[:1].expand_as(x), b=b[:1].expand_as(b)))
    assert_accurate(tensors._replace(w=w[:1].expand_as(w), v=v[:, :1].expand_as(v), c=c[:1].expand_as(c)))


@pytest.mark.parametrize("leading", [(), (1,), (6, 20), (2, 1, 3, 10)])
def test_leading_sizes(device, leading):
    tensors = layer(1, 64, 4104, device)
    assert_accurate(tensors._replace(x=torch.randn(*leading, 64).to(tensors.x)))


def test_sliced_and_permuted_batches(device):
    tensors = layer(1, 64, 136, device)
    batch = torch.randn(4, 50, 64).to(tensors.x)
    for x in (batch[:, 5:45], batch[:, -1], batch[:, -1:], batch.transpose(0, 1)):
        assert_accurate(tensors._replace(x=x))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "n"), [(1024, 2730), (1280, 3420), (512, 1365), (13, 7), (1, 33)])
def test_unaligned_sizes(device, k, n, layout):
    assert_accurate(layer(400 if n < 100 else 3 if device == "cpu" else 300, k, n, device), layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("leading", "k", "n"), [((0,), 64, 16), ((2, 0), 64, 16), ((5,), 64, 0), ((0,), 0, 0)]
)
def test_empty(device, leading, k, n, layout):
    tensors = layer(1, k, n, device)
    tensors = tensors._replace(x=tensors.x.new_zeros(*leading, k))
    assert glu(*merged(tensors, layout), layout=layout).shape == (*leading, n)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_k_leaves_the_biases(device, layout):
    tensors = layer(70, 0, 37, device)
    exact = torch.nn.functional.silu(tensors.b.double()) * tensors.c.double()
    assert_rounded_once(glu(*merged(tensors, layout), layout=layout), exact.expand(70, 37))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dual_gemm", "fallback"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(65600, 64, 32768), (65600, 64, 32769), (65600, 32768, 64), (16, 32768, 65600)]
)
def test_offsets_past_32_bits(name, m, k, n):
    require_memory(16)
    x, w, v, b, c = tensors = layer(m, k, n, "cuda")
    with backend(name):
        y = glu(*tensors)
    corner = tensors._make([x[-100:], w[-100:], v[-100:], b[-100:], c[-100:]])
    exact = eager(converted(corner, torch.float64), "silu")
    assert (y[-100:, -100:] - exact).norm() / exact.norm() < (2e-3 if name == "dual_gemm" else 4e-3)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    m=st.integers(1, 300),
    k=st.integers(1, 700),
    n=st.integers(1, 300),
    dtype=st.sampled_from(HALVES),
    bias=st.booleans(),
    activation=st.sampled_from(ACTIVATIONS),
    layout=st.sampled_from(LAYOUTS),
    views=st.lists(st.sampled_from([torch.clone, *VIEWS]), min_size=5, max_size=5),
)
def test_any_call(device, m, k, n, dtype, bias, activation, layout, views):
    tensors = layer(m if device == "cuda" else m % 9 + 1, k, n, device, dtype, bias)
    arguments = [
        None if t is None else view(t) for view, t in zip(views, merged(tensors, layout), strict=True)
    ]
    y = glu(*arguments, activation=activation, layout=layout)
    exact = eager(converted(tensors, torch.float64), activation)
    if explain(*arguments, activation=activation, layout=layout).backend == "dual_gemm":
        assert_rounded_once(y, exact)
    else:
        # The branches are rounded before they meet, so the error follows their sizes and not only y's.
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(y.double(), exact, rtol=4 * eps, atol=12 * eps)
