"""float32 takes a kernel where torch allows TF32, and nowhere else."""

import pytest
import torch
from experts import mixture, require_expert_kernels
from support import (
    ACTIVATIONS,
    LAYOUTS,
    VIEWS,
    assert_same,
    distance,
    each_mode,
    kernels_launched,
    layer,
    mlp,
    run_python,
    step,
)

from cutlass_glu import explain, glu
from cutlass_glu._bench.reference import eager, eager_mlp, gated, merged, trainable


@pytest.fixture
def kernels(tf32, hopper, dual_gemm):
    pass


def in_float64(tensors):
    return type(tensors)._make(None if one is None else one.double() for one in tensors)


def assert_as_good_as_eager(found, by_eager, exact):
    assert (found.shape, found.dtype) == (exact.shape, torch.float32)
    assert distance(found, exact) <= 2 * distance(by_eager, exact)
    assert (found - exact).abs().max() <= 2 * (by_eager - exact).abs().max() + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_gate_and_layout(kernels, activation, layout):
    tensors = layer(1000, 1024, 1000, "cuda", torch.float32)
    y = glu(*merged(tensors, layout), activation=activation, layout=layout)
    assert_as_good_as_eager(y, eager(tensors, activation), eager(in_float64(tensors), activation))


@pytest.mark.gpu
def test_inputs_are_rounded_and_not_truncated(kernels):
    x = torch.full((256, 64), 1 + 2**-11 + 2**-12, device="cuda")
    assert glu(x, x, 0 * x, None, x.new_ones(256), activation="none").unique().tolist() == [
        64 * (1 + 2**-10) ** 2
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gates_from_minus_20_to_20(kernels, activation):
    gates, zeros = torch.linspace(-20, 20, 8192, device="cuda"), torch.zeros(8192, 8, device="cuda")
    y = glu(zeros[:64], zeros, zeros, gates, torch.ones_like(gates), activation=activation)
    assert (y - gated(activation, gates.double(), torch.ones_like(gates.double()))).abs().max() < 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(kernels, view):
    tensors = layer(200, 203, 97, "cuda", torch.float32)
    assert_same(glu(*map(view, tensors)), glu(*tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_sizes(kernels, sizes):
    tensors = layer(*sizes, "cuda", torch.float32)
    torch.testing.assert_close(glu(*tensors), eager(tensors, "silu"))


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("n", [1024, 1021])
def test_a_training_step(kernels, down, recompute, n):
    tensors = mlp(1024, 512, n, "cuda", torch.float32, down=down)
    dout = torch.randn_like(eager_mlp(tensors, "silu"))

    def by_torch(given):
        leaves = trainable(given)
        out = eager_mlp(leaves, "silu")
        return [out, *torch.autograd.grad(out, [*leaves.given().values()], dout.to(out))]

    results = step(tensors, dout, recompute=recompute).values()
    for found, by_eager, exact in zip(results, by_torch(tensors), by_torch(in_float64(tensors)), strict=True):
        assert distance(found, exact) <= 2 * distance(by_eager, exact)


@pytest.mark.gpu
def test_each_call_follows_the_setting(tf32):
    require_expert_kernels()
    tensors = layer(2048, 640, 2560, "cuda", torch.float32)
    compiled = torch.compile(glu, backend="aot_eager")
    for precision in ("tf32", "ieee", "tf32"):
        torch.backends.cuda.matmul.fp32_precision = precision
        assert (explain(*tensors).backend == "dual_gemm") == (precision == "tf32")
        for function in (glu, compiled, torch.ops.cutlass_glu.forward):
            error = distance(function(*tensors), eager(in_float64(tensors), "silu"))
            assert (error > 1e-5) == (precision == "tf32")
        assert any("dual_gemm" in name for name in kernels_launched(lambda: glu(*tensors))) == (
            precision == "tf32"
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(1, 1024, 4096), (2, 1024, 4096), (4096, 1024, 1), (4096, 1024, 2), (4096, 1021, 2730)]
)
def test_auto_keeps_the_bound_where_cublas_may_not_use_tf32(tf32, sizes):
    tensors = layer(*sizes, "cuda", torch.float32)
    assert_as_good_as_eager(glu(*tensors), eager(tensors, "silu"), eager(in_float64(tensors), "silu"))


def test_the_reason_names_the_setting(tf32):
    tensors = layer(8, 16, 8, dtype=torch.float32)
    assert not any("dtype" in reason for reason in explain(*tensors).reasons)
    assert any("dtype" in reason for reason in explain(*mixture(dtype=torch.float32)[:3]).reasons)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert any('fp32_precision is "tf32"' in reason for reason in explain(*tensors).reasons)


def test_every_way_to_make_the_setting(tmp_path):
    """In a process of its own, since torch objects to a mix of the ways."""
    (script := tmp_path / "settings.py").write_text(
        """
import torch
from cutlass_glu._engine.routing import allows_tf32
matmul, found = torch.backends.cuda.matmul, [allows_tf32()]
for owner, name, values in (
    (torch.backends, "fp32_precision", ("tf32", "none")),
    (matmul, "allow_tf32", (True, False)),
    (matmul, "fp32_precision", ("tf32", "ieee")),
):
    for value in values:
        setattr(owner, name, value)
        found.append(allows_tf32())
for level in ("high", "highest", "medium"):
    torch.set_float32_matmul_precision(level)
    found.append(allows_tf32())
print(*map(int, found))
"""
    )
    assert run_python(script).split() == list("0101010101")
