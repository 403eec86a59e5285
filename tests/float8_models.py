"""Tiny float8 checkpoints, loaded by their libraries' own loaders. Each has a twin in float64."""

import json
import re
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from families import causal, transformers
from mixtures import MIXTURES

safetensors = pytest.importorskip("safetensors.torch")
finegrained = pytest.importorskip("transformers.integrations.finegrained_fp8")

E4M3, WIDTH = torch.float8_e4m3fn, 256
BLOCKS, ROWS, TENSOR = (128, 128), (1, None), (None, None)
# The kernels round x and y to e4m3, which costs a block about 5%. The fallback rounds neither.
TOLERANCES = {"cpu": 0.012, "cuda": 0.07}
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 384, "initializer_range": WIDTH**-0.5}
_IN_AN_MLP = re.compile(r"\.mlp\..*_proj\.weight$")


def _spread(scale, shape, block):
    """A scale for each element."""
    for dim, size in zip((-2, -1), block, strict=True):
        scale = scale.repeat_interleave(size or shape[dim], dim).narrow(dim, 0, shape[dim])
    return scale


def _quantised(weight, block, dtype):
    """Its data, its scale, and what they stand for. Scales differ, so that one in the wrong place shows."""
    sizes = [-(-whole // (size or whole)) for whole, size in zip(weight.shape, block, strict=True)]
    scale = ((1 + 7 * torch.rand(sizes)) * weight.abs().max() / 448).to(dtype)
    each = _spread(scale.double(), weight.shape, block)
    data = (weight / each).clamp(-448, 448).float().to(E4M3)
    return data, scale, data.double() * each


def _source(family, **settings):
    routed = MIXTURES.get(family, {}) | ({"moe_intermediate_size": 128} if family in MIXTURES else {})
    model, _ = causal(family, **_SIZES | routed | {"use_cache": False} | settings)
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            torch.nn.init.normal_(parameter, std=WIDTH**-0.5)
    return model.bfloat16()


def _load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def _from_checkpoint(model, block, stored, config, scale_dtype=torch.float32, **options):
    """`stored` names the tensors that the checkpoint has beside a weight, given its scale."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        file, settings = Path(folder, "model.safetensors"), Path(folder, "config.json")
        state = {name: one.clone() for name, one in safetensors.load_file(file).items()}
        exact = {name: one.double() for name, one in state.items()}
        for name in filter(_IN_AN_MLP.search, exact):
            state[name], scale, exact[name] = _quantised(state[name], block, scale_dtype)
            state |= {name.removesuffix("weight") + key: one for key, one in stored(scale).items()}
        safetensors.save_file(exact, file)
        twin = _load(folder, dtype=torch.float64)
        twin.load_state_dict({name: one.clone() for name, one in twin.state_dict().items()}, assign=True)
        file.unlink()
        safetensors.save_file(state, file)
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"quantization_config": config}))
        loaded = _load(folder, **{"dtype": torch.bfloat16} | options)
    twin.config._experts_implementation = "eager"
    return loaded, twin


def from_transformers(
    family="llama",
    block=BLOCKS,
    device="cpu",
    scheme="dynamic",
    scale_dtype=torch.float32,
    sizes=(),
    **options,
):
    def stored(scale):
        is_scalar = block == TENSOR and family not in MIXTURES
        extra = {"activation_scale": torch.tensor(0.01)} if scheme == "static" else {}
        return {"weight_scale_inv": scale.view(()) if is_scalar else scale} | extra

    config = {
        "quant_method": "fp8",
        "activation_scheme": scheme,
        "weight_block_size": None if block == TENSOR else block,
        "scale_fmt": "float" if scale_dtype == torch.float32 else "ue8m0",
        "modules_to_not_convert": ["lm_head", ".*self_attn.*"],
    }
    # Without a GPU the loader would widen the weights.
    quantiser = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    with mock.patch.object(quantiser, "validate_environment"):
        model = _source(family, **dict(sizes))
        return _from_checkpoint(model, block, stored, config, scale_dtype, device_map=device, **options)


def from_compressed_tensors(
    preset="FP8_DYNAMIC", device="cpu", stays_float8=False, family="llama", **changes
):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    scheme = (
        quantization.preset_name_to_scheme(preset, [r"re:.*\.mlp\..*_proj"]).model_dump(mode="json") | changes
    )
    block = {"channel": ROWS, "block": BLOCKS, "tensor": TENSOR}[scheme["weights"]["strategy"]]
    is_static = scheme["input_activations"] and not scheme["input_activations"]["dynamic"]

    def stored(scale):
        extra = {"input_scale": torch.tensor([0.01]).bfloat16()} if is_static else {}
        return {"weight_scale": scale.view(1) if block == TENSOR else scale} | extra

    def as_on_a_gpu(self, *args, **kwargs):
        self.use_fp8_kernel = stays_float8

    config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "use_optimized_inference": stays_float8,
    }
    quantiser = transformers.quantizers.quantizer_compressed_tensors.CompressedTensorsHfQuantizer
    with mock.patch.object(quantiser, "validate_environment", as_on_a_gpu):
        return _from_checkpoint(_source(family), block, stored, config, torch.bfloat16, device_map=device)


def torchao_config(block=ROWS, **settings):
    torchao = pytest.importorskip("torchao.quantization")
    groups = {ROWS: torchao.PerRow(), TENSOR: torchao.PerTensor()}.get(block)
    groups = groups or [torchao.PerBlock([1, 128]), torchao.PerBlock([128, 128])]
    return torchao.Float8DynamicActivationFloat8WeightConfig(
        granularity=groups, set_inductor_config=False, **settings
    )


def torchao_anywhere():
    """It refuses to quantise without a GPU, though its GEMMs for rows and tensors run on a CPU."""
    return mock.patch("torchao.quantization.quant_api._check_hardware_support")


def with_torchaos_twin(model, twin):
    for name, weight in model.named_parameters():
        if hasattr(weight, "qdata"):
            exact = weight.qdata.double() * _spread(
                weight.scale.double(), weight.shape, weight.block_size[-2:]
            )
            twin.get_parameter(name).data = exact.cpu()
    return model, twin


def from_torchao(family="llama", block=ROWS, device="cpu", config=None):
    config, source = config or torchao_config(block), _source(family)
    recipe = transformers.TorchAoConfig(
        config,
        modules_to_not_convert=[
            "lm_head",
            *(name for name, _ in source.named_modules() if "self_attn" in name),
        ],
    )
    with TemporaryDirectory() as first, TemporaryDirectory() as second, torchao_anywhere():
        source.save_pretrained(first)
        model = _load(first, dtype=torch.bfloat16, device_map=device, quantization_config=recipe)
        if block != BLOCKS:  # Which torchao cannot load again.
            model.save_pretrained(second)
            model = _load(second, dtype=torch.bfloat16, device_map=device)
    return with_torchaos_twin(model, source.double())


def torchaos_experts(family="qwen3_moe", device="cpu", implementation="eager"):
    torchao, model = pytest.importorskip("torchao.quantization"), _source(family)
    model.set_experts_implementation("eager")
    twin = type(model)._from_config(
        type(model.config)(**model.config.to_dict()), experts_implementation="eager"
    )
    twin.load_state_dict(model.state_dict())
    names = [name for name, _ in model.named_parameters() if re.search(r"experts\.\w+_proj$", name)]
    with torchao_anywhere():
        torchao.quantize_(model.to(device), torchao.FqnToConfig(dict.fromkeys(names, torchao_config())), None)
    model.set_experts_implementation(implementation)
    return with_torchaos_twin(model, twin.double())


DENSE = {
    "transformers-blocks": from_transformers,
    "transformers-partial-blocks": partial(
        from_transformers, sizes={"intermediate_size": 320, "mlp_bias": True}
    ),
    "transformers-e8m0": partial(from_transformers, scale_dtype=torch.float8_e8m0fnu),
    "transformers-tensor": partial(from_transformers, block=TENSOR),
    "transformers-merged": partial(from_transformers, "phi3"),
    "torchao-rows": from_torchao,
    "torchao-tensor": partial(from_torchao, block=TENSOR),
    "torchao-blocks": partial(from_torchao, block=BLOCKS),
    "torchao-merged": partial(from_torchao, "phi3"),
    "compressed-rows": partial(from_compressed_tensors, stays_float8=True),
}
ROUTED = {
    "transformers-blocks": partial(from_transformers, "qwen3_moe"),
    "transformers-tensor": partial(from_transformers, "qwen3_moe", TENSOR),
    "transformers-shared": partial(from_transformers, "deepseek_v3"),
    "torchao-rows": torchaos_experts,
}


# transformers downloads its Triton kernels. These stand in for them, under all of its own Python.


def _matmul(x, weight, scale, block_size, dtype=None, activation_scale=None):
    groups = F.pad(x.float(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128) if block_size else (1, -1))
    factor = (
        groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
        if activation_scale is None
        else activation_scale
    )
    rounded = ((groups / factor).clamp(-448, 448).to(E4M3).float() * factor).flatten(-2)[..., : x.shape[-1]]
    scale = scale.float().view(scale.shape or (1, 1))
    each = _spread(scale, weight.shape, block_size or (len(weight) // len(scale), None))
    return (rounded @ (weight.float() * each).T).to(x.dtype).detach()


def _batched_matmul(x, weight, scale, block_size, expert_ids):
    out = x.new_zeros(len(x), weight.shape[1])
    for expert in range(len(weight)):
        rows = expert_ids == expert
        out[rows] = _matmul(x[rows], weight[expert], scale[expert], block_size)
    return out


def _grouped_matmul(x, weight, scale, offsets, tokens_per_expert, block_size):
    ids = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)
    return _batched_matmul(x, weight, scale, block_size, ids)


def _also_on_a_cpu(original):
    """torch's float8 GEMM, under either of its names. Older releases take no scales for rows on a CPU."""

    @wraps(original)
    def gemm(x, weight, *args, **kwargs):
        if x.is_cuda:
            return original(x, weight, *args, **kwargs)
        first, second = filter(torch.is_tensor, (*args, kwargs.get("scale_a"), kwargs.get("scale_b")))
        out, bias = (x.float() * first) @ (weight.float() * second), kwargs.get("bias")
        return (out if bias is None else out + bias).to(kwargs.get("out_dtype") or kwargs["output_dtype"])

    return gemm


def stand_in_for_gemms(monkeypatch):
    kernels = finegrained.FineGrainedFP8(_matmul, _batched_matmul, _grouped_matmul)
    monkeypatch.setattr(finegrained, "_FINEGRAINED_FP8", kernels)
    monkeypatch.setattr(finegrained, "is_deepgemm_loadable", lambda: False)
    for home, name in ((torch, "_scaled_mm"), (F, "scaled_mm")) if torch.__version__ < "2.14" else ():
        monkeypatch.setattr(home, name, _also_on_a_cpu(getattr(home, name)))


def mlp_of(model):
    return model.model.layers[0].mlp
