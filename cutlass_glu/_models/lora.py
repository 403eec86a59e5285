"""Turns PEFT's LoRA adapters into the op's low-rank term. peft itself is never imported."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._padding import ALIGNMENT
from .._reading.values import Held, MissingError
from .._reading.with_torch import TorchReader
from . import linears
from .linears import HOOKED, REPLACED_FORWARD, Linear, NotPlainError


class NeedsAutocastError(NotPlainError):
    pass


def is_lora(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def _check_adapter(reader: TorchReader, layer: Held, name: str, is_gathered: bool) -> Linear:
    def part(table: str) -> Any:
        return reader.operate("getitem", reader.attribute(layer, table), name)

    if reader.truth(reader.is_in(name, reader.attribute(layer, "lora_variant"))):
        variant = reader.type_of(part("lora_variant")).__name__
        raise NotPlainError(f"has a LoRA variant that is not fused ({variant})")
    try:
        second = linears.examine(reader, part("lora_B"), is_gathered)
    except NotPlainError as error:
        raise NotPlainError(f"has an adapter whose lora_B {error}") from None
    if second.has_bias:
        raise NotPlainError("has an adapter whose lora_B has a bias")
    return second


def examine(reader: TorchReader, layer: Held, autocast: torch.dtype | None, is_gathered: bool) -> Linear:
    """Raises NotPlainError."""

    def flag(name: str) -> bool:
        return reader.truth(reader.attribute(layer, name))

    if reader.is_hooked(layer):  # That is also how a batch with mixed adapters is routed.
        raise NotPlainError(HOOKED)
    if not reader.has_stock_forward(layer):
        raise NotPlainError(REPLACED_FORWARD)
    try:
        reader.attribute(layer, "lora_variant")
    except MissingError:
        raise NotPlainError("is from a peft before 0.16") from None
    base = linears.examine(reader, reader.attribute(layer, "base_layer"), is_gathered)
    if flag("disable_adapters") and flag("merged"):
        raise NotPlainError("has merged adapters that its next call is to unmerge")
    if flag("disable_adapters") or flag("merged"):
        return base._replace(adapters=())

    present = reader.attribute(layer, "lora_A")
    active = reader.items(reader.attribute(layer, "active_adapters"))
    names = tuple(name for name in active if reader.truth(reader.is_in(name, present)))
    for name in names:
        (own,) = _check_adapter(reader, layer, name, is_gathered).dtypes
        # The op rounds both factors to the layer's dtype, as autocast does. bfloat16 has float32's range.
        narrow = min(base.dtypes, key=lambda dtype: torch.finfo(dtype).max)
        if (autocast is None or own == torch.float64) and torch.finfo(own).max > 2 * torch.finfo(narrow).max:
            raise NeedsAutocastError(
                f"has {own} adapters, which could overflow in {narrow}; merge or cast them, or use autocast"
            )
    return base._replace(adapters=names)


def low_rank_term(
    projections: Sequence[Any], adapters: Sequence[Sequence[str] | None], x: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """The second x, then a second weight for each projection.

    The adapters' ranks lie side by side, and each weight is zero beside its own.
    """
    reduced, factors, start = [], [], 0
    inputs = {x.dtype: x}  # Adapters are usually float32, and can share one cast.
    for layer, names in zip(projections, adapters, strict=True):
        own = []
        for name in names or ():
            first = layer.lora_A[name]
            if first.weight.dtype not in inputs:
                inputs[first.weight.dtype] = layer._cast_input_dtype(x, first.weight.dtype)
            # In PEFT's order, so that dropout draws the same masks.
            reduced.append(first(layer.lora_dropout[name](inputs[first.weight.dtype])))
            # On the weight, which is small. Scaling lora_A's result could overflow where PEFT does not.
            own.append((layer.lora_B[name].weight * layer.scaling[name]).to(dtype))
        factors.append(own)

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
