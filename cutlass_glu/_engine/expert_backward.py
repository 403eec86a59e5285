"""The fallback's gradients of experts, in torch's GEMMs, from the inputs and at most the two branches.

A routing weight's gradient is the dot product of y with `dout @ down`, which the branches' gradients need
anyway. So the down projection's rows are neither kept nor made again.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.activations import Activation
from .._spec.layouts import merge, side_by_side
from .._spec.routed import Routed, as_routed
from . import passes
from .expert_fallback import Order, Projection, for_fallback, gate_and_value, kind_of_groups, projections


def needs_products(needs: Routed) -> bool:
    """`needs` has a flag for each tensor. Only the gradient of down's bias can do without the branches."""
    return any(needs._replace(layer=needs.layer._replace(down_bias=False)).tensors())


def reaches_branches(needs: Routed) -> bool:
    return needs.layer.x or any(map(any, projections(needs)[:-1]))


def _needs_rows(needs: Projection) -> bool:
    return any(needs._replace(bias=False))


class _Backward:
    def __init__(self, routed: Routed, activation: Activation, dout: Tensor) -> None:
        self._routed, self._activation, self._dout = routed, activation, dout
        self._order = Order(routed, kind_of_groups(routed, activation, trains=True))
        self._by: Any = self._order.groups
        self._wide = torch.promote_types(dout.dtype, torch.float32)

    @cached_property
    def _x_rows(self) -> Tensor:
        return self._order.of_tokens(self._routed.layer.x)

    @cached_property
    def _row_weights(self) -> Tensor:
        return self._order.of_choices(self._routed.expert_weights).to(self._wide)

    def _weigh(self, rows: Tensor) -> Tensor:
        """In place."""
        return rows if self._routed.expert_ids is None else rows.mul_(self._row_weights)

    def _of_projection(self, own: Projection, needs: Projection, rows: Any, d_out: Tensor) -> Projection:
        """`rows` are those that it took, which the bias can do without."""
        by, weight = self._by, None
        if needs.weight:
            is_by_k = own.weight.stride(-1) != 1
            weight = by.outer(rows, d_out).mT if is_by_k else by.outer(d_out, rows)
        a = by.outer(by.linear(d_out, own.b.mT), rows) if needs.a else None
        b = by.outer(d_out, by.linear(rows, own.a)) if needs.b else None
        return Projection(weight, by.sums(d_out) if needs.bias else None, a, b)

    def _of_routing_weights(self, dy: Tensor, y: Tensor) -> Tensor:
        routed, ids, bias = self._routed, self._routed.expert_ids, self._routed.layer.down_bias
        dots = dy.to(self._wide, copy=True).mul_(y).sum(1, keepdim=True)
        found = self._order.by_choice(dots).view(ids.shape)
        if bias is not None and len(bias):
            with_each = F.linear(self._dout.to(self._wide), bias.to(self._wide))
            found += with_each.gather(-1, ids.long().clamp(0, len(bias) - 1))
        return found.masked_fill_(routed.absent(), 0).to(routed.expert_weights.dtype)

    def _of_products(self, gate: Tensor, value: Tensor, dy: Tensor) -> list[Tensor]:
        layout = self._routed.layer.layout
        found = (
            [self._routed.new_branches()] if layout else [one.new_empty(one.shape) for one in (gate, value)]
        )
        written = layout and side_by_side(layout)
        d_gate, d_value = gate_and_value(found, written)
        passes.gate_backward(self._activation, gate, value, dy, (d_gate, d_value, None), (None, None))
        return found if written == layout else [merge(d_gate, d_value, layout, 1)]

    def _of_x(self, ups: Sequence[Projection], d_products: Sequence[Tensor]) -> Tensor:
        first, *second = (up.transposed().of(d, self._by) for up, d in zip(ups, d_products, strict=True))
        rows = self._order.by_choice(self._by.cleared(first.add_(*second) if second else first))
        if (ids := self._routed.expert_ids) is None:
            return rows
        return rows.view(*ids.shape, rows.shape[1]).sum(-2, dtype=self._wide).to(rows.dtype)

    def run(self, kept: Tensor | None, needs: Routed) -> Routed:
        (*ups, down), (*up_needs, down_needs) = projections(self._routed), projections(needs)
        by, nothing, layout = self._by, Projection(None, None), self._routed.layer.layout
        dx = d_weights = None
        y: Any = None
        d_ups, d_down = [nothing, nothing], nothing
        d_rows = self._order.of_tokens(self._dout)  # Not yet weighted.

        branches = self._routed.gate_and_value(kept)
        if needs_products(needs) and kept is None:
            branches = gate_and_value([up.of(self._x_rows, by) for up in ups], layout)
        if reaches_branches(needs) or needs.expert_weights:
            dy = down.transposed().of(d_rows, by)
        if needs.expert_weights or _needs_rows(down_needs):
            y = passes.fused_gate(self._activation, *branches)
        if needs.expert_weights:
            d_weights = self._of_routing_weights(dy, y)
        if any(down_needs):
            # y is usually narrower. But it could leave float16's range, and no GradScaler would mend that.
            self._weigh(d_rows if down_needs.bias or d_rows.dtype == torch.float16 else y)
            d_down = self._of_projection(down, down_needs, y, d_rows)
        del y, d_rows

        if reaches_branches(needs):
            products = self._of_products(*branches, self._weigh(dy))
            del dy, branches
            for i, (up, wanted, d) in enumerate(zip(ups, up_needs, products, strict=True)):
                d_ups[i] = self._of_projection(up, wanted, self._x_rows if _needs_rows(wanted) else None, d)
            vars(self).pop("_x_rows", None)
            dx = self._of_x(ups, products) if needs.layer.x else None

        (dw, db, *d_up_factors), (dv, dc, *_) = d_ups
        return as_routed(dx, dw, dv, db, dc, *d_down[:2], None, d_weights, None, *d_up_factors, *d_down[2:])


def gradients(
    routed: Routed, activation: Activation, dout: Tensor, branches: Tensor | None, needs: Routed
) -> list[Tensor]:
    """The needed ones, in the order of the tensors. `branches` are those that the forward kept, if any."""
    needs = needs._replace(layer=needs.layer._replace(layout=routed.layer.layout))
    found = _Backward(for_fallback(routed), activation, dout).run(branches, needs)
    return [gradient for gradient in found.tensors() if gradient is not None]
