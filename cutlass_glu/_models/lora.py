"""Turns PEFT's LoRA adapters into the op's low-rank term. peft itself is never imported."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._engine.padding import ALIGNMENT
from .._reading.values import Held, MissingError
from .._spec.layer import autocast_dtype, autocast_target
from .._torch import is_any_autocast_on
from . import float8, linears
from .linears import REPLACED_FORWARD, Linear, child_at
from .tensor_reader import TensorReader
from .weights import NotPlainError

_MERGE = "for inference, merge it; to train, use plain LoRA"


class NeedsAutocastError(NotPlainError):
    pass


def _part(reader: TensorReader, layer: Held, table: str, adapter: str) -> Any:
    return reader.operate("getitem", reader.attribute(layer, table), adapter)


def _check_adapter(reader: TensorReader, layer: Held, name: str, is_gathered: bool) -> Linear:
    if reader.truth(reader.is_in(name, reader.attribute(layer, "lora_variant"))):
        variant = reader.type_of(_part(reader, layer, "lora_variant", name)).__name__
        raise NotPlainError(f"has a LoRA variant that is not fused ({variant}); {_MERGE}")
    scaling = f"{reader.attribute(layer, 'scaling').variable}[{name!r}]"  # Its value may change freely.
    if not issubclass(reader.guard.same(f"type({scaling})"), Real):
        raise NotPlainError(f"has an adapter whose scaling is no number; {_MERGE}")
    try:
        second = linears.examine(reader, _part(reader, layer, "lora_B", name), is_gathered)
    except NotPlainError as error:
        raise NotPlainError(f"has an adapter whose lora_B {error}") from None
    if second.scaled:
        raise NotPlainError(f"has an adapter whose lora_B is float8; {_MERGE}")
    if second.has_bias():
        raise NotPlainError(f"has an adapter whose lora_B has a bias; {_MERGE}")
    return second


def active_adapters(reader: TensorReader, layer: Held) -> tuple[str, ...]:
    """Those that its next call applies. Raises NotPlainError, as the other checks here do."""
    is_off, is_merged = (
        reader.truth(reader.attribute(layer, name)) for name in ("disable_adapters", "merged")
    )
    if is_off and is_merged:
        raise NotPlainError("has merged adapters that its next call is to unmerge; unmerge them first")
    if is_off or is_merged:
        return ()
    present = reader.attribute(layer, "lora_A")
    active = reader.items(reader.attribute(layer, "active_adapters"))
    return tuple(name for name in active if reader.truth(reader.is_in(name, present)))


def check_range(own: torch.dtype, narrow: torch.dtype, autocast: torch.dtype | None) -> None:
    """The op rounds both factors to the layer's dtype, as autocast does. bfloat16 has float32's range."""
    if (autocast is None or own == torch.float64) and torch.finfo(own).max > 2 * torch.finfo(narrow).max:
        raise NeedsAutocastError(
            f"has {own} adapters, which could overflow in {narrow}; merge or cast them, or use autocast"
        )


def examine(reader: TensorReader, layer: Held, autocast: torch.dtype | None, is_gathered: bool) -> Linear:
    if reader.is_hooked(layer):  # That is also how a batch with mixed adapters is routed.
        raise NotPlainError(linears.why_hooked(reader, layer))
    if not reader.has_stock_forward(layer):
        raise NotPlainError(REPLACED_FORWARD)
    try:
        reader.attribute(layer, "lora_variant")
    except MissingError:
        raise NotPlainError("is from a peft before 0.16; upgrade peft") from None
    base = linears.examine(reader, reader.attribute(layer, "base_layer"), is_gathered)
    names = active_adapters(reader, layer)
    if names and base.scaled:
        raise NotPlainError(float8.ADAPTED)
    for name in names:
        (own,) = _check_adapter(reader, layer, name, is_gathered).dtypes
        check_range(own, min(base.dtypes, key=lambda dtype: torch.finfo(dtype).max), autocast)
    joinable = frozenset(_joinable_dtype(reader, layer, name, is_gathered) for name in names)
    return base._replace(adapters=names, joinable=joinable)


def plain_factors(reader: TensorReader, layer: Held, name: str, is_gathered: bool) -> list[Held]:
    """The weights of lora_A and lora_B, for an adapter that is no more than their scaled product."""
    _check_adapter(reader, layer, name, is_gathered)
    if _joinable_dtype(reader, layer, name, is_gathered) is None:
        raise NotPlainError(f"has an adapter with dropout, or whose lora_A is no plain Linear; {_MERGE}")
    return [reader.attribute(_part(reader, layer, table, name), "weight") for table in ("lora_A", "lora_B")]


def _joinable_dtype(reader: TensorReader, layer: Held, name: str, is_gathered: bool) -> torch.dtype | None:
    """The dtype of lora_A, if x reaches it without dropout and its call is only a GEMM."""
    first, dropout = (_part(reader, layer, table, name) for table in ("lora_A", "lora_dropout"))
    try:
        linear = linears.examine(reader, first, is_gathered)
    except NotPlainError:
        return None
    if linear.scaled:
        return None
    is_identity = reader.type_of(dropout) is nn.Identity and reader.has_stock_forward(dropout)
    return (
        next(iter(linear.dtypes))
        if is_identity and not reader.is_hooked(dropout) and not linear.has_bias()
        else None
    )


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim)


def low_rank_term(block: nn.Module, plan: Any, x: Tensor, w: Tensor) -> tuple[Any, ...]:
    """The second x, w and v. In that x the ranks lie side by side, padded with zeros, the gate's first."""
    inputs, found = {x.dtype: x}, []
    for index, (path, names) in enumerate(zip(plan.projections, plan.adapters, strict=True)):
        layer = child_at(block, path)
        for name in names or ():
            first = child_at(layer, ("lora_A", name))
            part, factor = first.weight, child_at(layer, ("lora_B", name)).weight
            if (own := part.dtype) not in inputs:  # Adapters of one dtype share a cast of x.
                inputs[own] = layer._cast_input_dtype(x, own)
            if not plan.joins_adapters:  # In PEFT's order, so that dropout draws the same masks.
                part = first(layer.lora_dropout[name](inputs[own]))
            if gap := -factor.shape[1] % ALIGNMENT:
                part = F.pad(part, (0, 0, 0, gap) if plan.joins_adapters else (0, gap))
                factor = F.pad(factor, (0, gap))
            found.append((index == plan.gate, part, factor, layer.scaling[name]))

    factors: Sequence[Tensor]
    is_gate, parts, factors, scalings = zip(*(found[::-1] if plan.gate else found), strict=True)
    low_x = F.linear(inputs[own], joined(parts, 0)) if plan.joins_adapters else joined(parts, -1)
    target = autocast_target(x) if is_any_autocast_on() else None
    dtype, count = autocast_dtype(w.dtype, target), sum(is_gate)
    # In float16, scaling lora_A's result could overflow where PEFT does not.
    if torch.float16 in (dtype, low_x.dtype) or any(by != scalings[0] for by in scalings[1:]):
        factors = [one if by == 1 else one * by for one, by in zip(factors, scalings, strict=True)]
    elif scalings[0] != 1:
        low_x = low_x * scalings[0]
    if dtype is not target or max(count, len(factors) - count) > 1:  # Else the op casts, and keeps the casts.
        low_x, *factors = [one if one.dtype is dtype else one.to(dtype) for one in (low_x, *factors)]
    if 0 < count < len(factors):
        return low_x, joined(factors[:count], 1), joined(factors[count:], 1)
    only = joined(factors, 1)
    other = None if plan.layout else torch.zeros_like(only)
    return (low_x, only, other) if count else (low_x, other, only)
