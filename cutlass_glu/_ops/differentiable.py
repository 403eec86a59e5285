"""Gradients in torch's ops: for forward mode, torch.func, subclasses, a second backward and float8."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _torch
from .._engine.float8 import Scaled, for_fallback
from .._gates.definition import find_activation
from .._spec import formula
from .._spec.layer import ORDINARY_TYPES, Layer, redefines_ops
from .._spec.layouts import columns_met, merge
from .float8 import linear

_forward_mode_used = False


def _has_tangent(arguments: Iterable[Any]) -> bool:
    # Looking for tangents costs more than all else here, so it waits for the first sign of forward mode. It
    # then never stops: a compiled graph enters forward mode unseen, though not while it is being traced.
    global _forward_mode_used
    is_open = _torch.forward_mode_level() >= 0
    _forward_mode_used = _forward_mode_used or is_open
    return _forward_mode_used and any(
        is_open  # Such a subclass may refuse the question, so it is taken to have one wherever it can.
        if redefines_ops(item)
        else item.layout == torch.strided and forward_ad.unpack_dual(item, level=0).tangent is not None
        for item in arguments
        if isinstance(item, Tensor)
    )


def needs_gradients(arguments: Sequence[Any]) -> bool:
    return (torch.is_grad_enabled() and _torch.any_requires_grad(*arguments)) or _has_tangent(arguments)


def why_transformed(arguments: Iterable[Any]) -> str | None:
    if _has_tangent(arguments):
        return "forward-mode gradients are needed"
    return "gradients are needed inside a torch.func transform" if _torch.is_transforming() else None


def why_plain(arguments: Iterable[Any]) -> str | None:
    """Why our node cannot differentiate a call, which plain torch ops then must."""
    if reason := why_transformed(arguments):
        return reason
    subclasses = (item for item in arguments if isinstance(item, Tensor) and type(item) not in ORDINARY_TYPES)
    is_dispatched = any(_torch.keys_of(one).has(_torch.DispatchKey.Python) for one in subclasses)
    return "gradients are needed for a tensor subclass" if is_dispatched else None


def connected(casts: Layer, weights: dict[int, Tensor]) -> Layer:
    """The same values, through which gradients now reach the weights that they are casts of."""
    return Layer._make(
        cast
        if cast is None or (weight := weights.get(place)) is None
        else cast + (weight - weight.detach()).to(cast.dtype)
        for place, cast in enumerate(casts)
    )


def _times(rows: Any, weight: Any) -> Any:
    return linear(rows, weight.mT) if isinstance(weight, Scaled) else rows @ weight


def backward(
    kept: Layer,
    branches: Sequence[Tensor],
    needs: Layer,
    dout: Tensor | None,
    d_branches: Sequence[Any],
    split: int,
) -> Layer:
    """The gradients, but for `down_bias`. `d_branches` come from a backward of this backward."""
    needs = needs._replace(**dict.fromkeys(kept.scales(), False))  # A graph may have lost their `detach`.
    kept = for_fallback(kept)
    gate, value = branches or formula.branches(kept, linear)
    has_dy = dout is not None and any(needs._replace(down=False, down_bias=False))
    dy: Any = (dout if kept.down is None else _times(dout, kept.down)) if has_dy else torch.zeros_like(gate)
    activation = find_activation(kept.activation, is_new_use=False)
    d_gate, d_value, y = (one.to(gate.dtype) for one in formula.differentiate(activation, gate, value, dy))
    d_gate, d_value = (
        own if more is None else own + more for own, more in zip((d_gate, d_value), d_branches, strict=True)
    )
    of_w = merge(d_gate, d_value, kept.layout, dim=1) if kept.layout else d_gate

    def through(x: Any, w: Any, v: Any, wanted: Sequence[bool], split: int) -> tuple[Any, Any, Any]:
        for_w, for_v = columns_met(x, split) if wanted[1] or wanted[2] else (x, x)
        dx: Any = _times(of_w, w) if wanted[0] else None
        if wanted[0] and isinstance(v, Scaled):
            dx = dx + _times(d_value, v)
        elif wanted[0] and not kept.layout:
            dx = torch.cat([dx, d_value @ v], dim=1) if split else torch.addmm(dx, d_value, v)
        return dx, of_w.T @ for_w if wanted[1] else None, d_value.T @ for_v if wanted[2] else None

    dx, dw, dv = through(kept.x, kept.w, kept.v, (needs.x, needs.w, needs.v), 0)
    low = through(kept.low_x, kept.low_w, kept.low_v, (needs.low_x, needs.low_w, needs.low_v), split)
    db, dc = of_w.sum(0) if needs.b else None, d_value.sum(0) if needs.c else None
    d_down = dout.T @ y if needs.down and dout is not None else None
    return Layer(dx, dw, dv, db, dc, d_down, low_x=low[0], low_w=low[1], low_v=low[2])
