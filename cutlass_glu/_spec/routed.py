"""The record of a call of experts: a layer whose weights have a leading E, and who goes to which expert."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .layer import DTYPES, Layer, check, check_kind, check_place, check_type, check_types
from .layouts import halves, side_by_side

INDICES = (torch.int32, torch.int64)
FACTORS = ("up_a", "up_b", "down_a", "down_b")
_DTYPES = {"expert_ids": INDICES, "expert_weights": DTYPES, "offsets": INDICES}


class Routed(NamedTuple):
    """`moe` gives `expert_ids` and `expert_weights`, and `grouped_mlp` gives `offsets`.

    LoRA's *factors* stand for a merged weight of `w + up_b @ up_a`, and for `down + down_b @ down_a`.
    """

    layer: Layer
    expert_ids: Any = None
    expert_weights: Any = None
    offsets: Any = None
    up_a: Any = None
    up_b: Any = None
    down_a: Any = None
    down_b: Any = None

    def factors(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FACTORS if getattr(self, name) is not None}

    def routing(self) -> dict[str, Any]:
        if self.offsets is None:
            return {"expert_ids": self.expert_ids, "expert_weights": self.expert_weights}
        return {"offsets": self.offsets}

    def rows(self) -> int:
        """Of all experts together."""
        return math.prod(self.layer.x.shape[:-1] if self.expert_ids is None else self.expert_ids.shape)

    def new_branches(self) -> Any:
        """What a forward keeps: the gate and the value side by side, for rows that are sorted by expert.

        The sort is stable, and rows of no expert come last. Those may hold anything.
        """
        return self.layer.x.new_empty(self.rows(), 2 * self.layer.n())

    def gate_and_value(self, branches: Any) -> tuple[Any, Any]:
        if branches is None:
            return None, None
        return halves(branches, side_by_side(self.layer.layout or "gate_first"), 1)

    def absent(self) -> Any:
        """Whether each id is no expert's."""
        return (self.expert_ids < 0) | (self.expert_ids >= self.layer.w.shape[0])

    def tensors(self) -> tuple[Any, ...]:
        """In the order of the ops' arguments, with None for each that is not given."""
        x, w, v, b, c, down, down_bias, *_ = self.layer
        routing = self.expert_ids, self.expert_weights, self.offsets
        return x, w, v, b, c, down, down_bias, *routing, self.up_a, self.up_b, self.down_a, self.down_b

    def scales(self) -> tuple[Any, ...]:
        """The ops' last arguments, or none without a float8 weight."""
        layer = self.layer
        if layer.w_scale is None and layer.v_scale is None and layer.down_scale is None:
            return ()
        return layer.w_scale, layer.v_scale, layer.down_scale


def as_routed(*arguments: Any) -> Routed:
    """From the arguments of the op `_experts`: `Routed.tensors`, the layer's four options, and any scales."""
    fields = *arguments[:7], *arguments[14:18], None, None, None, *arguments[18:]  # It has no low-rank term.
    return Routed(Layer(*fields), *arguments[7:14])


def with_options(tensors: Sequence[Any], activation: str, layout: str | None) -> Routed:
    """From `Routed.tensors` and then `Routed.scales`, which is how a backward has them."""
    return as_routed(*tensors[:14], activation, layout, None, None, *tensors[14:])


def check_routed_types(routed: Routed) -> None:
    check_types(routed.layer)
    if routed.layer.down is None:  # Only a dense layer can do without.
        check_type("down", None)
    for name, item in routed.routing().items():
        check_type(name, item)


def check_routing(routed: Routed) -> None:
    """Never their values, which would stall the GPU."""
    (x, w, *_), ids, weights, offsets, *_ = routed
    if offsets is not None and not (ids is None and weights is None):
        raise ValueError("offsets is given beside expert_ids or expert_weights; expected one kind of routing")
    for name, tensor in routed.routing().items():
        check_place(name, tensor, x)
        if tensor.dtype not in _DTYPES[name]:
            listed = ", ".join(map(str, _DTYPES[name]))
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected one of {listed}")
    if offsets is not None:
        if x.dim() != 2:
            raise ValueError(f"x has shape {list(x.shape)}; expected [R, K], the rows of all experts")
        if offsets.shape != w.shape[:1]:
            raise ValueError(f"offsets has shape {list(offsets.shape)}; expected [{w.shape[0]}], to match w")
    elif ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        expected = f"[{', '.join([*map(str, x.shape[:-1]), 'top_k'])}] for x of {list(x.shape)}"
        raise ValueError(f"expert_ids has shape {list(ids.shape)}; expected {expected}")
    elif weights.shape != ids.shape:
        expected = f"{list(ids.shape)}, to match expert_ids"
        raise ValueError(f"expert_weights has shape {list(weights.shape)}; expected {expected}")


def _check_factors(routed: Routed, autocast: torch.dtype | None) -> None:
    layer = routed.layer
    for name, factor in routed.factors().items():
        check_kind(name, factor, layer.x, autocast)
    if routed.up_a is not None and layer.v is not None:
        raise ValueError("up_a is given beside v; expected a merged w")
    for weight, pair in ((layer.w, (routed.up_a, routed.up_b)), (layer.down, (routed.down_a, routed.down_b))):
        if found := [[*factor.shape] for factor in pair if factor is not None]:
            (experts, rows, columns), rank = weight.shape, found[-1][-1:]
            if found != (expected := [[experts, *rank, columns], [experts, rows, *rank]]):
                raise ValueError(f"a pair of factors has shapes {found}; expected {expected}")


def check_routed(routed: Routed, autocast: torch.dtype | None = None) -> None:
    check_routed_types(routed)
    check(routed.layer, autocast, has_experts=True)
    check_routing(routed)
    _check_factors(routed, autocast)
