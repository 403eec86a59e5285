"""Experts among torch's other machinery."""

import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from experts import (
    WEIGHTS,
    Mixture,
    assert_right,
    by_k,
    loop,
    mixture,
    step,
)
from float8_layers import in_float8
from support import assert_same, distance, each_half, example_gates, new_memory_is_nan
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu import Experts, Float8Weight, backend, moe
from cutlass_glu._ops import schemas

each_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recompute"])


def tiny(**sizes):
    given = mixture(dtype=torch.float64, **{"tokens": 5, "experts": 3, "k": 4, "n": 3, "h": 2, **sizes})
    given.expert_ids[0, 0] = -1
    return given.changed(torch.Tensor.double)


def of_floats(given, function):
    """As a function of the tensors of floating point."""
    return lambda *tensors: function(given._replace(**dict(zip(given.floats(), tensors, strict=True))))


def op_arguments(given, layout=None):
    x, w, v, down, b, c, down_bias, *routing = given
    return x, w, v, b, c, down, down_bias, *routing, *[None] * 4, "gelu", layout, False, None


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


def test_the_schemas_are_those_that_programs_have_stored():
    assert str(schemas.experts._schema) == (
        "cutlass_glu::_experts(Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor down, "
        "Tensor? down_bias, Tensor? expert_ids, Tensor? expert_weights, Tensor? offsets, Tensor? up_a, "
        "Tensor? up_b, Tensor? down_a, Tensor? down_b, str activation, str? layout, bool recompute, "
        "str? backend, Tensor? w_scale=None, Tensor? v_scale=None, Tensor? down_scale=None) -> Tensor"
    )


@pytest.mark.parametrize("layout", [None, "interleaved"])
def test_opcheck(experts_device, layout):
    given = mixture(experts_device, tokens=9, k=16, n=8, h=24).merged(layout)
    given = given.changed(by_k, WEIGHTS).in_groups([2, 2, 5, 8]) if layout else given
    whole = (
        given.in_groups([2, 2, 5, 9]) if layout else given
    )  # A spare row of the branches may hold anything.
    arguments = op_arguments(given.trainable(), layout)
    assert {*torch.library.opcheck(schemas.experts, arguments).values()} == {"SUCCESS"}
    assert {*torch.library.opcheck(schemas.saving_experts, op_arguments(whole, layout)).values()} == {
        "SUCCESS"
    }
    tensors = [*op_arguments(given)[:14]]
    needs = [tensor is not None and tensor.is_floating_point() for tensor in tensors]
    arguments = torch.randn(9, 24).to(given.x), tensors, "gelu", layout, needs, None, None
    assert {*torch.library.opcheck(schemas.expert_gradients, arguments).values()} == {"SUCCESS"}


def test_meta_tensors():
    results = step(given := mixture("meta"))
    assert (results["out"].shape, results["out"].device.type) == ((96, 56), "meta")
    assert all(results[name].shape == tensor.shape for name, tensor in given.floats().items())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_compile_needs_one_graph(experts_device, mode):
    torch.compiler.reset()
    counter, gate = CompileCounterWithBackend("aot_eager"), example_gates()["clamped_swiglu"]

    def model(x, w, v, down, b, c, down_bias, ids, weights, offsets, recompute=False):
        options = {"activation": gate, "recompute": recompute}
        return moe(x, w, v, down, ids, weights, b, c, down_bias, **options)

    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (17, 70, 300):
        given = mixture(experts_device, tokens=tokens)
        with mode():
            if mode is torch.enable_grad:
                expected = step(given, function=lambda leaves: model(*leaves, recompute=True))
                assert_same(step(given, function=lambda leaves: compiled(*leaves)), expected)
            else:
                assert_same(compiled(*given), model(*given))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("compiler", "dtype"), [("inductor", torch.bfloat16), ("aot_eager", torch.float32)])
def test_a_compiled_module_trains_under_autocast(experts_device, compiler, dtype):
    torch.compiler.reset()
    module = Experts(4, 64, 48, True, recompute=True, device=experts_device, dtype=dtype)
    given = mixture(experts_device, dtype).trainable()

    def results(function):
        with torch.autocast(experts_device, torch.bfloat16):
            out = function(given.x, given.expert_ids, given.expert_weights)
        leaves = given.x, given.expert_weights, *module.parameters()
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    assert_same(
        results(torch.compile(module, backend=compiler, fullgraph=True, dynamic=True)), results(module)
    )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_new_routing_and_trains(experts_device, strict):
    def inputs(tokens):
        given = mixture(experts_device, tokens=tokens)
        return given.x, given.expert_ids, given.expert_weights

    module = Experts(4, 64, 48, True, recompute=True, device=experts_device, dtype=torch.bfloat16)
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(module, inputs(9), dynamic_shapes=shapes, strict=strict)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [schemas.experts]
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    file.seek(0)
    loaded, (x, *routing) = torch.export.load(file).module(), inputs(70)
    found, expected = (one(x.requires_grad_(), *routing) for one in (loaded, module))
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad(out.sum(), x) for out in (found, expected)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_record_the_op_and_not_the_routing():
    module, first, second = Experts(4, 64, 48), mixture(dtype=torch.float32), mixture(dtype=torch.float32)
    first, second = ((given.x, given.expert_ids, given.expert_weights) for given in (first, second))
    for traced in (torch.jit.trace(module, first), torch.fx.symbolic_trace(module)):
        assert_same(traced(*second), module(*second))


def test_onnx_is_refused(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with Recorder(), pytest.raises(NotImplementedError, match="cannot be exported to ONNX"):
        mixture().run()


def test_a_dispatch_mode_sees_one_op_each_way(experts_device):
    given = mixture(experts_device)
    leaves, dout = given.trainable(), torch.ones_like(given.run())
    with Recorder() as recorder:
        leaves.run().backward(dout)
    ops = [op for op in recorder.seen if not op.is_view]
    assert ops == [schemas.saving_experts, schemas.expert_gradients]
    assert_same(leaves.w.grad, step(given, dout)["w"])


def test_a_profile_names_the_op():
    def ours(given):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            given.run()
        return [event.name for event in profiler.events() if event.name.startswith("cutlass_glu")]

    assert "cutlass_glu::_experts" in ours(mixture())
    assert "cutlass_glu::_saving_experts" in ours(mixture().trainable())


@each_half
@each_recompute
@pytest.mark.parametrize("wide", [["x"], ["x", *WEIGHTS, "b", "c", "down_bias"]], ids=["x", "all"])
def test_autocast(experts_device, dtype, recompute, wide):
    given = mixture(experts_device, dtype)
    mixed = given.changed(torch.Tensor.float, wide).changed(torch.nn.Parameter)

    def under_autocast(leaves):
        with torch.autocast(experts_device, dtype):
            return leaves.run(recompute=recompute)

    with torch.no_grad():
        assert_same(under_autocast(mixed), given.run())  # So the routing weights are not rounded.
    results, expected = step(mixed, function=under_autocast), step(given, recompute=recompute)
    assert_same(results, {name: t.float() if name in wide else t for name, t in expected.items()})


@each_recompute
def test_parameters_get_their_gradients_in_a_region_that_also_ran_without(recompute):
    module, given = Experts(4, 64, 48, recompute=recompute), mixture(dtype=torch.float32)
    with torch.autocast("cpu"):
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                out = module(given.x, given.expert_ids, given.expert_weights)
    out.sum().backward()
    assert all(weight.grad.dtype == torch.float32 and weight.grad.any() for weight in module.parameters())


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert tiny().run().dtype == torch.float64


@pytest.mark.parametrize("layout", [None, "gate_last"])
@pytest.mark.parametrize("names", [[], ["x"], ["w"], ["down"], ["b"], ["down_bias"], None], ids=str)
@each_recompute
def test_the_flop_counter_counts_the_loop_and_any_branches_again(layout, names, recompute):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            out = function()
            out.sum().backward() if out.requires_grad else None
        return counter.get_total_flops()

    given = mixture(dtype=torch.float32)
    partners = {"w": ["w", "v"], "b": ["b", "c"]} if layout else {}
    split = given.trainable(names and partners.get(names[0], names))
    again = 0 if names in ([], ["down_bias"]) or not recompute else 2 * 192 * 2 * 48 * 64
    ours = flops(lambda: given.merged(layout).trainable(names).run(layout=layout, recompute=recompute))
    assert ours == again + flops(lambda: loop(split))


@each_recompute
@pytest.mark.parametrize("name", [*mixture("meta").floats()])
def test_each_gradient_alone(experts_device, name, recompute):
    given = mixture(experts_device)
    leaves, dout = given.trainable([name]), torch.randn(96, 56).to(given.x)
    (found,) = torch.autograd.grad(leaves.run(recompute=recompute), getattr(leaves, name), dout)
    assert distance(found, step(given.changed(torch.Tensor.double), dout, loop)[name]) < 0.01


@each_recompute
@pytest.mark.parametrize("layout", [None, "gate_last", "interleaved"])
def test_every_kind_of_derivative(layout, recompute):
    for given in (tiny().merged(layout), tiny().in_groups([2, 2, 4]).merged(layout)):
        function = of_floats(given, lambda leaves: leaves.run(layout=layout, recompute=recompute))
        inputs = [*given.trainable().floats().values()]
        assert torch.autograd.gradcheck(
            function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
        )
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_recompute
def test_a_second_backward_with_weights_that_come_from_x(experts_device, recompute):
    def penalty_gradients(given, function):
        leaves = given.trainable(["x", *WEIGHTS])
        out = function(leaves._replace(expert_weights=leaves.x[:, :2].sigmoid()))
        (dx,) = torch.autograd.grad(out.square().sum(), leaves.x, create_graph=True)
        return dx, *torch.autograd.grad(dx.square().sum(), leaves[:4])

    given = mixture(experts_device)
    given.expert_ids[::3, 0] = 4
    with new_memory_is_nan():
        found = penalty_gradients(given, lambda leaves: leaves.run(recompute=recompute))
    exact = penalty_gradients(given.changed(torch.Tensor.double), loop)
    assert max(map(distance, found, exact)) < 0.03


def with_changed_scale(name, change):
    given, _ = in_float8(mixture(), "row")
    weight = getattr(given, name)
    return given._replace(**{name: Float8Weight(weight.data, change(weight.scale))})


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_nested_scale_is_refused(name):
    given = with_changed_scale(name, lambda scale: torch.nested.as_nested_tensor(scale, layout=torch.jagged))
    with pytest.raises(TypeError, match=f"{name}.scale is nested"):
        given.run()


def test_a_dtensor_is_refused():
    given = mixture()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded = partial(
            DTensor.from_local, device_mesh=init_device_mesh("cpu", (1,)), placements=[Shard(0)]
        )
        with pytest.raises(TypeError, match=r"down is a DTensor; .* to_local"):
            given._replace(down=sharded(given.down)).run()
        for name in WEIGHTS:
            with pytest.raises(TypeError, match=rf"{name}.scale is a DTensor; .* to_local"):
                with_changed_scale(name, sharded).run()
    finally:
        torch.distributed.destroy_process_group()


def test_torch_func():
    given = tiny()

    def results(function):
        def of_x(x):
            return function(given._replace(x=x))

        gradient, xs = torch.func.grad(lambda x: of_x(x).square().sum()), torch.stack([given.x, -given.x])
        return gradient(given.x), torch.func.jvp(of_x, (given.x,), (given.x,)), torch.vmap(gradient)(xs)

    torch.testing.assert_close(results(Mixture.run), results(loop))


def test_forward_mode_is_refused_under_dual_gemm():
    given = tiny()
    with backend("dual_gemm"), forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        given._replace(x=forward_ad.make_dual(given.x, given.x)).run()


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return saved


def test_recompute_keeps_only_the_inputs(experts_device):
    given = mixture(experts_device).trainable()
    assert {*map(id, saved_by(lambda: given.run(recompute=True)))} == {*map(id, given.given().values())}


@pytest.mark.parametrize("layout", [None, "interleaved"])
def test_no_more_than_the_branches_is_kept_beside_the_inputs(experts_device, layout):
    tokens = mixture(experts_device).merged(layout)
    for given, rows in ((tokens.trainable(), 192), (tokens.in_groups([9, 20, 50, 90]).trainable(), 96)):
        saved = saved_by(lambda given=given: given.run(layout=layout))
        others = [t for t in saved if not any(t is own for own in given)]
        assert sum(t.untyped_storage().nbytes() for t in others) == 2 * rows * 48 * given.x.itemsize


# In multiples of one projection's products: the forward has three.
@pytest.mark.parametrize(
    ("name", "count"), [("x", 3), ("w", 2), ("c", 1), ("down", 1), ("down_bias", 0), ("expert_weights", 1)]
)
@each_recompute
def test_nothing_is_computed_for_a_frozen_input(name, count, recompute):
    given = mixture(dtype=torch.float32, k=48, h=48, bias=name in ("c", "down_bias"))
    out = given.trainable([name]).run(recompute=recompute)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True
    ) as profiler:
        out.sum().backward()
    found = sum(event.flops for event in profiler.events() if event.name in ("aten::mm", "aten::addmm"))
    assert found == (count + 2 * (recompute and name != "down_bias")) * 2 * 192 * 48 * 48


@each_recompute
def test_routing_from_inference_mode_and_an_output_that_is_written_to(experts_device, recompute):
    tokens = mixture(experts_device)
    for given in (tokens, tokens.in_groups([9, 20, 50, 96])):
        with torch.inference_mode():
            frozen = given.changed(torch.clone, ["expert_ids", "offsets"])
        found = step(frozen, function=lambda leaves: leaves.run(recompute=recompute).mul_(2))
        assert_same(found["w"], step(given, recompute=recompute)["w"] * 2)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_watched", [(False, False), (True, False), (False, True)], ids=str)
def test_a_checkpoint_whose_passes_are_not_watched_alike(experts_device, is_watched, use_reentrant):
    given = mixture(experts_device, h=64)
    leaves = given.trainable()

    def twice(x, tensors=leaves):
        return tensors._replace(x=tensors._replace(x=x).run()).run(recompute=True)

    first, second = (Recorder() if watches else nullcontext() for watches in is_watched)
    with first:
        out = checkpoint(twice, leaves.x, use_reentrant=use_reentrant)
    with second:
        out.backward(dout := torch.randn_like(out))
    assert distance(leaves.w.grad, step(given, dout, lambda own: twice(own.x, own))["w"].double()) < 0.02


def test_a_checkpoint_that_recomputes_under_another_backend(experts_device):
    """On a GPU, the fallback's backward then reads the branches that the kernels made."""
    given = mixture(experts_device)
    leaves = given.trainable()
    with backend("fallback"):
        out = checkpoint(lambda _: leaves.run(), leaves.x, use_reentrant=False)
    out.sum().backward()
    assert distance(leaves.w.grad, step(given, torch.ones_like(out))["w"].double()) < 0.01


class Halved(torch.Tensor):
    """It stores twice the weight that it stands for, which only `F.linear` knows."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return F.linear(args[0], args[1] / 2, *args[2:])


@each_recompute
def test_a_weight_subclass_keeps_its_meaning(device, recompute, monkeypatch):
    def special(tensors):
        return tensors.changed(lambda weight: (weight * 2).as_subclass(Halved), WEIGHTS)

    given = mixture(device)
    with backend("dual_gemm"), pytest.raises(RuntimeError, match="w is a Halved"):
        special(given).run()
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", "auto")
    assert_right(special(given).run(), given)
    found = step(given, function=lambda leaves: special(leaves).run(recompute=recompute))
    exact = step(given.changed(torch.Tensor.double), function=loop)
    assert max(distance(found[name], exact[name]) for name in exact) < 0.02
