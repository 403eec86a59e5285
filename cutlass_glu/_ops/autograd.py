"""Where every call comes in, and the layer's node in the autograd graph.

A call that nothing watches goes straight to the engine. Any other goes through the ops, which come back here.
"""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Parameter

from .. import _torch
from .._engine import passes
from .._engine.backend import current_backend, overrides
from .._engine.padding import waits_for_the_host
from .._spec.float8 import Float8Weight, with_scales_apart
from .._spec.layer import TENSORS, Layer, autocast_target, check, check_types
from .._spec.layouts import as_rows, split_of
from . import autocast, containers, differentiable, plain, schemas, steps
from .differentiable import why_plain

_COMMON_TYPES = frozenset((Tensor, Parameter, type(None), str, bool))
_TRACED = _torch.FakeTensor, _torch.FunctionalTensor


def is_traced(items: Sequence[Any]) -> bool:
    """Whether a tracer, a dispatch mode, a transform or a subclass could see the call's ops. x is first."""
    return (
        not (_COMMON_TYPES.issuperset(map(type, items)) and isinstance(items[0], Tensor))
        or items[0].is_meta
        or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
        or _torch.forward_mode_level() >= 0
    )


def run(layer: Layer) -> Tensor:
    w, v, down = layer.w, layer.v, layer.down
    if isinstance(w, Float8Weight) or isinstance(v, Float8Weight) or isinstance(down, Float8Weight):
        layer = with_scales_apart(layer)
    if (
        is_dynamo_compiling()
        or is_traced(layer)
        or w is None
        or _torch.has_function_mode()
        or _torch.is_profiling()
    ):
        return _through_an_op(layer)
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*layer)
    if _torch.is_any_autocast_on() and (target := autocast_target(layer.x)):
        return _under_autocast(layer, target, trains)
    return apply(False, None, *layer)[0] if trains else passes.forward(layer, current_backend())


def _under_autocast(layer: Layer, target: torch.dtype, trains: bool) -> Tensor:
    """The node takes weights as they are, beside their casts, which spares autograd a node for each cast."""
    try:
        casts, weights = autocast.cast_all(layer, target, is_watched=False)
    except (AttributeError, RuntimeError):
        check(layer, target)
        raise
    if not trains:
        return passes.forward(casts, current_backend())
    float32 = sum([1 << place for place, weight in weights.items() if weight.dtype is torch.float32])
    return apply(False, (casts, weights, float32), *map(weights.get, range(len(casts)), casts))[0]


def _through_an_op(layer: Layer) -> Tensor:
    if not isinstance(layer.x, Proxy):  # torch.fx knows nothing of its tensors, and only records the op.
        check_types(layer)
        if containers.holds_any(layer):
            return containers.run(layer, run)
        if reason := plain.why_always(layer):
            return plain.run(layer, reason)
    # torch.jit.trace checks its trace by making another, with gradients off.
    recomputes = bool(layer.recompute) and (torch.is_grad_enabled() or torch.jit.is_tracing())  # type: ignore[attr-defined]
    if layer.down is None and layer.low_x is None and not recomputes and not layer.scales():
        return schemas.forward(layer.x, layer.w, layer.v, layer.b, layer.c, layer.activation, layer.layout)
    # This op takes the thread's backend along, since its backward may run on another thread.
    return schemas.layer(*layer._replace(recompute=recomputes, backend=overrides.backend))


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
    bits = sum(flag << place for place, flag in enumerate(needs)) if needs_d_branches else 0
    return needs, bits, (needs_d_branches or needs.down) and not recomputes, itemgetter(*places)


def saveable(tensors: Sequence[Any]) -> list[Any]:
    """Autograd refuses to keep a tensor that was made in inference mode."""
    return [t.clone() if t is not None and t.is_inference() else t for t in tensors]


class Node(torch.autograd.Function):
    """The saved branches are outputs too, which is what lets a second backward follow them to the inputs."""

    @staticmethod
    def forward(ctx: Any, is_watched: bool, cast: Any, *inputs: Any) -> tuple[Tensor, ...]:
        arguments, ctx.weights, float32 = cast or (inputs, None, 0)  # A second backward needs those weights.
        x, w, _, _, _, _, _, activation, layout, recomputes, backend, low_x, low_w, _, *scales = inputs
        # The backward of float8 weights starts again from x, which it does not round.
        is_scaled = scales[0] is not None or scales[2] is not None
        needs, bits, saves, pick = _roles(ctx.needs_input_grad, recomputes or is_scaled)
        if is_watched:
            with _torch.without_views():
                outputs = (schemas.saving_forward if saves else schemas.layer)(*arguments)
        else:
            outputs = passes.forward(arguments, backend := backend or current_backend(), saves)
        kept = pick((*arguments, None))
        if saves:
            ctx.save_for_backward(*kept, *outputs[1:])
        else:
            ctx.save_for_backward(*saveable((*kept, *scales) if is_scaled else kept))
        ctx.set_materialize_grads(False)
        split = 0 if low_x is None else split_of(low_x, low_w)
        ctx.call = passes.Call(
            needs, bits, activation, layout, backend, split, w.shape[0], x.shape, float32, is_scaled
        )
        return tuple(outputs) if saves else (outputs,)

    @staticmethod
    def backward(ctx: Any, dout: Any, d_gate: Any = None, d_value: Any = None) -> tuple[Tensor | None, ...]:
        is_compiled = is_compiling()  # Compiled autograd traces this function.
        if not is_compiled and _torch.is_any_autocast_on():
            with _torch.without_autocast():  # The backward has the forward's dtype, wherever it is called.
                return Node.backward(ctx, dout, d_gate, d_value)
        call, saved = ctx.call, [*ctx.saved_tensors]
        is_first_order = d_gate is None and d_value is None and not torch.is_grad_enabled()
        is_watched = (
            call.backend is None  # The ops find it.
            or is_compiled
            or type(dout) is not Tensor
            or _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS
            or _torch.forward_mode_level() >= 0
            or _torch.is_batched(dout)
        )
        gradients = None
        if not is_compiled:
            ctx.maybe_clear_saved_tensors()
            if not _torch.is_full_backward():
                call = _narrowed(ctx, is_hurried=not is_watched and _has_quick_gemms(dout, call))
        if is_first_order and call.bits and not is_watched:
            gradients = passes.backward(dout, saved, call)
        if gradients is None:
            gradients = _in_steps(ctx, call, dout, saved, (d_gate, d_value), is_first_order, is_watched)
        if call.needs.down_bias and dout is not None:
            gradients = gradients._replace(down_bias=as_rows(dout).sum(0))
        return None, None, *gradients


# Function.apply adds microseconds of Python for torch.func, under which this node never runs.
apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, Node).apply


def _has_quick_gemms(dout: Tensor, call: passes.Call) -> bool:
    """Whether computing a gradient takes less time than torch may take to say that it is needed."""
    return dout.is_cuda and (call.x_shape.numel() + 256 * call.x_shape[-1]) * call.rows < 2**33


def _narrowed(ctx: Any, is_hurried: bool) -> passes.Call:
    """For a backward that was given `inputs`: the call, with only the needs that lead to those.

    If it `is_hurried`, then once `autograd.grad` wants one weight it is taken to want the rest.
    """
    asked: list[bool | None] = []
    for node, _ in ctx.next_functions:
        if node is not None:
            asked.append(None if is_hurried and None in asked[1:] else _torch.is_asked_for(node))
    # A view made without gradients claims to need one but has no edge, which hides the others' places.
    if False not in asked or len(asked) != sum(flags := ctx.needs_input_grad):
        return ctx.call
    needs, bits, *_ = _roles(tuple(flag and asked.pop(0) is not False for flag in flags), False)
    return ctx.call._replace(needs=needs, bits=bits)


def _in_steps(
    ctx: Any, call: Any, dout: Any, saved: list[Any], d_branches: Any, is_first_order: bool, is_watched: bool
) -> Layer:
    leading = call.x_shape[:-1]
    if not (call.bits or call.needs.down) or (
        dout is None and d_branches[0] is None and d_branches[1] is None
    ):
        return Layer()
    dout = dout if dout is None else as_rows(dout)
    # Forward mode or vmap may follow the backward's own ops.
    is_followed = is_watched and not is_compiling()
    if (
        call.is_scaled
        or not is_first_order
        or (is_followed and (_torch.is_batched(dout) or why_plain([dout])))
    ):
        kept, branches = call.unpacked(saved)
        kept = differentiable.connected(kept, ctx.weights) if ctx.weights else kept
        gradients = differentiable.backward(kept, branches, call.needs, dout, d_branches, call.split)
    elif type(dout) in _TRACED and call.bits and waits_for_the_host(dout, call.x_shape, call.rows):
        gradients = steps.as_one_op(dout, saved, call)
    else:
        gradients = steps.backward(dout, saved, call, is_watched)
    if len(leading) == 1:
        return gradients
    dx, d_low_x = (d if d is None else d.view(*leading, d.shape[1]) for d in (gradients.x, gradients.low_x))
    return gradients._replace(x=dx, low_x=d_low_x)
