"""Turns PEFT's LoRA adapters into the op's low-rank term. peft itself is never imported."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._engine.padding import ALIGNMENT
from .._reading.values import Held, MissingError
from .._reading.with_torch import TorchReader
from . import linears
from .linears import HOOKED, REPLACED_FORWARD, Linear, NotPlainError


class NeedsAutocastError(NotPlainError):
    pass


def is_lora(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def _part(reader: TorchReader, layer: Held, table: str, adapter: str) -> Any:
    return reader.operate("getitem", reader.attribute(layer, table), adapter)


def _check_adapter(reader: TorchReader, layer: Held, name: str, is_gathered: bool) -> Linear:
    if reader.truth(reader.is_in(name, reader.attribute(layer, "lora_variant"))):
        variant = reader.type_of(_part(reader, layer, "lora_variant", name)).__name__
        raise NotPlainError(f"has a LoRA variant that is not fused ({variant})")
    scaling = f"{reader.attribute(layer, 'scaling').variable}[{name!r}]"  # Its value may change freely.
    if not issubclass(reader.guard.same(f"type({scaling})"), Real):
        raise NotPlainError("has an adapter whose scaling is no number")
    try:
        second = linears.examine(reader, _part(reader, layer, "lora_B", name), is_gathered)
    except NotPlainError as error:
        raise NotPlainError(f"has an adapter whose lora_B {error}") from None
    if second.has_bias():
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
    joinable = frozenset(_joinable_dtype(reader, layer, name, is_gathered) for name in names)
    return base._replace(adapters=names, joinable=joinable)


def _joinable_dtype(reader: TorchReader, layer: Held, name: str, is_gathered: bool) -> torch.dtype | None:
    """The dtype of lora_A, if x reaches it without dropout and its call is only a GEMM."""
    first, dropout = (_part(reader, layer, table, name) for table in ("lora_A", "lora_dropout"))
    try:
        linear = linears.examine(reader, first, is_gathered)
    except NotPlainError:
        return None
    is_identity = reader.type_of(dropout) is nn.Identity and reader.has_stock_forward(dropout)
    return (
        next(iter(linear.dtypes))
        if is_identity and not reader.is_hooked(dropout) and not linear.has_bias()
        else None
    )


def low_rank_term(
    projections: Sequence[Any],
    adapters: Sequence[Sequence[str] | None],
    joins: bool,
    x: Tensor,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The second x, then a second weight for each projection. With `joins`, one GEMM serves every lora_A.

    The adapters' ranks lie side by side, and each weight is zero beside its own.
    """
    active = [
        (index, layer, name) for index, layer in enumerate(projections) for name in adapters[index] or ()
    ]
    firsts = [layer.lora_A[name] for _, layer, name in active]
    scalings = [layer.scaling[name] for _, layer, name in active]
    factors = [layer.lora_B[name].weight for _, layer, name in active]
    if joins:
        joined = torch.cat([first.weight for first in firsts])
        # In float16, scaling lora_A's result could overflow where PEFT does not.
        if torch.float16 not in (dtype, joined.dtype) and all(scaling == scalings[0] for scaling in scalings):
            joined, scalings = joined * scalings[0], [1] * len(active)
        reduced = [F.linear(active[0][1]._cast_input_dtype(x, joined.dtype), joined)]
    else:  # In PEFT's order, so that dropout draws the same masks. Adapters of one dtype share a cast of x.
        inputs = {
            own: active[0][1]._cast_input_dtype(x, own) for own in {first.weight.dtype for first in firsts}
        }
        reduced = [
            first(layer.lora_dropout[name](inputs[first.weight.dtype]))
            for first, (_, layer, name) in zip(firsts, active, strict=True)
        ]
    factors = [(one if by == 1 else one * by).to(dtype) for one, by in zip(factors, scalings, strict=True)]

    owners, ranks = [index for index, _, _ in active], [factor.shape[1] for factor in factors]
    if gap := -sum(ranks) % ALIGNMENT:
        reduced, owners, ranks = (
            [*reduced, reduced[0].new_zeros(*x.shape[:-1], gap)],
            [*owners, -1],
            [*ranks, gap],
        )
    term = [(torch.cat(reduced, dim=-1) if len(reduced) > 1 else reduced[0]).to(dtype)]
    if len(projections) == 1 == len(ranks):
        return term + factors
    # A cat has the cheapest backward: views, where a pad's makes a copy.
    zeros = {rank: factors[0].new_zeros(factors[0].shape[0], rank) for rank in set(ranks)}
    for index in range(len(projections)):
        term.append(
            torch.cat([factors[i] if owners[i] == index else zeros[r] for i, r in enumerate(ranks)], dim=1)
        )
    return term
