"""Which sets of experts are fused, that each keeps its own result, and what the report says of the others."""

import copy
import sys
from pathlib import Path
from types import FunctionType, MethodType

import pytest
import torch
import torch.nn.functional as F
from blocks import with_twin
from families import causal, transformers
from mixtures import (
    COUNT,
    WIDTH,
    assert_alike,
    each_implementation,
    experts_of,
    loss_and_gradients,
    moe,
    needs,
    rebuilt,
    recorded_experts,
    subclass,
    tokens,
)
from torch import nn
from torch.nn.utils import parametrize

import cutlass_glu
from cutlass_glu import Experts, backend, grouped_mlp, patch
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._gates.limits import limits_of


def assert_skipped(experts, reason, given=None):
    twin, kind = copy.deepcopy(experts), type(experts)
    report = patch(experts)
    assert (report.patched, report.coverage, type(experts)) == ([], 0.0, kind)
    assert reason in report.skipped[""]
    assert "; " in report.skipped[""]  # Its next step.
    assert_alike(experts, twin, given, fused=False)


def decorated(**flags):
    """A user's own set of experts. Its eager forward is not what its flags describe."""

    @moe.use_experts_implementation(**flags)
    class Own(nn.Module):
        def __init__(self, config):
            super().__init__()
            n, self.num_experts, self.act_fn = config.intermediate_size, COUNT, nn.SiLU()
            shapes = (2 * n, WIDTH), (WIDTH, n)
            self.gate_up_proj, self.down_proj = (
                nn.Parameter(torch.empty(COUNT, *shape[:: -1 if flags.get("is_transposed") else 1]))
                for shape in shapes
            )

        def forward(self, x, ids, weights):
            return x * weights.sum()

    return Own


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("n", [WIDTH // 2, WIDTH], ids=["square-up", "square-down"])
def test_a_square_weight_is_read_as_it_is_stored(is_transposed, n):
    like = experts_of(implementation="grouped_mm", intermediate_size=n)
    assert_alike(*with_twin(rebuilt(decorated(is_transposed=is_transposed), like)), fused=True)


@each_implementation
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("n", [WIDTH // 2, WIDTH], ids=["square-up", "square-down"])
def test_square_weights_of_transformers_own(family, implementation, n):
    assert_alike(*with_twin(experts_of(family, implementation, intermediate_size=n)), fused=True)


def clamped(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(max=10)) * up.clamp(-10, 10)


@pytest.mark.parametrize("is_patched", [True, False], ids=["patched", "registered"])
def test_clamps_at_ten_are_kept(is_patched):
    experts = subclass(
        experts_of("mixtral", "grouped_mm" if is_patched else "cutlass_glu"), _apply_gate=clamped
    )
    with torch.no_grad():
        experts.gate_up_proj.zero_()[:, :, 0] = 20
        experts.down_proj.zero_()[:, 0, 0] = 1
    if is_patched:
        patch(experts)
    with recorded_experts() as calls:
        out = experts(torch.eye(1, WIDTH), torch.tensor([[3]]), torch.ones(1, 1))
    assert (len(calls), out[0, 0].item()) == (1, pytest.approx(99.995, abs=1e-3))
    out.sum().backward()
    assert experts.down_proj.grad[3, 0, 0].item() == pytest.approx(99.995, abs=1e-3)
    assert not experts.gate_up_proj.grad.any()


@each_implementation
def test_gpt_oss_runs_in_place_with_a_built_in_gate(implementation):
    experts, twin = with_twin(experts_of("gpt_oss", implementation))
    x, *routing = tokens()
    for one in (experts, twin):
        one.limit = 0.75  # So that it bites.
    ((layer, *_),) = assert_alike(experts, twin, (x, *routing), fused=True)
    assert layer.layout == "interleaved"
    assert limits_of(find_activation(layer.activation)).steepness == pytest.approx(1.702)
    for given, stored in ((layer.w, experts.gate_up_proj), (layer.down, experts.down_proj)):
        assert (given.data_ptr(), given.stride()) == (stored.data_ptr(), stored.mT.stride())
    assert (layer.b, layer.down_bias) == (experts.gate_up_proj_bias, experts.down_proj_bias)


def swapped(self, gate_up):
    up, gate = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def doubled_forward(self, *args):
    return 2 * type(self).forward(self, *args)


CHANGES = {
    "activation": (lambda experts: setattr(experts, "act_fn", nn.GELU("tanh")), True),
    "compiled gate": (lambda experts: setattr(experts, "act_fn", nn.Softplus()), True),
    "gate": (lambda experts: setattr(experts, "_apply_gate", MethodType(swapped, experts)), True),
    "weight": (lambda experts: setattr(experts, "down_proj", nn.Parameter(2 * experts.down_proj)), True),
    "hook": (lambda experts: experts.register_forward_hook(lambda _, args, out: out + args[0]), True),
    "wrapper": (lambda experts: setattr(experts, "forward", MethodType(doubled_forward, experts)), True),
    "hooked activation": (lambda experts: experts.act_fn.register_forward_hook(lambda *a: -a[2]), False),
    "reducing activation": (lambda experts: setattr(experts, "act_fn", nn.Softmax(-1)), False),
    "parametrization": (lambda e: parametrize.register_parametrization(e, "down_proj", nn.Tanh()), False),
}


@each_implementation
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_seen(change, implementation):
    """The eager loop takes no notice of `_apply_gate`, so nor may we."""
    pair, (apply, fused) = with_twin(experts_of("mixtral", implementation)), CHANGES[change]
    assert_alike(*pair, fused=True)
    for one in pair:
        apply(one)
    assert_alike(*pair, fused=fused)


@each_implementation
def test_a_flag_counts_only_where_the_implementation_reads_it(implementation):
    pair = with_twin(experts_of("gpt_oss", implementation))
    for one in pair:
        one.has_bias = False
    ((layer, *_),) = assert_alike(*pair, fused=True)
    assert (layer.b is not None) == (implementation == "eager")


def twice(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("implementation", "owner", "name"),
    [
        ("eager", F, "linear"),
        ("batched_mm", torch, "bmm"),
        ("batched_mm", moe, "_batched_linear"),
        ("grouped_mm", moe, "_grouped_mm"),
        ("grouped_mm", F, "grouped_mm"),
    ],
)
def test_a_replaced_gemm_still_runs(implementation, owner, name, monkeypatch):
    experts, twin = with_twin(experts_of("mixtral", implementation))
    assert_alike(experts, twin, fused=True)
    monkeypatch.setattr(owner, name, twice(getattr(owner, name)))
    assert_alike(experts, twin, fused=False)
    assert f"{name} has been replaced" in patch(experts).skipped[""]


@pytest.mark.parametrize("table", ["_local_mapping", "_global_mapping"])
@pytest.mark.parametrize("name", ["grouped_mm", "eager", "mine"])
def test_someone_elses_implementation_still_runs(name, table, monkeypatch):
    experts, twin = with_twin(experts_of("mixtral", name if name != "mine" else None))
    assert_alike(experts, twin, fused=True)
    monkeypatch.setitem(
        getattr(moe.ALL_EXPERTS_FUNCTIONS, table), name, twice(moe.grouped_mm_experts_forward)
    )
    experts.config._experts_implementation = twin.config._experts_implementation = name
    assert_alike(experts, twin, fused=False)
    assert "set_experts_implementation" in patch(experts).skipped[""]


def test_a_replaced_lookup_or_forward_still_runs(monkeypatch):
    experts, twin = with_twin(experts_of())
    for owner, name, replacement in (
        (moe.ExpertsInterface, "get_interface", lambda _, name, loop: twice(loop)),
        (type(twin), "forward", twice(type(twin).forward)),
    ):
        assert_alike(experts, twin, fused=True)
        with monkeypatch.context() as changes:
            changes.setattr(owner, name, replacement)
            assert_alike(experts, twin, fused=False)


def early_forwards(original_forward):
    """The decorator's forward had no table of its own in 5.3, and no `get_interface` in 5.0."""

    def by_lookup(self, *args):
        name = self.config._experts_implementation
        return ALL_EXPERTS_FUNCTIONS.get_interface(name, original_forward)(self, *args)  # noqa: F821

    def by_item(self, *args):
        name = self.config._experts_implementation
        return (original_forward if name == "eager" else ALL_EXPERTS_FUNCTIONS[name])(self, *args)  # noqa: F821

    return [FunctionType(one.__code__, vars(moe), closure=one.__closure__) for one in (by_lookup, by_item)]


@each_implementation
@pytest.mark.parametrize("which", range(2), ids=["5.3", "5.0"])
def test_the_first_releases_of_the_interface(which, implementation, monkeypatch):
    like = experts_of("gpt_oss", implementation)
    pair = with_twin(subclass(like, forward=early_forwards(type(like).forward.__wrapped__)[which]))
    assert_alike(*pair, fused=True)
    monkeypatch.setitem(
        moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "mine", twice(moe.grouped_mm_experts_forward)
    )
    for one in pair:
        one.config._experts_implementation = "mine"
    assert_alike(*pair, fused=False)


def test_a_users_eager_loop_is_not_trusted():
    assert_skipped(rebuilt(decorated(), experts_of(implementation="eager")), "eager loop of its own")


def test_a_subclass_with_its_own_forward():
    like = experts_of()
    assert_skipped(subclass(like, forward=twice(type(like).forward)), "has a forward of its own")


def test_a_replaced_forward():
    experts = experts_of()
    experts.forward = MethodType(doubled_forward, experts)
    assert_skipped(experts, "its forward has been replaced or wrapped")


def test_our_implementation_runs_inside_a_subclasses_forward():
    like = experts_of(implementation="grouped_mm")
    twin = subclass(like, forward=twice(type(like).forward))
    experts = copy.deepcopy(twin)
    experts.config._experts_implementation = "cutlass_glu"
    assert_alike(experts, twin, fused=True)


GATES = {
    "normed": (lambda self, both: F.rms_norm(clamped(self, both), [136]), "more between its projections"),
    "centred": (lambda self, both: clamped(self, both - both.mean()), "applies mean"),
    "one branch": (lambda self, both: self.act_fn(both[:, :136]), "no element-wise function of both"),
    "rounded": (lambda self, both: clamped(self, both).half().float(), "rounds a branch"),
    "by tokens": (lambda self, both: clamped(self, both * (1 + (both.shape[0] > 4))), "number of tokens"),
    "counting": (lambda self, both: vars(self).update(seen=1) or clamped(self, both), "calls vars"),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gate_that_is_no_glu(name):
    gate, reason = GATES[name]
    experts = subclass(experts_of(implementation="grouped_mm"), _apply_gate=gate)
    twin = copy.deepcopy(experts)
    assert_skipped(experts, reason)
    experts.config._experts_implementation = "cutlass_glu"
    assert_alike(experts, twin, fused=False)


def test_fewer_experts_than_the_weights_hold():
    experts = experts_of(implementation="eager")
    experts.num_experts = COUNT - 1
    assert_skipped(experts, "not those of num_experts gated MLPs", tokens(experts=COUNT - 1))


def test_a_norm_after_down():
    if "has_post_expert_norm" not in moe.use_experts_implementation.__kwdefaults__:
        pytest.skip("this transformers has no such norm")
    kind = decorated(has_post_expert_norm=True)
    kind._apply_post_expert_norm = lambda self, out, ids: F.rms_norm(out, [WIDTH])
    assert_skipped(rebuilt(kind, experts_of(implementation="grouped_mm")), "a norm after each expert's down")


def test_a_flag_of_a_later_transformers(monkeypatch):
    monkeypatch.setitem(moe.use_experts_implementation.__kwdefaults__, "has_scales", False)
    plain, scaled = experts_of(), experts_of()
    plain.has_scales, scaled.has_scales = False, True
    assert_alike(*with_twin(plain), fused=True)
    assert_skipped(scaled, "it sets has_scales")


def test_a_loop_that_computes_in_float32_on_purpose():
    needs("openai_privacy_filter")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_local_experts": COUNT, "vocab_size": 8}
    config = transformers.AutoConfig.for_model("openai_privacy_filter", num_hidden_layers=1, **sizes)
    config.pad_token_id = config.eos_token_id = 0
    report = patch(transformers.AutoModel.from_config(config))
    assert ["eager loop of its own" in reason for reason in report.skipped.values()] == [True]


_FEW = {"num_experts_per_tok": 2}
LOOK_ALIKES = {
    "nemotron_h": (
        _FEW
        | {"layers_block_type": ["moe", "attention"], "n_routed_experts": 4, "moe_intermediate_size": 48},
        "its experts have no gate",
    ),
    "llama4_text": (
        {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 48},
        "sorted or weighted",
    ),
    "jetmoe": (_FEW | {"num_local_experts": 4, "kv_channels": 16}, "by code of its own"),
    "dbrx": (
        {
            "d_model": WIDTH,
            "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
            "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH},
        },
        "flat matrices",
    ),
}


@pytest.mark.parametrize("family", LOOK_ALIKES)
def test_look_alikes_keep_their_results_and_are_in_the_report(family):
    needs(family)
    settings, reason = LOOK_ALIKES[family]
    model, _ = causal(family, use_cache=False, **settings)
    expected, report = loss_and_gradients(model), patch(model)
    assert any(reason in given for given in report.skipped.values()), report
    assert report.coverage < 0.5
    with recorded_experts() as calls:
        torch.testing.assert_close(loss_and_gradients(model), expected, rtol=1e-4, atol=2e-5)
        model.set_experts_implementation("cutlass_glu")
        torch.testing.assert_close(loss_and_gradients(model), expected, rtol=1e-4, atol=2e-5)
    assert not calls


def float8_experts(like):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    kind = type("FP8Experts", (fp8.FP8Experts,), {})
    kind = moe.use_experts_implementation(kind, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    return kind(like.config, block_size=(8, 8)), fp8.ALL_FP8_EXPERTS_FUNCTIONS


def test_float8_experts_get_their_librarys_default(monkeypatch):
    experts, table = float8_experts(experts_of(implementation="cutlass_glu"))
    assert "each 8 x 8 weights" in patch(experts).skipped[""]
    monkeypatch.setitem(table._local_mapping, "auto" if "auto" in table else "grouped_mm", lambda *args: args)
    given = tokens(dtype=torch.bfloat16)
    assert experts(*given) == (experts, *given)


def test_mxfp4_experts_are_in_the_report():
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    experts = Mxfp4GptOssExperts(experts_of("gpt_oss", intermediate_size=64).config)
    assert "quantised" in patch(experts).skipped[""]
    del experts.gate_up_proj, experts.down_proj
    experts.gate_up_proj = experts.down_proj = object()  # As they are once loaded.
    assert "quantised" in patch(experts).skipped[""]


def test_a_weight_of_a_tensor_subclass():
    class Rounding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    experts = experts_of()
    experts.down_proj = nn.Parameter(experts.down_proj.detach().as_subclass(Rounding))
    assert "quantised or otherwise special" in patch(experts).skipped[""]


def test_our_own_module_is_left_alone():
    report = patch(nn.Sequential(experts := Experts(4, 8, 16, bias=True)))
    assert (report.coverage, type(experts)) == (None, Experts)


def by_moe(self, x, ids, weights):
    return cutlass_glu.moe(x, self.gate_up_proj, None, self.down_proj, ids, weights, layout="gate_first")


def by_grouped_mlp(self, x, offsets):
    return grouped_mlp(x, self.gate_up_proj, None, self.down_proj, offsets, layout="gate_first")


@pytest.mark.parametrize("forward", [by_moe, by_grouped_mlp])
@pytest.mark.parametrize("uses_interface", [True, False])
def test_a_set_that_has_taken_the_reports_advice_is_left_out(forward, uses_interface):
    like = experts_of()
    experts = subclass(like) if uses_interface else type("OwnExperts", (nn.Module,), {})()
    experts.gate_up_proj, experts.down_proj = like.gate_up_proj, like.down_proj
    type(experts).forward = doubled_forward
    assert "call cutlass_glu." in patch(experts).skipped[""]
    type(experts).forward = forward
    report = patch(experts)
    assert (report.patched, report.skipped, report.coverage) == ([], {}, None)


def test_coverage_counts_experts():
    model = nn.ModuleList([experts_of(intermediate_size=n) for n in (24, 72)])
    model[1].act_fn = nn.Softmax(-1)
    report = patch(model)
    assert (report.patched, [*report.skipped], report.coverage) == (["0"], ["1"], 0.25)


@pytest.mark.parametrize("is_patched", [True, False], ids=["patched", "registered"])
def test_dual_gemm_refuses_a_set_that_would_run_unfused(is_patched):
    experts = experts_of(implementation=None if is_patched else "cutlass_glu")
    if is_patched:
        patch(experts)
    x, ids, weights = tokens()
    with backend("dual_gemm"):
        with pytest.raises(RuntimeError, match=r"MixtralExperts would run unfused, since it is not given x"):
            experts(x, ids, weights[..., None])
        experts.act_fn.register_forward_hook(lambda *_: None)
        with pytest.raises(
            RuntimeError, match=r"would run unfused, since it calls self\.act_fn, which has a"
        ):
            experts(x, ids, weights)


def test_every_class_in_transformers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.delitem(sys.modules, "survey", raising=False)
    import survey

    reasons = dict(survey.surveyed_experts())
    expected = "have no gate", "a norm after", "eager loop of its own", "outside the experts interface"
    unfused = {name: reason for name, reason in reasons.items() if reason}
    assert all(any(text in reason for text in expected) for reason in unfused.values()), unfused
    assert len(unfused) <= len(reasons) // 8
