"""Turns PEFT's LoRA adapters into the op's low-rank term. peft itself is never imported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.padding import ALIGNMENT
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
    if second.variables[1] != "None":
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
    reduced, factors = [], []
    inputs = {x.dtype: x}  # Adapters are usually float32, and can share one cast.
    for index, (layer, names) in enumerate(zip(projections, adapters, strict=True)):
        for name in names or ():
            first, second, scaling = layer.lora_A[name], layer.lora_B[name].weight, layer.scaling[name]
            if (own := first.weight.dtype) not in inputs:
                inputs[own] = layer._cast_input_dtype(x, own)
            # In PEFT's order, so that dropout draws the same masks.
            reduced.append(first(layer.lora_dropout[name](inputs[own])))
            # On the weight, which is small. Scaling lora_A's result could overflow where PEFT does not.
            factors.append((index, (second * scaling).to(dtype)))

    ranks = [factor.shape[1] for _, factor in factors]
    if gap := -sum(ranks) % ALIGNMENT:
        reduced.append(reduced[0].new_zeros(*x.shape[:-1], gap))
        factors.append((-1, factors[0][1]))
        ranks.append(gap)
    term = [(torch.cat(reduced, dim=-1) if len(reduced) > 1 else reduced[0]).to(dtype)]
    if len(projections) == 1 == len(factors):
        return [*term, factors[0][1]]
    # A cat has the cheapest backward: views, where a pad's makes a copy.
    zeros = {rank: factors[0][1].new_zeros(len(factors[0][1]), rank) for rank in set(ranks)}
    for index in range(len(projections)):
        parts = [
            factor if owner == index else zeros[rank]
            for (owner, factor), rank in zip(factors, ranks, strict=True)
        ]
        term.append(torch.cat(parts, dim=1))
    return term
