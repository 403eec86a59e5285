"""Where every call comes in, and the layer's node in the autograd graph.

A call that nothing watches goes straight to the engine. Any other goes through the ops, which come back here.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _torch
from .._engine import passes
from .._engine.backend import current_backend, overrides
from .._engine.passes import BranchGradients
from .._spec.layer import Layer, autocast_target, check_types
from .._spec.layouts import merge
from . import autocast, containers, differentiable, schemas

_COMMON_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None), str, bool))


def run(layer: Layer) -> Tensor:
    if (
        is_dynamo_compiling()
        or not _COMMON_TYPES.issuperset(map(type, layer))
        or not (isinstance(layer.x, Tensor) and isinstance(layer.w, Tensor))
        or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
        or _torch.has_function_mode()
        or _torch.is_profiling()
        or _torch.forward_mode_level() >= 0
    ):
        return _through_an_op(layer)
    if _torch.is_any_autocast_on() and (target := autocast_target(layer.x)):
        layer = Layer._make(autocast.cast_all(layer, target))
    if torch.is_grad_enabled() and _torch.any_requires_grad(*layer):
        return apply(False, *layer)[0]
    return passes.forward(layer, current_backend())[0]


def _through_an_op(layer: Layer) -> Tensor:
    check_types(layer)
    if containers.holds_any(layer):
        return containers.run(layer, run)
    # torch.jit.trace checks its trace by making another, with gradients off.
    recomputes = bool(layer.recompute) and (torch.is_grad_enabled() or torch.jit.is_tracing())  # type: ignore[attr-defined]
    if layer.down is None and layer.low_x is None and not recomputes:
        out: Tensor = schemas.forward(
            layer.x, layer.w, layer.v, layer.b, layer.c, layer.activation, layer.layout
        )
    else:  # This op takes the thread's backend along, since its backward may run on another thread.
        out = schemas.layer(*layer._replace(recompute=recomputes, backend=overrides.backend))
    return out


def _branch_gradients_op(
    dout: Tensor, branches: Any, kept: Layer, n: int, wanted: list[bool]
) -> BranchGradients:
    source = branches or [getattr(kept, name) for name in schemas.RECOMPUTED_FROM]
    outputs = schemas.branch_gradients(
        dout, source, kept.down, n, kept.activation, kept.layout, kept.backend, wanted
    )
    return BranchGradients._make(
        output if wants else None for output, wants in zip(outputs, wanted, strict=True)
    )


_STEPS_AS_OPS = SimpleNamespace(
    branch_gradients=_branch_gradients_op,
    down_gradient=schemas.down_gradient,
    input_gradient=schemas.input_gradient,
    weight_gradient=schemas.weight_gradient,
)


class Node(torch.autograd.Function):
    """The saved branches are outputs too, which is what lets a second backward follow them to the inputs."""

    @staticmethod
    def forward(ctx: Any, is_watched: bool, *arguments: Any) -> tuple[Tensor, ...]:
        layer, (_, *flags) = Layer._make(arguments), ctx.needs_input_grad
        needs = Layer._make(flags)
        needs_d_branches = sum(flags) > needs.down + needs.down_bias
        needs_branches = needs_d_branches or needs.down
        saves, backend = needs_branches and not layer.recompute, layer.backend
        with _torch.without_views():
            if is_watched:
                outputs = schemas.saving_forward(*layer) if saves else (schemas.layer(*layer),)
            else:
                outputs = passes.forward(layer, backend := backend or current_backend(), saves)

        x, w, v, b, c, down, _, activation, layout, _, _, low_x, low_w, low_v = layer
        down = down if needs_d_branches else None
        if needs_branches and not saves:  # Autograd refuses to keep a tensor that was made in inference mode.
            kept = [t.clone() if t is not None and t.is_inference() else t for t in (x, w, v, b, c)]
            ctx.save_for_backward(*kept, down, low_x, low_w, low_v)
        else:
            ctx.save_for_backward(
                x if needs.w or needs.v else None,
                *((w, v) if needs.x else (None, None)),
                *(None, None, down),
                low_x if needs.low_w or needs.low_v else None,
                *((low_w, low_v) if needs.low_x else (None, None)),
                *outputs[1:],
            )
        ctx.set_materialize_grads(False)
        n = w.shape[0] // 2 if layout else w.shape[0]
        ctx.call = needs, needs_branches, (activation, layout, not saves, backend), x.shape[:-1], n
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dout: Any, *d_branches: Any) -> tuple[Tensor | None, ...]:
        if _torch.is_any_autocast_on() and not is_compiling():  # Compiled autograd traces this function.
            with _torch.without_autocast():  # The backward has the forward's dtype, wherever it is called.
                return Node.backward(ctx, dout, *d_branches)
        needs, needs_branches, (*_, backend), leading, _ = ctx.call
        is_second_order = bool(d_branches) and (d_branches[0] is not None or d_branches[1] is not None)
        if dout is not None and len(leading) != 1:
            dout = dout.reshape(math.prod(leading), dout.shape[-1])
        is_watched = (
            backend is None  # The ops find it.
            or is_compiling()
            or type(dout) is not Tensor
            or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
            or _torch.forward_mode_level() >= 0
            or _torch.is_batched(dout)
        )
        if not needs_branches or (dout is None and not is_second_order):
            gradients = Layer()
        elif is_second_order or torch.is_grad_enabled() or (is_watched and _is_followed(dout)):
            gradients = differentiable.backward(*_unpack(ctx), needs, dout, d_branches)
        else:
            gradients = _fused_backward(ctx, dout, _STEPS_AS_OPS if is_watched else passes)
        if needs.down_bias and dout is not None:
            gradients = gradients._replace(down_bias=dout.sum(0))
        if len(leading) != 1:
            dx, d_low_x = gradients.x, gradients.low_x
            gradients = gradients._replace(
                x=None if dx is None else dx.view(*leading, dx.shape[1]),
                low_x=None if d_low_x is None else d_low_x.view(*leading, d_low_x.shape[1]),
            )
        return None, *gradients


# Function.apply adds microseconds of Python for torch.func, under which this node never runs.
apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, Node).apply


def _is_followed(dout: Tensor) -> bool:
    """Whether forward mode or vmap follows the backward's own ops."""
    return not is_compiling() and (_torch.is_batched(dout) or differentiable.why_plain([dout]) is not None)


def _unpack(ctx: Any) -> tuple[Layer, list[Tensor]]:
    x, w, v, b, c, down, low_x, low_w, low_v, *branches = ctx.saved_tensors
    _, _, (activation, layout, recompute, backend), _, _ = ctx.call
    return Layer(
        x, w, v, b, c, down, None, activation, layout, recompute, backend, low_x, low_w, low_v
    ), branches


def _fused_backward(ctx: Any, dout: Tensor, steps: Any) -> Layer:
    """Peak memory depends on the order here, and on each `del`."""
    (needs, _, _, _, n), (kept, branches) = ctx.call, _unpack(ctx)
    if not is_compiling():
        ctx.maybe_clear_saved_tensors()
    layout, m = kept.layout, dout.shape[0]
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
    del branches
    d_down = steps.down_gradient(dout, y, n) if needs.down else None
    del y

    rows, dw, dv, d_low_w, d_low_v = 2 * n if layout else n, None, None, None, None
    d_low_x = steps.input_gradient(of_w, of_v, kept.low_w, kept.low_v, layout) if needs.low_x else None
    if needs.low_w or needs.low_v:
        x = kept.low_x if kept.low_x.dim() == 2 else kept.low_x.reshape(m, kept.low_x.shape[-1])
        d_low_w = steps.weight_gradient(of_w, x, rows, layout) if needs.low_w else None
        d_low_v = steps.weight_gradient(of_v, x, rows, None) if needs.low_v else None
    dx = steps.input_gradient(of_w, of_v, kept.w, kept.v, layout) if needs.x else None
    if needs.w or needs.v:
        x = kept.x if kept.x.dim() == 2 else kept.x.reshape(m, kept.x.shape[-1])
        dv = steps.weight_gradient(of_v, x, rows, None) if needs.v else None
        del of_v
        dw = steps.weight_gradient(of_w, x, rows, layout) if needs.w else None
    if needs.b and layout:
        db, dc = merge(db, dc, layout), None
    return Layer(dx, dw, dv, db, dc, d_down, low_x=d_low_x, low_w=d_low_w, low_v=d_low_v)
