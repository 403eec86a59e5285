"""The backward among torch's other machinery: what it keeps, what it runs, and what it works with."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import LAYOUTS, assert_same, each_mode, gradients, kernels_launched, mlp, run, step
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cutlass_glu import GatedMLP, backend, explain
from cutlass_glu._bench.reference import GradientOracle, Mlp, eager_mlp, merged_mlp, trainable
from cutlass_glu._engine import passes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck(device, layout):
    leaves = trainable(merged_mlp(mlp(9, 16, 21, device), layout))
    ops = torch.ops.cutlass_glu
    for op, arguments in (
        (ops.forward, (*leaves[:5], "gelu", layout)),
        (ops._layer, (*leaves, "gelu", layout, layout == "gate_last", None)),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@each_mode
def test_what_is_kept(device, down, recompute):
    leaves, kept = trainable(mlp(9, 16, 21, device, down=down)), []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        run(leaves, recompute=recompute)
    others = [tensor.shape for tensor in kept if not any(tensor is leaf for leaf in leaves)]
    assert others == ([] if recompute else [(9, 21)] * 2)


def test_frozen_weights_do_not_keep_x(device):
    tensors = mlp(9, 16, 24, device)
    leaf = tensors.x.requires_grad_()
    x = leaf.clone()
    x += run(tensors._replace(x=x))
    assert_same(torch.autograd.grad(x.sum(), leaf), torch.autograd.grad((leaf + run(tensors)).sum(), leaf))


@each_mode
def test_the_output_may_be_changed_in_place(device, down, recompute):
    leaves = trainable(mlp(6, 16, 24, device, down=down))
    leaves = leaves._replace(x=leaves.x.view(2, 3, 16))
    function = partial(run, recompute=recompute)
    assert_same(
        gradients(leaves, lambda t: function(t).mul_(2)), gradients(leaves, lambda t: function(t) * 2)
    )


def test_a_weight_changed_before_the_backward_is_an_error():
    leaves = trainable(mlp(6, 16, 24))
    out = run(leaves)
    leaves.down.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_retain_graph(device, layout, down, recompute):
    leaves = trainable(merged_mlp(mlp(70, 64, 131, device, down=down), layout))
    out, inputs = run(leaves, layout=layout, recompute=recompute), [*leaves.given().values()]
    dout = torch.randn_like(out)
    before = [tensor.clone() for tensor in (*inputs, out, dout)]
    first = torch.autograd.grad(out, inputs, dout, retain_graph=True)
    assert_same(torch.autograd.grad(out, inputs, dout), first)
    assert_same([*inputs, out, dout], before)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(out, inputs, dout)


@each_mode
def test_hooks_may_change_the_strides_of_what_is_kept(device, down, recompute):
    leaves, function = trainable(mlp(70, 64, 131, device, down=down)), partial(run, recompute=recompute)
    with saved_tensors_hooks(lambda tensor: tensor.cpu().contiguous(), lambda tensor: tensor.to(device)):
        offloaded = gradients(leaves, function)
    assert_same(offloaded, gradients(leaves, function))


@each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_autocast(device, reentrant, down, recompute):
    def results(wrap):
        torch.manual_seed(1)
        leaves = trainable(mlp(70, 64, 131, device, torch.float32, down=down))
        with torch.autocast(device, torch.float16):
            out = wrap(lambda *tensors: run(Mlp(*tensors), recompute=recompute), *leaves)
        out.backward(torch.randn_like(out))
        assert out.dtype == torch.float16
        assert all(leaf.grad.dtype == torch.float32 for leaf in leaves.given().values())
        return [leaf.grad for leaf in leaves.given().values()]

    assert_same(
        results(partial(checkpoint, use_reentrant=reentrant)), results(lambda f, *tensors: f(*tensors))
    )


@pytest.mark.gpu
def test_a_checkpoint_may_recompute_under_another_backend(dual_gemm):
    leaves = trainable(mlp(70, 64, 131, "cuda"))
    with backend("fallback"):
        out = checkpoint(run, leaves, use_reentrant=False)
    dout = torch.randn_like(out)
    out.backward(dout)
    assert (
        GradientOracle(leaves, "silu", dout).faults({name: t.grad for name, t in leaves.given().items()})
        == []
    )


@each_mode
def test_a_backward_inside_autocast_keeps_the_forwards_dtype(down, recompute):
    leaves = trainable(mlp(9, 16, 24, dtype=torch.float32, down=down))
    out = run(leaves, recompute=recompute)
    with torch.autocast("cpu"):
        inside = gradients(leaves, lambda _: out)
    assert_same(inside, gradients(leaves, partial(run, recompute=recompute)))


def test_grad_scaler_skips_a_step_that_overflows(device):
    leaves = trainable(mlp(70, 64, 136, device, torch.float32))
    optimizer, start = torch.optim.SGD([leaves.w], lr=0.1), leaves.w.clone()
    moved = []
    for scale in (2.0**30, 2.0**10):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = run(leaves).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        moved.append(not torch.equal(leaves.w, start))
    assert moved == [False, True]
    assert leaves.w.isfinite().all()


@each_mode
def test_a_gradient_penalty(device, down, recompute):
    tensors = mlp(70, 64, 131, device, down=down)

    def penalty_gradient(function, dtype):
        leaves = trainable(tensors, dtype)
        (dx,) = torch.autograd.grad(function(leaves).sum(), leaves.x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), leaves.w)[0]

    exact = penalty_gradient(partial(eager_mlp, activation="silu"), torch.float64)
    assert (penalty_gradient(partial(run, recompute=recompute), None) - exact).norm() < 0.02 * exact.norm()


@each_mode
def test_torch_func(down, recompute):
    tensors = mlp(5, 4, 6, dtype=torch.float64, down=down)

    def per_sample(function):
        def loss(w, x):
            return function(tensors._replace(x=x, w=w)).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(tensors.w, tensors.x)

    exact = per_sample(partial(eager_mlp, activation="silu"))
    torch.testing.assert_close(per_sample(partial(run, recompute=recompute)), exact)
    with backend("dual_gemm"), pytest.raises(RuntimeError, match=r"inside a torch\.func transform"):
        per_sample(partial(run, recompute=recompute))


@each_mode
def test_meta_tensors_and_inference_mode(device, down, recompute):
    leaves = trainable(mlp(9, 16, 21, device, down=down))
    results = step(mlp(9, 16, 21, "meta", down=down), recompute=recompute)
    assert all(results[name].shape == leaf.shape for name, leaf in leaves.given().items())
    with torch.inference_mode():
        out = run(leaves, recompute=recompute)
    assert (out.shape, out.requires_grad) == (results["out"].shape, False)
    assert GradientOracle(leaves, "silu", out.clone()).faults({"out": out}) == []


@pytest.mark.gpu
@each_mode
def test_a_whole_step_in_a_cuda_graph(dual_gemm, down, recompute):
    tensors, new = (mlp(333, 264, 1111, "cuda", down=down) for _ in range(2))
    dout, graph = torch.randn_like(run(tensors)), torch.cuda.CUDAGraph()
    step(tensors, dout, recompute=recompute)  # cuBLAS cannot start up during a capture.
    with torch.cuda.graph(graph):
        results = step(tensors, dout, recompute=recompute)
    for name, tensor in tensors.given().items():
        tensor.copy_(getattr(new, name))
    graph.replay()
    assert_same(results, step(new, dout, recompute=recompute))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_forwards_backend_governs_its_backward(monkeypatch, compiled, recompute):
    seen, original = [], passes.branch_gradients
    monkeypatch.setattr(
        passes, "branch_gradients", lambda *given: seen.append(given[2].backend) or original(*given)
    )
    torch.compiler.reset()
    function = partial(run, recompute=recompute)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    leaves = trainable(mlp(9, 16, 24))
    for name in ("fallback", "auto"):
        with backend(name):
            loss = function(leaves).sum()
        with backend("dual_gemm"), ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
    assert seen == ["fallback", "auto"]


@pytest.mark.parametrize("tracer", ["backend", "export"])
def test_so_it_does_in_a_graph_that_names_no_backend(monkeypatch, tracer):
    seen, original = [], passes.branch_gradients
    monkeypatch.setattr(
        passes, "branch_gradients", lambda *given: seen.append(given[2].backend) or original(*given)
    )
    nn, x = torch.nn, torch.randn(9, 16)
    if tracer == "export":
        model = torch.export.export(GatedMLP(16, 24), (x,)).module()
    else:
        torch.compiler.reset()
        model = torch.compile(
            nn.Sequential(nn.Linear(16, 48), nn.GLU(), nn.Linear(24, 16)), backend="cutlass_glu"
        )
    for name in ("fallback", "auto"):
        with backend(name):
            loss = model(x).sum()
        loss.backward()
    assert seen == ["fallback", "auto"]


@pytest.mark.parametrize(
    ("trained", "wanted", "steps"),
    [
        ("x", [True, True, False, False, False], ["_input_gradient"]),
        ("w", [True, False, False, False, False], ["_weight_gradient"]),
        ("c", [False, True, False, False, True], []),
        ("down", [False, False, True, False, False], ["_down_gradient"]),
    ],
)
def test_nothing_is_computed_for_frozen_inputs(trained, wanted, steps):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                calls.append((function.overloadpacket.__name__, args))
            return function(*args, **kwargs or {})

    tensors = mlp(9, 16, 24)
    leaf = getattr(tensors, trained).requires_grad_()
    out, dout = run(tensors), torch.randn_like(tensors.x)
    with Recorder():
        torch.autograd.grad(out, leaf, dout)
    assert [name for name, _ in calls] == ["_branch_gradients", *steps]
    assert calls[0][1][-1] == wanted


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_kernels_of_a_step(dual_gemm, layout, down, recompute):
    """Beside ours there are only GEMMs: no copy, no concatenation and no addition."""
    tensors = merged_mlp(mlp(4096, 1024, 2048, "cuda", bias=False, down=down), layout)
    dout = torch.randn_like(run(tensors, layout=layout))
    names = kernels_launched(lambda: step(tensors, dout, layout=layout, recompute=recompute))
    first, second = (name for name in names if "cutlass_glu" in name)
    fuses_down = down and torch.cuda.get_device_capability() == (9, 0)
    assert ("_forward" if recompute else "_save") in first
    assert ("_recompute" if recompute else "_down" if fuses_down else "gate_backward") in second
    assert not any("at::native" in name or "Memcpy" in name for name in names)
    with torch.no_grad():
        leaves = trainable(tensors)
        assert "_forward" in kernels_launched(lambda: run(leaves, layout=layout))[0]


@pytest.mark.gpu
def test_explain_names_the_kernel_that_saves(dual_gemm):
    leaves = trainable(mlp(300, 256, 520, "cuda"))
    assert "_save_" in explain(*leaves[:5]).kernel


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("m", [256, 4096])
def test_peak_memory_is_below_eagers(dual_gemm, m, down, recompute):
    leaves = trainable(mlp(m, 1024, 4096, "cuda", bias=False, down=down))
    dout = torch.randn_like(run(leaves))

    def peak(function):
        gradients(leaves, function, dout)
        dout.detach().requires_grad_().sum().backward()  # Autograd's thread may still hold those gradients.
        gc.collect()  # What earlier tests left must not count for one side only.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        gradients(leaves, function, dout)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak(partial(run, recompute=recompute)) < peak(partial(eager_mlp, activation="silu"))
