"""Where every call comes in, and the layer's node in the autograd graph.

A call that nothing watches goes straight to the engine. Any other goes through the ops, which come back here.
"""

from collections.abc import Callable
from functools import cache
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter

from .. import _torch
from .._engine import passes
from .._engine.backend import current_backend, overrides
from .._spec.layer import TENSORS, Layer, autocast_target, check, check_types
from .._spec.layouts import as_rows, merge
from . import autocast, containers, differentiable, schemas
from .differentiable import why_plain

_COMMON_TYPES = frozenset((Tensor, Parameter, type(None), str, bool))


def run(layer: Layer) -> Tensor:
    if (
        is_dynamo_compiling()
        or not (_COMMON_TYPES.issuperset(map(type, layer)) and isinstance(layer.x, Tensor))
        or layer.w is None
        or layer.x.is_meta
        or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
        or _torch.has_function_mode()
        or _torch.is_profiling()
        or _torch.forward_mode_level() >= 0
    ):
        return _through_an_op(layer)
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*layer)
    if _torch.is_any_autocast_on() and (target := autocast_target(layer.x)):
        return _under_autocast(layer, target, trains)
    return apply(False, None, *layer)[0] if trains else passes.forward(layer, current_backend())


def _under_autocast(layer: Layer, target: torch.dtype, trains: bool) -> Tensor:
    """The node takes weights as they are, beside their casts, which spares autograd a node for each cast."""
    try:
        casts = autocast.cast_all(layer, target, is_watched=False)
    except (AttributeError, RuntimeError):
        check(layer, target)
        raise
    inputs = (item if type(item) is Parameter else cast for item, cast in zip(layer, casts, strict=True))
    return apply(False, casts, *inputs)[0] if trains else passes.forward(casts, current_backend())


def _through_an_op(layer: Layer) -> Tensor:
    check_types(layer)
    if containers.holds_any(layer):
        return containers.run(layer, run)
    # torch.jit.trace checks its trace by making another, with gradients off.
    recomputes = bool(layer.recompute) and (torch.is_grad_enabled() or torch.jit.is_tracing())  # type: ignore[attr-defined]
    if layer.down is None and layer.low_x is None and not recomputes:
        return schemas.forward(layer.x, layer.w, layer.v, layer.b, layer.c, layer.activation, layer.layout)
    # This op takes the thread's backend along, since its backward may run on another thread.
    return schemas.layer(*layer._replace(recompute=recomputes, backend=overrides.backend))


def _branch_gradients_op(dout: Tensor, branches: Any, kept: Layer, n: int, wanted: list[bool]) -> list[Any]:
    source = branches or [getattr(kept, name) for name in schemas.RECOMPUTED_FROM]
    options = kept.activation, kept.layout, kept.backend
    outputs = schemas.branch_gradients(dout, source, kept.down, n, *options, wanted)
    return [output if wants else None for output, wants in zip(outputs, wanted, strict=True)]


_STEPS_AS_OPS = SimpleNamespace(
    branch_gradients=_branch_gradients_op,
    down_gradient=schemas.down_gradient,
    input_gradient=schemas.input_gradient,
    weight_gradient=schemas.weight_gradient,
)


@cache
def _roles(flags: tuple[bool, ...], recomputes: bool) -> tuple[Layer, int, bool, Any]:
    """The needed gradients, by name and as bits; whether the branches are saved; what picks the others."""
    needs = Layer._make(flags[2:])
    needs_d_branches = sum(flags) > needs.down + needs.down_bias
    keeps = dict.fromkeys(schemas.RECOMPUTED_FROM, recomputes and (needs_d_branches or needs.down))
    if not recomputes:
        keeps |= {"x": needs.w or needs.v, "w": needs.x, "v": needs.x}
        keeps |= {"low_x": needs.low_w or needs.low_v, "low_w": needs.low_x, "low_v": needs.low_x}
    keeps["down"] = needs_d_branches
    places = (Layer._fields.index(name) if keeps[name] else -1 for name in TENSORS if name != "down_bias")
    bits = sum(getattr(needs, name) << bit for bit, name in enumerate(TENSORS)) if needs_d_branches else 0
    return needs, bits, (needs_d_branches or needs.down) and not recomputes, itemgetter(*places)


class Node(torch.autograd.Function):
    """The saved branches are outputs too, which is what lets a second backward follow them to the inputs."""

    @staticmethod
    def forward(ctx: Any, is_watched: bool, casts: list[Any] | None, *inputs: Any) -> tuple[Tensor, ...]:
        arguments = casts or inputs
        if casts:  # Only weights differ from their casts. A second backward must find its way to them.
            ctx.weights = [None if item is cast else item for item, cast in zip(inputs, casts, strict=True)]
        x, w, _, _, _, _, _, activation, layout, recomputes, backend, _, _, _ = arguments
        needs, bits, saves, pick = _roles(ctx.needs_input_grad, recomputes)
        if is_watched:
            with _torch.without_views():
                outputs = (schemas.saving_forward if saves else schemas.layer)(*arguments)
        else:
            outputs = passes.forward(arguments, backend := backend or current_backend(), saves)
        kept = pick((*arguments, None))
        if saves:
            ctx.save_for_backward(*kept, *outputs[1:])
        else:  # Autograd refuses to keep a tensor that was made in inference mode.
            ctx.save_for_backward(*(t.clone() if t is not None and t.is_inference() else t for t in kept))
        ctx.set_materialize_grads(False)
        ctx.call = needs, bits, activation, layout, backend, x.shape, w.shape
        return tuple(outputs) if saves else (outputs,)

    @staticmethod
    def backward(ctx: Any, dout: Any, d_gate: Any = None, d_value: Any = None) -> tuple[Tensor | None, ...]:
        is_traced = is_compiling()  # Compiled autograd traces this function.
        if not is_traced and _torch.is_any_autocast_on():
            with _torch.without_autocast():  # The backward has the forward's dtype, wherever it is called.
                return Node.backward(ctx, dout, d_gate, d_value)
        (needs, bits, activation, layout, backend, _, _), saved = ctx.call, [*ctx.saved_tensors]
        is_first_order = d_gate is None and d_value is None and not torch.is_grad_enabled()
        is_watched = (
            backend is None  # The ops find it.
            or is_traced
            or type(dout) is not Tensor
            or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
            or _torch.forward_mode_level() >= 0
            or _torch.is_batched(dout)
        )
        gradients = None
        if not is_traced:
            ctx.maybe_clear_saved_tensors()
        if is_first_order and bits and not is_watched:
            gradients = passes.backward(dout, saved, bits, activation, layout, backend)
        if gradients is None:
            gradients = _backward_in_steps(ctx, dout, saved, (d_gate, d_value), is_first_order, is_watched)
        if needs.down_bias and dout is not None:
            gradients = gradients._replace(down_bias=as_rows(dout).sum(0))
        return None, None, *gradients


# Function.apply adds microseconds of Python for torch.func, under which this node never runs.
apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, Node).apply


def _backward_in_steps(
    ctx: Any, dout: Any, saved: list[Any], d_branches: tuple[Any, Any], is_first_order: bool, is_watched: bool
) -> Layer:
    needs, bits, activation, layout, backend, (*leading, _), (rows, _) = ctx.call
    if not (bits or needs.down) or (dout is None and d_branches[0] is None and d_branches[1] is None):
        return Layer()
    x, w, v, b, c, down, low_x, low_w, low_v, *branches = saved
    branches = [*branches]  # The compiler of torch 2.10 makes a tuple there, which cannot be cleared.
    saved.clear()
    kept = Layer(x, w, v, b, c, down, None, activation, layout, None, backend, low_x, low_w, low_v)
    dout = dout if dout is None else as_rows(dout)
    # Forward mode or vmap may follow the backward's own ops.
    if not is_first_order or (
        is_watched and not is_compiling() and (_torch.is_batched(dout) or why_plain([dout]))
    ):
        kept = differentiable.connected(kept, ctx.weights) if hasattr(ctx, "weights") else kept
        gradients = differentiable.backward(kept, branches, needs, dout, d_branches)
    else:
        gradients = _fused_backward(
            dout, branches, kept, needs, rows, _STEPS_AS_OPS if is_watched else passes
        )
    if len(leading) == 1:
        return gradients
    dx, d_low_x = (
        None if d is None else d.view(*leading, d.shape[1]) for d in (gradients.x, gradients.low_x)
    )
    return gradients._replace(x=dx, low_x=d_low_x)


def _fused_backward(
    dout: Tensor, branches: list[Tensor], kept: Layer, needs: Layer, rows: int, steps: Any
) -> Layer:
    """Peak memory depends on the order here, and on each `clear` and `del`."""
    layout, n = kept.layout, rows // 2 if kept.layout else rows
    wanted = [
        needs.x or needs.w or needs.b or needs.low_x or needs.low_w,
        not layout and (needs.x or needs.v or needs.c or needs.low_x or needs.low_v),
        needs.down,
        needs.b,
        needs.b if layout else needs.c,
    ]
    if kept.down is not None and 1 not in dout.stride():
        dout = dout.contiguous()  # As from sum(). Each GEMM would otherwise make its own copy.
    of_w, of_v, y, db, dc = steps.branch_gradients(dout, branches, kept, n, wanted)
    branches.clear()
    d_down = steps.down_gradient(dout, y, n) if needs.down else None
    del y
    d_low_x = steps.input_gradient(of_w, of_v, kept.low_w, kept.low_v, layout) if needs.low_x else None
    d_low_w = steps.weight_gradient(of_w, as_rows(kept.low_x), rows, layout) if needs.low_w else None
    d_low_v = steps.weight_gradient(of_v, as_rows(kept.low_x), rows, None) if needs.low_v else None
    dx = steps.input_gradient(of_w, of_v, kept.w, kept.v, layout) if needs.x else None
    x = as_rows(kept.x) if needs.w or needs.v else None
    dv = steps.weight_gradient(of_v, x, rows, None) if needs.v else None
    del of_v
    dw = steps.weight_gradient(of_w, x, rows, layout) if needs.w else None
    if needs.b and layout:
        db, dc = merge(db, dc, layout), None
    return Layer(dx, dw, dv, db, dc, d_down, low_x=d_low_x, low_w=d_low_w, low_v=d_low_v)
