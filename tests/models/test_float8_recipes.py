"""Float8 recipes that the op would change. Each is skipped with a reason, and runs as before."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from families import TOKENS, causal
from float8_models import (
    ROWS,
    TENSOR,
    WIDTH,
    finegrained,
    from_compressed_tensors,
    from_torchao,
    from_transformers,
    mlp_of,
    stand_in_for_gemms,
    torchao_config,
)
from mixtures import recorded_experts, tokens
from support import recorded_layers

import cutlass_glu
from cutlass_glu import patch
from cutlass_glu._models import float8


@pytest.fixture(autouse=True)
def _gemms(monkeypatch):
    stand_in_for_gemms(monkeypatch)


def assert_runs_as(model, twin, *given):
    with recorded_layers() as dense, recorded_experts() as routed, torch.no_grad():
        torch.testing.assert_close(model(*given)[0], twin(*given)[0], rtol=0, atol=0)
    assert not dense
    assert not routed


def assert_skipped(model, reason):
    report = patch(model)
    assert (report.patched, report.coverage) == ([], 0), report
    assert all(reason in given and "; " in given for given in report.skipped.values()), report


def weight_only():
    return from_torchao(
        config=pytest.importorskip("torchao.quantization").Float8WeightOnlyConfig(set_inductor_config=False)
    )


def static_experts():
    model, twin = from_transformers("qwen3_moe", scheme="static", experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("activation_scale"):  # The loader does not stack these.
            torch.nn.init.constant_(parameter, 0.01)
    return model, twin


def with_adapters(build, targets=("up_proj",)):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        build()[0], peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    ), None


_FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
RECIPES = {
    "static": (lambda: from_transformers(block=TENSOR, scheme="static"), "static scale for x"),
    "static experts": (static_experts, "static scale for x"),
    "mxfp8": (lambda: from_transformers(block=(1, 32)), "each 1 x 32 weights"),
    "mxfp8 experts": (lambda: from_transformers("qwen3_moe", (1, 32)), "each 1 x 32 weights"),
    "float32": (lambda: from_transformers(dtype=torch.float32), "dtype=torch.bfloat16"),
    "float32 experts": (lambda: from_transformers("qwen3_moe", dtype=torch.float32), "dtype=torch.bfloat16"),
    "shared blocks": (lambda: from_transformers("phi3", sizes={"intermediate_size": 192}), "share blocks"),
    "lora": (lambda: with_adapters(from_transformers), "has LoRA adapters"),
    "torchao lora": (lambda: with_adapters(from_torchao), "has LoRA adapters"),
    "torchao weight-only": (weight_only, "leaves x as it is"),
    "torchao upper bound": (
        lambda: from_torchao(config=torchao_config(activation_value_ub=2.0)),
        "bounds the",
    ),
    "torchao lower bound": (
        lambda: from_torchao(config=torchao_config(activation_value_lb=9.0)),
        "bounds the",
    ),
    "compressed static": (lambda: from_compressed_tensors("FP8"), "static scale for x"),
    "compressed weight-only": (lambda: from_compressed_tensors(input_activations=None), "leaves x as it is"),
    "compressed int8 x": (
        lambda: from_compressed_tensors(input_activations=_FLOAT8 | {"type": "int"}),
        "another way",
    ),
    "compressed result": (lambda: from_compressed_tensors(output_activations=_FLOAT8), "rounds its result"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_another_recipe_is_skipped(name):
    build, reason = RECIPES[name]
    torch.manual_seed(0)
    twin = build()[0]
    torch.manual_seed(0)
    assert_skipped(model := build()[0], reason)
    assert_runs_as(model, twin, TOKENS)


def test_fp4_experts():
    experts = mlp_of(from_transformers("qwen3_moe")[0]).experts
    experts.gate_up_proj = torch.nn.Parameter(torch.zeros(6, 256, WIDTH // 2, dtype=torch.int8), False)
    assert_skipped(experts, "packed weights, such as FP4")


def test_experts_whose_branches_share_a_block():
    config = causal("qwen3_moe", hidden_size=WIDTH, moe_intermediate_size=192, num_experts=4)[0].config
    assert_skipped(finegrained.FP8Experts(config, block_size=(128, 128)), "share blocks")


def test_deepgemms_experts():
    model, _ = from_transformers("qwen3_moe")
    model.config._experts_implementation = "deepgemm"
    assert_skipped(model, "'deepgemm', which may compute otherwise")


def test_lora_on_float8_experts():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(from_transformers("qwen3_moe")[0], config)
    wrapper, given = mlp_of(model.base_model.model).experts, tokens(70, torch.bfloat16, width=WIDTH)
    with torch.no_grad():
        expected = wrapper(*given)
        report = patch(model)
        assert [float8.ADAPTED in reason for reason in report.skipped.values()] == [True] * 2
        with recorded_experts() as calls:  # The set takes PEFT's adapted copy of its weight.
            assert (wrapper(*given) - expected).norm() < 0.07 * expected.norm()
    assert len(calls) == len(report.patched) / 2 == 1


def test_lora_on_down_alone_or_disabled_leaves_the_gate_fused():
    model, _ = with_adapters(from_transformers, ["down_proj"])
    assert len(patch(model).patched) == 2
    with recorded_layers() as calls:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert [call.down for call in calls] == [None, None]
    assert all(one.grad.abs().sum() > 0 for one in model.parameters() if one.requires_grad)

    model, _ = with_adapters(from_transformers)
    with model.disable_adapter(), recorded_layers() as calls:
        assert len(patch(model).patched) == 2
        model(TOKENS)
    with recorded_layers() as later:
        model(TOKENS)
    assert (len(calls), len(later)) == (2, 0)


def test_trained_float8_weights():
    model, _ = causal("llama", intermediate_size=128)
    pytest.importorskip("torchao.float8").convert_to_float8_training(model)
    assert_skipped(model, "trains its weight through float8")


def test_fbgemm():
    fbgemm = pytest.importorskip("transformers.integrations.fbgemm_fp8")
    block = mlp_of(causal("llama")[0])
    block.gate_proj, block.up_proj = (fbgemm.FbgemmFp8Linear(64, 136, bias=False) for _ in range(2))
    assert_skipped(block, "as fbgemm does")


def test_projections_of_two_kinds():
    block = mlp_of(from_transformers()[0])
    block.up_proj = mlp_of(from_torchao(block=ROWS)[0]).up_proj
    assert_skipped(block, "quantised in different ways")


def test_a_model_in_calibration():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model, scheme = causal("llama")[0], quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"all": scheme})
    )
    assert_skipped(model, "rounds its weight on each call")


def test_weights_that_compressed_tensors_has_offloaded():
    model, _ = from_compressed_tensors()
    model(TOKENS)
    for layer in model.model.layers:
        layer.mlp.up_proj._parameters.offload_device = "disk"
    assert_skipped(model, "is offloaded")


def test_a_norm_hides_the_dtype_of_x():
    class Normed(torch.nn.Module):
        def forward(self, x):
            x = self.norm(x)
            return F.silu(self.gate(x)) * self.up(x)

    block, source = Normed(), mlp_of(from_transformers()[0])
    block.norm, block.gate, block.up = torch.nn.RMSNorm(WIDTH).bfloat16(), source.gate_proj, source.up_proj
    assert_skipped(block, "x of unknown dtype")


@pytest.mark.parametrize(
    ("gpu", "kernels", "is_fused"),
    [
        (SimpleNamespace(capability=90), ["sm80_a", "sm90_b"], True),
        (SimpleNamespace(capability=90), ["sm80_a"], False),
        (SimpleNamespace(capability=89), ["sm80_a", "sm90_b"], False),
        (SimpleNamespace(capability=100), ["sm80_a", "sm90_b"], False),
        ("this is a fallback-only package", [], False),
    ],
)
def test_only_hopper_is_quicker_than_the_library(gpu, kernels, is_fused, monkeypatch):
    monkeypatch.setattr(float8, "describe_gpu", lambda index: gpu)
    monkeypatch.setattr(float8, "native", SimpleNamespace(KERNELS=kernels))
    assert float8._has_fast_path(torch.device("cuda", 0)) == is_fused


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_slow_device_is_the_reason(family, monkeypatch):
    monkeypatch.setattr(float8, "_has_fast_path", lambda device: False)
    assert_skipped(from_transformers(family)[0], "slower than its library's own GEMM")


def _static(block, monkeypatch):
    block.up_proj.activation_scale = torch.nn.Parameter(torch.tensor(0.002))


def _replaced_gemm(block, monkeypatch):
    original = finegrained.fp8_linear
    monkeypatch.setattr(finegrained, "fp8_linear", lambda *args, **kwargs: 2 * original(*args, **kwargs))


def _hooked(block, monkeypatch):
    block.up_proj.register_forward_hook(lambda module, args, out: 2 * out)


def _bounded(block, monkeypatch):
    block.up_proj.weight.act_quant_kwargs.hp_value_ub = 1.0


def _weight_only(block, monkeypatch):
    block.gate_proj.weight.act_quant_kwargs = None


def _another_linear(block, monkeypatch):
    kind = type(block.up_proj.weight)
    monkeypatch.setitem(
        kind._TORCH_FN_TABLE[kind], F.linear, lambda f, _, args, __: args[0] @ args[1].dequantize().T
    )


@pytest.mark.parametrize(
    ("build", "change"),
    [
        *((from_transformers, change) for change in (_static, _replaced_gemm, _hooked)),
        *((from_torchao, change) for change in (_bounded, _weight_only, _another_linear)),
    ],
    ids=lambda function: function.__name__.strip("_"),
)
def test_a_later_change_of_recipe_is_seen(build, change, monkeypatch):
    block, x = mlp_of(build()[0]), torch.randn(1, 9, WIDTH).bfloat16()
    twin = copy.deepcopy(block)
    assert patch(block).patched == [""]
    for one in block, twin:
        change(one, monkeypatch)
    assert_runs_as(block, twin, x)
    with cutlass_glu.backend("dual_gemm"), pytest.raises(RuntimeError, match="would run unfused, since"):
        block(x)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_autocast_never_changes_the_results_dtype(dtype, autocast):
    block = mlp_of(from_transformers()[0])
    twin = copy.deepcopy(block)
    patch(block)
    with torch.autocast("cpu", autocast):
        assert_runs_as(block, twin, torch.randn(1, 9, WIDTH).to(dtype))
