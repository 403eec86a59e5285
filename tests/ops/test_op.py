"""torch.ops.cutlass_glu.forward among torch's other machinery."""

import pytest
import torch
from support import LAYOUTS, layer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_glu import backend, explain, fused_glu, gated_mlp, glu
from cutlass_glu._bench.reference import converted, merged

forward = torch.ops.cutlass_glu.forward


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(device, layout):
    arguments = (*merged(layer(9, 16, 24, device), layout), "gelu", layout)
    assert set(torch.library.opcheck(forward.default, arguments).values()) == {"SUCCESS"}


def test_meta_tensors():
    y = glu(*merged(layer(9, 16, 24, "meta"), "gate_last"), layout="gate_last")
    assert (y.shape, y.device.type, y.dtype) == ((9, 24), "meta", torch.bfloat16)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compile_needs_one_graph_for_every_m(device, mode):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def model(x, w, v, b, c):
        return gated_mlp(x, w, v, w.T) @ w.T + glu(x, w, v, b, c) + fused_glu(x, w, b, v, c)

    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    with mode():
        for m in (17, 64, 300):
            tensors = layer(m, 16, 24, device)
            assert torch.equal(compiled(*tensors), model(*tensors))
    assert counter.frame_count == 1


def test_a_dispatch_mode_sees_one_op(device):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    tensors = layer(9, 16, 24, device)
    with Recorder():
        y = glu(*tensors)
    assert [function for function in seen if not function.is_view] == [forward.default]
    assert torch.equal(y, glu(*tensors))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, dtype):
    tensors = layer(9, 16, 24, device, torch.float32)
    mixed = tensors._replace(x=tensors.x.to(dtype))
    with torch.autocast(device, dtype):
        y, route = forward(*mixed), explain(*mixed)
    assert torch.equal(y, glu(*converted(tensors, dtype)))
    assert route == explain(*converted(tensors, dtype))


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert glu(*layer(9, 16, 24, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.gpu
def test_parameters_take_the_kernel_without_grad_mode(dual_gemm):
    tensors = layer(9, 16, 24, "cuda")
    expected = glu(*tensors)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode gradients are needed"):
        glu(forward_ad.make_dual(tensors.x, torch.ones_like(tensors.x)), *tensors[1:])
    tensors.w.requires_grad_()
    with torch.no_grad():
        assert torch.equal(glu(*tensors), expected)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_forward_mode_keeps_its_tangents(compiler, monkeypatch):
    monkeypatch.setattr("cutlass_glu._ops.differentiable._forward_mode_used", False)
    tensors = layer(4, 6, 6, dtype=torch.float64)

    def tangent(x):
        return torch.func.jvp(lambda x: glu(x, *tensors[1:]) + x, (x,), (x,))[1]

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(tangent, backend=compiler)(tensors.x), tangent(tensors.x))


def test_a_backend_set_inside_compiled_code_holds():
    def strict(*tensors):
        with backend("dual_gemm"):
            return glu(*tensors)

    with pytest.raises(RuntimeError, match="the device is cpu"):
        torch.compile(strict, backend="aot_eager")(*layer(4, 8, 8))


def test_y_is_a_tensor_of_its_own(device):
    y = glu(*layer(4, 8, 8, device))
    assert y._base is None


@pytest.mark.gpu
def test_whatever_watches_ops_sees_this_one(dual_gemm):
    """With nothing watching, `glu` goes past the dispatcher."""
    x, *others = layer(9, 16, 24, "cuda")
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def function(x):
        return glu(x, *others)

    with Recorder():
        y = function(x)
    assert forward.default in seen
    assert torch.equal(y, function(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function(x)
    assert "cutlass_glu::forward" in [event.name for event in profiler.events()]
    assert "cutlass_glu::forward" in str(torch.jit.trace(function, x).graph)
    for options in ({}, {"pre_dispatch": True}):
        assert "cutlass_glu.forward" in make_fx(function, **options)(x).code
    assert torch.equal(torch.func.functionalize(function)(x), y)
    assert torch.equal(torch.vmap(function)(x.expand(2, 9, 16))[1], y)
    assert torch.equal(function(torch._neg_view(-x)), y)
