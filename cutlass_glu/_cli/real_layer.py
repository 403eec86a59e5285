"""Takes a gated layer, and its input for a real sentence, from a Hugging Face model."""

from typing import Any

import torch
from torch import Tensor, nn

from .._bench.reference import Tensors, eager
from .._spec.formula import TORCH_ACTIVATIONS

SENTENCE = (
    "The lighthouse keeper climbed the spiral stairs each evening, trimmed the wick, polished the lens, "
    "and wrote down the weather, the tide and the name of every ship that passed the point before dawn."
)

# The names of a block's gate, value and output projections.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("wi_0", "wi_1", "wo"))


def _load(name: str) -> tuple[nn.Module, Any]:
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise RuntimeError(
            '--model needs transformers: run pip install ".[models]" in the checkout'
        ) from error
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    return model.get_encoder() if model.config.is_encoder_decoder else model, tokens["input_ids"]


def capture_layer(name: str) -> tuple[str, Tensors, str]:
    """A description, the tensors and the activation of the model's middle gated layer."""
    model, tokens = _load(name)
    blocks = [
        (path, [getattr(module, child) for child in children])
        for path, module in model.named_modules()
        for children in _PROJECTIONS
        if all(type(getattr(module, child, None)) is nn.Linear for child in children)
    ]
    if not blocks:
        known = " or ".join("/".join(children) for children in _PROJECTIONS)
        raise ValueError(f"{name} has no gated layer that the demo knows ({known})")
    path, (gate, value, output) = blocks[len(blocks) // 2]

    inputs: dict[nn.Module, Tensor] = {}
    for projection in (gate, output):
        projection.register_forward_pre_hook(lambda module, arguments: inputs.update({module: arguments[0]}))
    model(input_ids=tokens)

    # Names and configurations can mislead, so the activation is the one that gives the model's own result.
    layer = Tensors(inputs[gate], gate.weight, value.weight, gate.bias, value.bias)
    errors = {known: (eager(layer, known) - inputs[output]).norm().item() for known in TORCH_ACTIVATIONS}
    activation = min(errors, key=errors.__getitem__)
    if not errors[activation] <= 1e-5 * inputs[output].norm().item():
        raise ValueError(f"{path} of {name} is not a GLU with one of {', '.join(TORCH_ACTIVATIONS)}")
    return f"{path} of {name}, on a sentence of {tokens.numel()} tokens", layer, activation
