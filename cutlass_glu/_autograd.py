"""The layer's node in the autograd graph."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from . import _backward, _forward, _plain, _steps
from ._arguments import Call, Tensors
from ._backend import current_backend
from ._layouts import halves, merge
from ._padding import as_rows, without_padding

ORDINARY_TYPES = (Tensor, torch.nn.Parameter, type(None), FakeTensor, FunctionalTensor)
SUBCLASS = "gradients are needed for a tensor subclass"
_forward_mode_used = False


def has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    # Looking for tangents costs more than all else here, so it waits for the first sign of forward mode. It
    # then never stops: a compiled graph enters forward mode unseen, though not while it is being traced.
    global _forward_mode_used
    _forward_mode_used = _forward_mode_used or forward_ad._current_level >= 0
    return _forward_mode_used and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None
        for tensor in tensors
        if tensor is not None and tensor.layout == torch.strided
    )


def needs_gradients(tensors: Iterable[Tensor | None]) -> bool:
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or has_tangent(tensors)


def why_plain(tensors: Iterable[Tensor | None]) -> str | None:
    """Why this node cannot differentiate a call, which plain torch ops then must."""
    if has_tangent(tensors):
        return "forward-mode gradients are needed"
    if torch._C._are_functorch_transforms_active():
        return "gradients are needed inside a torch.func transform"
    subclasses = (tensor for tensor in tensors if tensor is not None and type(tensor) not in ORDINARY_TYPES)
    has_own_ops = any(
        torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) for tensor in subclasses
    )
    return SUBCLASS if has_own_ops else None


class _Inputs(NamedTuple):
    """One item for each of the layer's tensors."""

    x: Any = None
    w: Any = None
    v: Any = None
    b: Any = None
    c: Any = None
    down: Any = None
    down_bias: Any = None


class Request(NamedTuple):
    call: Call
    recompute: bool
    backend: str | None
    is_watched: bool  # By a compiler or a dispatch mode, which must see ops. Others are spared their cost.


class Layer(torch.autograd.Function):
    """The saved branches are outputs too, which is what lets a second backward follow them to the inputs."""

    @staticmethod
    def forward(ctx: Any, request: Request, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        (call, recompute, backend, is_watched), (x, w, v, b, c, down, _) = request, inputs
        needs = _Inputs(*ctx.needs_input_grad[1:])
        needs_branches = any(needs[:-1])
        saves, again = needs_branches and not recompute, needs_branches and recompute
        if again:  # Autograd refuses to keep a tensor that was made in inference mode.
            x, w, v, b, c = (t.clone() if t is not None and t.is_inference() else t for t in (x, w, v, b, c))
        with torch._C._AutoDispatchBelowADInplaceOrView():
            if not is_watched:
                backend = backend or current_backend()
                outputs = (
                    _forward.saving_forward(call, backend) if saves else (_forward.layer(call, backend),)
                )
            elif saves:
                outputs = _steps.saving_forward(call, backend)
            else:
                outputs = (
                    torch.ops.cutlass_glu._layer(
                        *inputs, call.activation.name, call.layout, recompute, backend
                    ),
                )
        ctx.save_for_backward(
            x if again or needs.w or needs.v else None,
            *((w, v) if again or needs.x else (None, None)),
            *((b, c) if again else (None, None)),
            down if any(needs[:5]) else None,
            *outputs[1:],
        )
        ctx.set_materialize_grads(False)
        ctx.needs, ctx.activation, ctx.layout, ctx.backend = needs, call.activation, call.layout, backend
        ctx.x_shape, ctx.n = call.tensors.x.shape, call.n
        return outputs

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *d_branches: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, rows = ctx.needs, None if dout is None else as_rows(dout)
        is_second_order = any(gradient is not None for gradient in d_branches)
        # The backward has the forward's dtype, wherever it is called. Compiled autograd traces this function.
        with nullcontext() if torch.compiler.is_compiling() else torch._C._DisableAutocast():
            if not any(needs[:-1]) or (rows is None and not is_second_order):
                gradients = _Inputs()
            elif rows is None or is_second_order or _is_differentiated(rows):
                gradients = _differentiable_backward(ctx, needs, rows, d_branches)
            else:
                gradients = _fused_backward(ctx, needs, rows)
            d_down_bias = rows.sum(0) if needs.down_bias and rows is not None else None
        dx = gradients.x
        return (
            None,
            dx if dx is None or len(ctx.x_shape) == 2 else dx.view(ctx.x_shape),
            *gradients[1:-1],
            d_down_bias,
        )


def _is_differentiated(dout: Tensor) -> bool:
    """Whether something follows the backward's own ops: a second backward, forward mode or vmap."""
    if torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return (
        torch.is_grad_enabled() or _functorch.is_legacy_batchedtensor(dout) or why_plain([dout]) is not None
    )


def _is_watched(dout: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or type(dout) is not Tensor
        or not dout.is_cuda
    )


def _unpack(ctx: Any) -> tuple[_Inputs, tuple[Tensor, ...]]:
    saved = ctx.saved_tensors
    return _Inputs(*saved[:6]), saved[6:]


def _fused_backward(ctx: Any, needs: _Inputs, dout: Tensor) -> _Inputs:
    """Peak memory depends on the order here, and on each `del`."""
    kept, branches = _unpack(ctx)
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    activation, layout, n = ctx.activation, ctx.layout, ctx.n
    steps: Any
    steps, backend = (
        (_steps, ctx.backend) if _is_watched(dout) else (_backward, ctx.backend or current_backend())
    )
    wanted = [
        needs.x or needs.w or needs.b,
        not layout and (needs.x or needs.v or needs.c),
        needs.down,
        needs.b,
        needs.b if layout else needs.c,
    ]
    if kept.down is not None and 1 not in dout.stride():
        dout = dout.contiguous()  # As from sum(). Each GEMM would otherwise make its own copy.
    source = branches or Call(Tensors(*kept[:5]), activation, layout)
    of_w, of_v, y, db, dc = steps.branch_gradients(
        dout, source, kept.down, activation, layout, backend, wanted
    )
    del branches, source
    d_down = without_padding(torch.mm(dout.T, y), n).contiguous() if needs.down else None
    del y
    dx = steps.input_gradient(of_w, of_v, kept.w, kept.v, layout) if needs.x else None
    x = as_rows(kept.x) if needs.w or needs.v else None
    dv = steps.weight_gradient(of_v, x, n, None) if needs.v else None
    del of_v
    dw = steps.weight_gradient(of_w, x, 2 * n if layout else n, layout) if needs.w else None
    if needs.b and layout:
        db, dc = merge(db, dc, layout), None
    return _Inputs(dx, dw, dv, db, dc, d_down)


def _differentiable_backward(
    ctx: Any, needs: _Inputs, dout: Tensor | None, d_branches: tuple[Tensor | None, ...]
) -> _Inputs:
    kept, branches = _unpack(ctx)
    layout = ctx.layout
    gate, value = branches or _plain.branches(Tensors(*kept[:5]), layout)
    if dout is None or not any(needs[:5]):
        dy = torch.zeros_like(gate)
    else:
        dy = dout if kept.down is None else dout @ kept.down
    d_gate, d_value, y = (
        result.to(gate.dtype) for result in _plain.differentiate(ctx.activation, gate, value, dy)
    )
    if d_branches:
        d_gate, d_value = (
            own if extra is None else own + extra
            for own, extra in zip((d_gate, d_value), d_branches, strict=True)
        )
    dx = None
    if needs.x:
        w, v = halves(kept.w, layout) if layout else (kept.w, kept.v)
        dx = torch.addmm(d_gate @ w, d_value, v)
    of_w = merge(d_gate, d_value, layout, dim=1) if layout else d_gate
    return _Inputs(
        dx,
        of_w.T @ as_rows(kept.x) if needs.w else None,
        d_value.T @ as_rows(kept.x) if needs.v else None,
        of_w.sum(0) if needs.b else None,
        d_value.sum(0) if needs.c else None,
        dout.T @ y if needs.down and dout is not None else None,
    )
