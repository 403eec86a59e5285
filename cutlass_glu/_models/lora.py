"""Turns PEFT's LoRA adapters into the op's low-rank term. peft itself is never imported."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._padding import ALIGNMENT
from .linears import REPLACED_FORWARD, has_its_own_forward, is_hooked, why_not_plain


def is_lora(module: object) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def _active_adapters(module: Any) -> list[str]:
    if not is_lora(module) or module.disable_adapters or module.merged:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def why_not_fusable(layer: Any) -> str | None:
    if is_hooked(layer):  # That is also how a batch with mixed adapters is routed.
        return "has a hook, or a forward of its own"
    if not has_its_own_forward(type(layer)):
        return REPLACED_FORWARD
    if not hasattr(layer, "lora_variant"):
        return "is from a peft before 0.16"
    if layer.disable_adapters and layer.merged:
        return "has merged adapters that its next call is to unmerge"
    for name in _active_adapters(layer):
        if name in layer.lora_variant:
            return f"has a LoRA variant that is not fused ({type(layer.lora_variant[name]).__name__})"
        if why_not_plain(layer.lora_B[name]) or layer.lora_B[name].bias is not None:
            return "has an adapter whose lora_B has a bias, or is no plain Linear"
    return why_not_plain(layer.base_layer)


def trains_wider_adapters(projections: Sequence[Any], dtype: torch.dtype) -> bool:
    return torch.is_grad_enabled() and any(
        factor.weight.requires_grad and factor.weight.dtype != dtype
        for layer in projections
        for name in _active_adapters(layer)
        for factor in (layer.lora_A[name], layer.lora_B[name])
    )


def low_rank_term(projections: Sequence[Any], x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The second x, then a second weight for each projection; or nothing if no adapter is active.

    The adapters' ranks lie side by side, and each weight is zero beside its own.
    """
    reduced, factors, start = [], [], 0
    inputs = {x.dtype: x}  # Adapters are usually float32, and can share one cast.
    for layer in projections:
        own = []
        for name in _active_adapters(layer):
            first = layer.lora_A[name]
            if first.weight.dtype not in inputs:
                inputs[first.weight.dtype] = layer._cast_input_dtype(x, first.weight.dtype)
            # In PEFT's order, so that dropout draws the same masks.
            reduced.append(first(layer.lora_dropout[name](inputs[first.weight.dtype])) * layer.scaling[name])
            own.append(layer.lora_B[name].weight.to(dtype))
        factors.append(own)
    if not reduced:
        return []

    term = [torch.cat(reduced, dim=-1).to(dtype)]
    rank = term[0].shape[-1] + -term[0].shape[-1] % ALIGNMENT
    if rank != term[0].shape[-1]:
        term[0] = F.pad(term[0], (0, rank - term[0].shape[-1]))
    for layer, own in zip(projections, factors, strict=True):
        if not own:
            term.append(term[0].new_zeros(layer.out_features, rank))
            continue
        factor = own[0] if len(own) == 1 else torch.cat(own, dim=1)
        term.append(F.pad(factor, (start, rank - start - factor.shape[1])))
        start += factor.shape[1]
    return term
