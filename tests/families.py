"""Tiny models of each family, from their own libraries. Each builder gives the model and a function of it."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # So that the gates are of order one.
}


def _like(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(next(model.parameters()))


def logits(model):
    return model(TOKENS.to(model.device)).logits


def causal(family, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), logits


def t5():
    config = transformers.T5Config(
        vocab_size=64,
        d_model=64,
        d_kv=16,
        d_ff=136,
        num_layers=1,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )

    def call(model):
        return model(TOKENS.to(model.device), decoder_input_ids=TOKENS.to(model.device)).logits

    return transformers.T5ForConditionalGeneration(config).eval(), call


def modernbert():
    config = transformers.ModernBertConfig(**SIZES, cls_token_id=1, sep_token_id=2, mlp_dropout=0.1)
    return transformers.ModernBertForMaskedLM(config).eval(), logits


def dinov2():
    config = transformers.Dinov2Config(**SIZES, use_swiglu_ffn=True, image_size=28, patch_size=7)
    return transformers.Dinov2Model(config).eval(), lambda model: model(_like(model, 2, 3, 28, 28))[0]


def qwen_vl_vision():
    from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

    config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=64,
        intermediate_size=171,
        num_heads=4,
        out_hidden_size=64,
        patch_size=2,
        window_size=8,
        initializer_range=0.1,
    )

    def call(model):
        return model(_like(model, 64, 24), torch.tensor([[1, 8, 8]], device=model.device))[0]

    return modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config).eval(), call


def _pair(build):
    return torch.nn.Sequential(build(), build()).eval(), lambda model: model(_like(model, 2, 24, 64))


def diffusers(activation):
    attention = pytest.importorskip("diffusers.models.attention")
    return _pair(lambda: attention.FeedForward(64, activation_fn=activation))


def timm(name, width, **settings):
    layers = pytest.importorskip("timm.layers")
    return _pair(lambda: getattr(layers, name)(64, width, **settings))


FAMILIES = {
    "llama": lambda: causal("llama"),
    "mistral": lambda: causal("mistral"),
    "qwen2": lambda: causal("qwen2"),
    "qwen3": lambda: causal("qwen3", head_dim=16),
    "gemma": lambda: causal("gemma", head_dim=16),
    "gemma2": lambda: causal("gemma2", head_dim=16),
    "phi3": lambda: causal("phi3"),
    "glm": lambda: causal("glm", head_dim=16),
    "olmo2": lambda: causal("olmo2"),
    "t5": t5,
    "modernbert": modernbert,
    "dinov2": dinov2,
    "qwen-vl": qwen_vl_vision,
    "diffusers-geglu": lambda: diffusers("geglu"),
    "diffusers-swiglu": lambda: diffusers("swiglu"),
    "timm-glumlp": lambda: timm("GluMlp", 272, drop=0.1),
    "timm-swiglu": lambda: timm("SwiGLU", 171, norm_layer=torch.nn.LayerNorm),
    "timm-packed": lambda: timm("SwiGLUPacked", 272),
}
