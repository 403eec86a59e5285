"""Float8 weights, on the fallback and on the kernels."""

import pickle

import float8_layers
import pytest
import torch
import torch.nn.functional as F
from experts import WEIGHTS, free_buffers_of_nan, mixture, require_expert_kernels, with_counts
from float8_layers import E4M3, FORMS, in_float8, in_layout, merged, narrowed, ours, plainly
from support import ACTIVATIONS, LAYOUTS, assert_same, each_half, example_gates, kernels_launched, mlp
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu import Float8Weight, backend, explain, fused_glu, gated_mlp, glu
from cutlass_glu._bench.reference import Judge
from cutlass_glu._engine import float8
from cutlass_glu._engine.backend import current_backend

each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def place(device):
    if has_kernels(device):
        require_expert_kernels()
    return device


def assert_right(out, exact, dtype, activation="silu", form="row", names=WEIGHTS):
    """Only the kernels may round x and y."""
    roundings = dict.fromkeys(names, form) if has_kernels(out.device.type) else None
    float8_layers.assert_right(out, exact, dtype, activation, roundings)


def has_kernels(place):
    return place == "cuda" and current_backend() == "dual_gemm"


def dense_and_routed(place, dtype=torch.bfloat16, k=320, n=256):
    tokens = mixture(place, dtype, k=k, n=n, h=136)
    return mlp(96, k, n, place, dtype), tokens, tokens.in_groups([10, 10, 41, 90])


@each_half
@each_form
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_function_form_and_layout(place, dtype, form, layout):
    for tensors in (mlp(96, 320, 256, place, dtype, down=False), *dense_and_routed(place, dtype)):
        given, exact = in_layout(tensors, form, layout)
        assert_right(ours(given, layout=layout), exact, dtype, form=form)


@pytest.mark.parametrize("names", [("w", "v"), ("down",)], ids="-".join)
def test_some_weights_stay_in_16_bits_and_blocks_are_partial(place, names):
    for tensors in dense_and_routed(place, n=192):
        given, exact = in_float8(tensors, "block", names)
        assert_right(ours(given), exact, torch.bfloat16, form="block", names=names)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "clamped_swiglu", "mish_glu"])
def test_every_gate(place, activation):
    name = activation if activation in ACTIVATIONS else example_gates()[activation].name
    given, exact = in_float8(mlp(96, 200, 136, place), "block")
    assert_right(ours(given, activation=name), exact, torch.bfloat16, name, "block")


@each_form
def test_a_weight_of_several_parts(place, form, monkeypatch):
    monkeypatch.setattr(float8, "_PART_ELEMENTS", 100 * 320)
    given, exact = in_float8(mlp(96, 320, 300, place), form)
    assert_right(ours(given), exact, torch.bfloat16)
    assert_gradients_are_right(given, exact)


def test_fused_glu_activates_v():
    given, _ = in_float8(mlp(8, 64, 48, down=False), "row")
    assert_same(fused_glu(given.x, given.v, given.c, given.w, given.b, "silu"), ours(given))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1), (1, 48, 1)])
def test_experts_may_share_their_scales(place, shape):
    given, exact = in_float8(mixture(place), "tensor")
    scale = 0.002 + 0.002 * torch.rand(shape, device=place)
    given, exact = (
        given._replace(w=Float8Weight(given.w.data, scale)),
        exact._replace(w=given.w.data.double() * scale),
    )
    assert_right(ours(given), exact, torch.bfloat16)


def test_a_scale_is_not_rounded_to_a_power_of_two(place):
    weight = Float8Weight(torch.ones(8, 128, device=place).to(E4M3), torch.tensor(1.5, device=place))
    x = torch.ones(1, 128, dtype=torch.float16, device=place)
    assert glu(x, weight, weight, activation="none").unique().tolist() == [192 * 192]


@each_half
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_branch_has_its_own_scale(place, dtype, layout):
    tensors = mlp(96, 256, 192, place, dtype, bias=False, down=False)
    data = torch.randn(2, 192, 256, device=place).mul(30).to(E4M3)
    w, v = (
        Float8Weight(one, torch.full((1, 1), scale, device=place))
        for one, scale in zip(data, (1e-6, 1.0), strict=True)
    )
    exact = tensors._replace(x=tensors.x.double(), w=w.data.double() * w.scale, v=v.data.double())
    assert_right(ours(merged(tensors._replace(w=w, v=v), layout), layout=layout), exact, dtype)


def test_a_scale_below_float16s_range(place):
    x = torch.full((4, 256), 4096, dtype=torch.float16, device=place)
    data = torch.ones(8, 256, device=place).to(E4M3)
    for sizes in ((8, 1), (1, 2)):
        tiny = Float8Weight(data, torch.full(sizes, 2.0**-28, device=place))
        assert glu(x, tiny, tiny, activation="none").unique().tolist() == [2.0**-16]


def test_blocks_of_very_different_scales(place):
    x = torch.randint(-7, 8, (64, 256), device=place).half() / 4  # Float8 holds these.
    x[:, -1] = 7 / 4
    x *= torch.arange(256, device=place) >= 128
    data = torch.randn(128, 256, device=place).mul(50).to(E4M3)
    for scales in ([100, 1e-5], [0, -1e-5]):
        w = Float8Weight(data, torch.tensor([scales], device=place))
        branch = 128 * x.double() @ (data.double() * w.scale[0, 1]).T
        error = glu(128 * x, w, w, activation="none") - branch**2
        assert error.norm() < 1.5e-3 * branch.square().norm()


def test_a_float16_gradient_through_a_small_scale(place):
    x = torch.zeros(4, 128, dtype=torch.float16, device=place, requires_grad=True)
    w = Float8Weight(torch.full((256, 128), 256, device=place).to(E4M3), torch.tensor(2.0**-16, device=place))
    y = glu(x, w, w, x.new_ones(256), x.new_zeros(256), activation="none")
    assert torch.autograd.grad(y, x, torch.full_like(y, 2.0**-12))[0].unique().tolist() == [2.0**-12]


@each_form
def test_zeros_give_finite_results(place, form):
    given, exact = in_float8(mlp(96, 256, 256, place, torch.float16, bias=False), form)
    for x in (given.x, exact.x):
        x[:2], x[1, 7] = 0, 2.0**-10
    if form != "tensor":  # 128 columns of y are then zero.
        given.v.scale[: 128 if form == "row" else 1], exact.v[:128] = 0, 0
        given.v.data.view(torch.uint8)[:128] = 0x7F  # NaN, as torchao leaves there.
    assert_right(ours(given), exact, torch.float16)


def test_the_scales_dtype_changes_no_bit(place):
    given, _ = in_float8(mlp(40, 320, 192, place), "block")
    powers = {name: getattr(given, name).scale.abs().log2().round().exp2() for name in WEIGHTS}
    results = [
        ours(
            given._replace(
                **{n: Float8Weight(getattr(given, n).data, s.to(dtype)) for n, s in powers.items()}
            )
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.float64)
    ]
    assert_same(results[1:], results[:1] * 3)


@each_form
def test_any_strides(place, form):
    given, exact = in_float8(mlp(96, 320, 192, place), form)
    wide = F.pad(given.w.data.view(torch.uint8), (3, 128), value=0x7F).view(E4M3)
    w = Float8Weight(wide[:, 3:323], given.w.scale.T.contiguous().T)
    v = Float8Weight(given.v.data.view(torch.uint8).T.contiguous().T.view(E4M3), given.v.scale)
    assert_right(ours(given._replace(w=w, v=v)), exact, torch.bfloat16)


def test_an_expert_that_nobody_chose_affects_nothing(place):
    given, exact = in_float8(with_counts([1, 129, 0], place, k=256, n=128, h=128), "block")
    given.w.scale[2] = torch.nan
    free_buffers_of_nan(place)
    assert_right(ours(given), exact, torch.bfloat16)


@each_form
@pytest.mark.parametrize("empty", ["tokens", "experts", "k", "n", "h"])
def test_empty_sizes(place, form, empty):
    given, exact = in_float8(mixture(place, **{empty: 0}), form)
    torch.testing.assert_close(ours(given), narrowed(exact, torch.bfloat16).run(), rtol=0, atol=0.05)
    sizes = [0 if name == empty else 48 for name in ("tokens", "k", "n")]
    given, exact = in_float8(mlp(*sizes, place), form)
    torch.testing.assert_close(ours(given).double(), plainly(exact), rtol=0.1, atol=0.3)


def assert_gradients_are_right(given, exact, run=ours):
    names = [name for name in ("x", "b", "c", "down_bias", "expert_weights") if name in given.given()]
    dout = torch.randn_like(plainly(exact)).to(given.x.dtype)

    def gradients(tensors, function):
        leaves = {name: getattr(tensors, name).detach().requires_grad_() for name in names}
        out = function(tensors._replace(**leaves))
        return torch.autograd.grad(out, [*leaves.values()], dout.to(out))

    references = gradients(exact, plainly), gradients(narrowed(exact, given.x.dtype), plainly)
    for name, found, *pair in zip(names, gradients(given, run), *references, strict=True):
        judge = Judge(*pair)
        assert found.dtype == getattr(given, name).dtype
        assert judge.is_within(found, 2), (name, judge.error(found), judge.eager_error)


@each_half
@each_form
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_reach_all_but_the_weights(place, dtype, form, recompute):
    for tensors in dense_and_routed(place, dtype):
        given, exact = in_float8(tensors, form)
        assert_gradients_are_right(given, exact, lambda leaves: ours(leaves, recompute=recompute))


def test_data_and_scale_get_no_gradient():
    """transformers loads both with requires_grad."""
    given, _ = in_float8(mlp(8, 64, 48), "row")
    parts = [torch.nn.Parameter(one) for one in (given.w.data, given.w.scale)]
    given = given._replace(w=Float8Weight(*parts))
    assert not ours(given).requires_grad
    ours(given._replace(x=given.x.requires_grad_())).sum().backward()
    assert [part.grad for part in parts] == [None, None]


def test_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        made, exact = in_float8(mlp(96, 64, 48), "row")
    given = made._replace(**{n: one.clone() for n, one in made.given().items() if n not in WEIGHTS})
    assert_gradients_are_right(given, exact._replace(**{n: one.clone() for n, one in exact.given().items()}))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_no_wide_copy_of_a_weight_is_kept(is_compiled):
    given, _ = in_float8(mlp(4, 320, 384), "block")
    powers = given.w.scale.abs().log2().round().exp2().to(torch.float8_e8m0fnu)
    x = given.x.detach().requires_grad_()
    given, kept = given._replace(x=x, w=Float8Weight(given.w.data, powers)), []
    run = torch.compile(gated_mlp, fullgraph=True) if is_compiled else gated_mlp
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        out = run(**given.given())
    assert {one.dtype for one in kept if one.numel() >= 384 * 320} == {E4M3}
    found, expected = ([one, *torch.autograd.grad(one.sum(), x)] for one in (out, ours(given)))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.05)


def test_an_exported_program_trains_and_counts_its_flops():
    given, _ = in_float8(mlp(4, 320, 192), "block")

    class Layer(torch.nn.Module):
        def forward(self, x):
            return ours(given._replace(x=x))

    x, results = given.x.detach().requires_grad_().clone(), []  # The counter refuses a leaf.
    for module in (Layer(), torch.export.export(Layer(), (given.x,)).module()):
        with FlopCounterMode(display=False) as counter:
            results.append([out := module(x), *torch.autograd.grad(out.sum(), x)])
        # The backward computes the branches again.
        assert counter.get_total_flops() == 2 * 4 * (3 + 3 + 2) * 320 * 192
    assert_same(*results)


def test_a_pickle_has_the_public_name():
    assert b"_spec" not in pickle.dumps(Float8Weight)


@each_half
def test_autocast_casts_all_but_the_float8_weights(place, dtype):
    for tensors in dense_and_routed(place, dtype):
        given, _ = in_float8(tensors, "block", ("w", "v"))
        wide = given._replace(x=given.x.float(), b=given.b.float(), down=given.down.float())
        with torch.autocast(place, dtype):
            found = ours(wide)
        assert_same(found, ours(given))


def test_torch_func():
    given, _ = in_float8(mlp(8, 200, 48), "block")
    x = given.x.detach().requires_grad_()
    (expected,) = torch.autograd.grad(ours(given._replace(x=x)).sum(), x)
    of_each_row = torch.vmap(torch.func.grad(lambda row: ours(given._replace(x=row)).sum()))
    torch.testing.assert_close(of_each_row(given.x), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("fault", ["x has dtype", "w.scale has dtype", "b has shape"])
def test_bad_input_is_refused_under_torch_func(fault, is_routed):
    given, _ = in_float8(dense_and_routed("cpu")[is_routed], "block")
    changes = {
        "x has dtype": {"x": given.x.float()},
        "w.scale has dtype": {"w": Float8Weight(given.w.data, given.w.scale.int())},
        "b has shape": {"b": given.b[..., :1]},  # It would broadcast.
    }
    bad = given._replace(**changes[fault])
    with pytest.raises((TypeError, ValueError), match=fault):
        torch.func.grad(lambda x: ours(bad._replace(x=x)).sum())(bad.x)


def test_forward_mode_and_a_batch_of_scales():
    given, exact = in_float8(mlp(8, 200, 48), "block")
    tangent = torch.randn_like(given.x)
    _, found = torch.func.jvp(lambda x: ours(given._replace(x=x)), (given.x,), (tangent,))
    _, expected = torch.func.jvp(lambda x: plainly(exact._replace(x=x)), (exact.x,), (tangent.double(),))
    assert (found - expected).norm() < 0.01 * expected.norm()

    def with_scale(scale):
        return ours(given._replace(w=Float8Weight(given.w.data, scale)))

    scales = torch.stack([given.w.scale, given.w.scale / 3])
    torch.testing.assert_close(torch.vmap(with_scale)(scales), torch.stack([*map(with_scale, scales)]))


def test_a_compiled_step(place):
    for tensors in dense_and_routed(place):
        given, exact = in_float8(tensors, "row")
        torch.compiler.reset()
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
        assert_same(compiled(given), ours(given))
        assert_gradients_are_right(given, exact, compiled)


def test_a_second_backward():
    for tensors in dense_and_routed("cpu", k=64, n=48):
        results = []
        for given, run in zip(in_float8(tensors, "row"), (ours, plainly), strict=True):
            x = given.x.detach().requires_grad_()
            (dx,) = torch.autograd.grad(run(given._replace(x=x)).sum(), x, create_graph=True)
            results += torch.autograd.grad(dx.square().sum(), x)
        assert (results[0] - results[1]).norm() < 0.02 * results[1].norm()


def test_a_jagged_x():
    given, _ = in_float8(mlp(8, 64, 48), "row")
    jagged = torch.nested.nested_tensor_from_jagged(given.x, torch.tensor([0, 3, 8]))
    assert_same(ours(given._replace(x=jagged)).values(), ours(given))


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_inputs(dual_gemm):
    require_expert_kernels()
    for tensors in dense_and_routed("cuda"):
        (given, _), graph = in_float8(tensors, "block"), torch.cuda.CUDAGraph()
        ours(given)
        with torch.cuda.graph(graph):
            out = ours(given)
        given.x.normal_(), given.w.scale.mul_(1.5), given.given().get("expert_ids", given.x).clamp_(max=2)
        graph.replay()
        assert_same(out, ours(given))


@pytest.mark.gpu
def test_a_graph_of_the_experts_fallback_is_refused():
    given, _ = in_float8(mixture("cuda"), "row")
    with backend("fallback"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        given.x.neg_()
        with pytest.raises(RuntimeError, match="float8 experts"):
            ours(given)


def test_torch_may_add_in_float16(place):
    given, _ = in_float8(mlp(96, 320, 192, place, torch.float16), "block")
    x = given.x.detach().requires_grad_()

    def step():
        return [out := ours(given._replace(x=x)), *torch.autograd.grad(out.sum(), x)]

    expected = step()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        torch.testing.assert_close(step(), expected, rtol=0.01, atol=0.01)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "dual_gemm"])
def test_out_of_memory_leaves_the_next_call_working(hopper, name):
    huge = mlp(2**20, 16, 2**20, "cuda"), mixture("cuda", tokens=2**20, experts=2, k=16, n=2**20, h=16)
    for tensors, small in zip(huge, dense_and_routed("cuda"), strict=False):
        given, exact = in_float8(small, "block")
        with backend(name):
            with pytest.raises(torch.OutOfMemoryError):
                ours(in_float8(tensors, "row")[0])
            float8_layers.assert_right(
                ours(given), exact, torch.bfloat16, "silu", dict.fromkeys(WEIGHTS, "block")
            )


def test_explain_says_what_runs(place):
    for tensors in dense_and_routed(place):
        given, _ = in_float8(tensors, "row")
        route = explain(given.x, given.w, given.v)
        assert (route.backend == "dual_gemm") == has_kernels(place) == (not route.reasons)
        if has_kernels(place):
            assert ("float8" in route.kernel, route.copies) == (True, ())
            launched = kernels_launched(lambda: ours(given))  # noqa: B023
            assert all("cutlass_glu" in name for name in launched)
            assert sum("e4m3" in name for name in launched) == 2


def test_dual_gemm_gives_the_reason():
    for tensors in dense_and_routed("cpu"):
        with backend("dual_gemm"), pytest.raises(RuntimeError, match="the device is cpu"):
            ours(in_float8(tensors, "row")[0])


@each_form
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_token_spoils_itself_alone(place, form, value):
    for tensors in dense_and_routed(place):
        given, _ = in_float8(tensors, form)
        expected = ours(given)
        given.x[3, 200] = value
        found = ours(given)
        assert not found[3].isfinite().any()
        assert_same(found[4:], expected[4:])


@each_half
def test_a_group_of_small_values_beside_huge_ones(place, dtype):
    given, exact = in_float8(mlp(96, 256, 128, place, dtype, down=False), "block")
    for x in (given.x, exact.x):
        x[:, :128] *= 2**12
        x[:, 128:] /= 2**8
    for weight, product in ((given.w, exact.w), (given.v, exact.v)):
        for tensor, edge in ((weight.scale, 1), (product, 128)):
            tensor[:, :edge] /= 2**12
            tensor[:, edge:] *= 2**8
    assert_right(ours(given), exact, dtype, form="block")
