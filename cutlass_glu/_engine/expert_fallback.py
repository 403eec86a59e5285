"""Experts in torch's own ops: sort the rows, run the GEMMs of `groups`, and add up each token's choices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._codegen.activations import Activation
from .._spec import formula
from .._spec.layouts import as_rows, halves, side_by_side
from .._spec.routed import Routed
from . import float8, groups
from .groups import Gathered, Groups, Loop, is_followed
from .library import BUILT_IN_GATES, gate_index
from .passes import fused_gate


class Projection(NamedTuple):
    """Each expert's Linear, whose weight is `weight + b @ a`. That sum is never made."""

    weight: Any
    bias: Any
    a: Any = None
    b: Any = None

    def of(self, rows: Tensor, by: Groups) -> Tensor:
        out = by.linear(rows, self.weight, self.bias)
        return out if self.a is None else out + by.linear(by.linear(rows, self.a), self.b)

    def transposed(self) -> "Projection":
        return Projection(self.weight.mT, None, *(() if self.a is None else (self.b.mT, self.a.mT)))


def projections(routed: Routed) -> list[Projection]:
    """Those of w, of v if there is one, and of down."""
    layer = routed.layer
    second = [] if layer.layout else [Projection(layer.v, layer.c)]
    first = Projection(layer.w, layer.b, routed.up_a, routed.up_b)
    return [first, *second, Projection(layer.down, layer.down_bias, routed.down_a, routed.down_b)]


def for_fallback(routed: Routed) -> Routed:
    """Factors are small, and PEFT stores them in an order that no GEMM reads."""
    factors = {name: factor.contiguous() for name, factor in routed.factors().items()}
    return routed._replace(layer=float8.for_fallback(routed.layer), **factors)


def _moved(rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Row i goes to each of `targets[i]`, so that row j of the result is row `sources[j]`."""
    if not is_followed(rows):
        return rows.index_select(0, sources)
    # A gather's backward would add with atomics, or in 16 bits. That of a scatter is a gather and a sum.
    copies = rows[:, None].expand(*targets.shape, -1)
    return rows.new_empty(len(sources), rows.shape[1]).index_put_((targets,), copies)


class Order:
    """The rows of the GEMMs, and their `groups`. For `moe` a row is a pair, and otherwise a row of x."""

    def __init__(self, routed: Routed, kind: type[Groups]) -> None:
        experts, rows = routed.layer.w.shape[0], routed.rows()
        self._ids: Any = None if routed.expert_ids is None else as_rows(routed.expert_ids)
        self._pairs: Any = None  # Of each row, if they are sorted here.
        self.groups: Groups
        if self._ids is None:
            ends = routed.offsets.long().clamp(0, rows).cummax(0).values
            if issubclass(kind, Gathered):
                self.groups = kind(groups.experts_of_rows(ends, rows), experts)
            else:
                self.groups = kind(ends, rows)
        elif issubclass(kind, Gathered):
            self.groups = kind(self._ids.flatten(), experts)
        else:
            absent_last = self._ids.clamp(-1, experts).remainder(experts + 1)
            keys, self._pairs = absent_last.flatten().int().sort(stable=True)
            numbers = torch.arange(max(rows, experts), device=keys.device)
            self._places = torch.empty_like(self._pairs).scatter(0, self._pairs, numbers[:rows])
            self.groups = kind(torch.searchsorted(keys, numbers[:experts].int(), right=True), rows)

    def of_tokens(self, tensor: Tensor) -> Tensor:
        """For each row, its token's row of `tensor`."""
        if self._ids is None:
            return tensor
        tokens, top_k = as_rows(tensor), self._ids.shape[1]
        if self._pairs is None:
            return tokens[:, None].expand(-1, top_k, -1).flatten(0, 1)
        return _moved(tokens, self._pairs // max(top_k, 1), self._places.view(self._ids.shape))

    def of_choices(self, numbers: Tensor) -> Tensor:
        """A column, from a tensor of the ids' shape."""
        return numbers.reshape(-1, 1).index_select(0, self._pairs)

    def by_choice(self, rows: Tensor) -> Tensor:
        """In the order of the ids."""
        return rows if self._pairs is None else _moved(rows, self._places, self._pairs[:, None])


def gate_and_value(products: Sequence[Tensor], layout: str | None) -> tuple[Tensor, Tensor]:
    """From the products with w and with v. A merged w has no second one."""
    return halves(products[0], layout, 1) if layout else (products[0], products[1])


def _may_bend_at_zero(activation: Activation) -> bool:
    index = gate_index(activation)
    return activation.name == "relu" or index is None or index >= BUILT_IN_GATES


def kind_of_groups(routed: Routed, activation: Activation, trains: bool) -> type[Groups]:
    layer = routed.layer
    # `Grouped` rounds before it adds a bias, which can flip a branch's sign, and with that its slope.
    is_delicate = (layer.b is not None or layer.c is not None) and _may_bend_at_zero(activation)
    may_group = not (trains and is_delicate) and all(map(groups.can_group, routed.factors().values()))
    return groups.choose(layer, routed.rows(), trains, may_group)


def _weighted_sum(choices: Tensor, routed: Routed) -> Tensor:
    wide, weights = torch.promote_types(choices.dtype, torch.float32), routed.expert_weights
    weights = weights if weights.dtype == choices.dtype else weights.to(wide)
    weights = weights.masked_fill(routed.absent(), 0)
    terms: Tensor = choices.view(*weights.shape, choices.shape[1]) * weights[..., None]
    return terms.sum(-2, dtype=wide).to(choices.dtype)


def _side_by_side(products: Sequence[Tensor], layout: str | None) -> Tensor:
    """As `Routed.new_branches` has them."""
    if layout and layout == side_by_side(layout):
        return products[0].contiguous()
    return torch.cat(gate_and_value(products, layout), 1)


def run(
    routed: Routed, activation: Activation, saves: bool = False, is_plain: bool = False
) -> tuple[Tensor, Any]:
    """For a call that has been checked: the output, and if it `saves`, the branches.

    If it `is_plain`, it is all in ops that autograd, every transform and every tensor subclass know.
    Otherwise its tensors must have been cast, and autocast be off.
    """
    routed, layer = for_fallback(routed), routed.layer
    order = Order(routed, Loop if is_plain else kind_of_groups(routed, activation, saves))
    *ups, down = projections(routed)
    rows = order.of_tokens(layer.x)
    products = [up.of(rows, order.groups) for up in ups]
    del rows
    y = (formula.apply_gate if is_plain else fused_gate)(activation, *gate_and_value(products, layer.layout))
    branches = _side_by_side(products, layer.layout) if saves else None
    del products
    choices = order.by_choice(order.groups.cleared(down.of(y, order.groups)))
    del y
    return choices if routed.expert_ids is None else _weighted_sum(choices, routed), branches
