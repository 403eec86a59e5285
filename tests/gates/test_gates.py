"""A user's gate, wherever a built-in one works."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from expressions import with_slopes
from launches import require
from support import (
    HALVES,
    LAYOUTS,
    allowing_unfused,
    assert_accurate,
    assert_gradients_accurate,
    assert_same,
    each_mode,
    example_gates,
    gradients,
    kernels_launched,
    layer,
    mlp,
    run,
)

import cutlass_glu
from cutlass_glu import GatedMLP, fused_glu, gated_mlp, glu
from cutlass_glu._bench.reference import trainable
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel

GATES = example_gates()
CLAMPED = GATES["clamped_swiglu"]
SHAPE = (300, 256, 520)  # One throughout, so that few kernels are compiled.

each_gate = pytest.mark.parametrize("name", GATES)


def large_enough_to_clamp(tensors):
    return tensors._replace(x=3 * tensors.x)


@each_gate
def test_the_forward_against_float64(device, name):
    for layout in LAYOUTS:
        assert_accurate(large_enough_to_clamp(layer(*SHAPE, device)), GATES[name].name, layout)


@each_gate
@each_mode
def test_gradients_against_float64(device, name, down, recompute):
    tensors = large_enough_to_clamp(mlp(*SHAPE, device, down=down))
    assert_gradients_accurate(tensors, GATES[name].name, LAYOUTS, recompute)


@each_gate
def test_gradcheck(name):
    def function(*tensors):
        return run(tensors, GATES[name])

    inputs = tuple(trainable(mlp(3, 4, 3, dtype=torch.float64)))
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_every_entry(device):
    module = GatedMLP(*SHAPE[1:], activation=CLAMPED, device=device, dtype=torch.bfloat16)
    x, (w, v, down) = layer(*SHAPE, device).x, module.parameters()
    with torch.no_grad():
        y = glu(x, w, v, activation=CLAMPED)
        assert torch.equal(torch.ops.cutlass_glu.forward(x, w, v, activation=CLAMPED.name), y)
        assert torch.equal(fused_glu(x, v, None, w, activation=CLAMPED), y)
        out = gated_mlp(x, w, v, down, activation=CLAMPED)
        torch.testing.assert_close(out, F.linear(y, down))
        for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert torch.equal(twin(x), out)
        module.up_proj.register_forward_hook(lambda *_: None)
        with allowing_unfused():
            torch.testing.assert_close(module(x), F.linear(y, down), rtol=0.02, atol=0.02)


def test_bench_can_compile_the_function_of_a_loaded_gate():
    branches = torch.randn(2, 9)
    assert torch.equal(
        torch.compile(lambda g, v: CLAMPED(g, v), backend="eager", fullgraph=True)(*branches),
        CLAMPED(*branches),
    )


def test_compile(device):
    def function(tensors):
        return gated_mlp(*tensors[:3], tensors.down, activation=CLAMPED)

    leaves = trainable(mlp(*SHAPE, device, bias=False))
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(gradients(leaves, compiled), gradients(leaves, function))


@pytest.mark.gpu
def test_a_training_step_in_a_graph(dual_gemm):
    leaves = trainable(mlp(*SHAPE, "cuda"))
    dout, graph = torch.randn_like(leaves.x), torch.cuda.CUDAGraph()

    def step():
        return [t.detach() for t in gradients(leaves, lambda tensors: run(tensors, CLAMPED), dout)]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert sum("dual_gemm_kernel" in name for name in kernels_launched(step)) == 2
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    leaves.x.data.normal_()
    graph.replay()
    assert_same(captured, step())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    [
        "sm90_pingpong_128x48x64_cluster2x1x1",
        "sm90_decode_16x64x64_cluster1x1x2",
        "sm80_multistage_128x64x32",
    ],
)
def test_each_kind_of_kernel(kernel):
    require(kernel)
    with forced_kernel(kernel):
        assert_accurate(large_enough_to_clamp(layer(*SHAPE, "cuda", torch.float16)), CLAMPED.name)


# Between them, every function, mostly where a loss of relative accuracy would be blown up.
DELICATE = {
    "sigmoid": lambda g, v: torch.sigmoid(g).log() * v,
    "softplus": lambda g, v: F.softplus(g).log() / v,
    "exp": lambda g, v: (g / 4).exp() * (g.abs() + 1).sqrt() * torch.tanh(v / 64),
    "gelu": lambda g, v: torch.where(
        (g > -9) & (v != 0), F.gelu(g) + F.leaky_relu(g), F.gelu(-g, approximate="tanh")
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("name", DELICATE)
@pytest.mark.filterwarnings("error:cutlass_glu")  # Which says that plain torch ops ran.
def test_the_functions_from_minus_20_to_20(name, dtype):
    gate = torch.linspace(-20, 19.99, 8192, device="cuda").to(dtype).view(8, -1)
    value, results = (1 + torch.rand_like(gate)), torch.empty(3, *gate.shape).to(gate)
    y, *slopes = results
    program = cutlass_glu.gate(DELICATE[name])._program
    passes.gate_backward(program, gate, value, torch.ones_like(gate), (*slopes, y), (None, None))
    exact = with_slopes(DELICATE[name], gate.double(), value.double())
    torch.testing.assert_close(results.double(), exact, rtol=max(2 * torch.finfo(dtype).eps, 1e-5), atol=5e-5)
