"""The layer's node in the autograd graph."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import _plain, _steps
from ._arguments import Tensors, find_activation
from ._backward import BranchGradients
from ._layouts import halves, merge
from ._padding import as_rows, without_padding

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
    if any(map(is_traceable_wrapper_subclass, tensors)):
        return "gradients are needed for a tensor subclass"
    return None


class _Inputs(NamedTuple):
    """One item for each of the layer's tensors."""

    x: Any = None
    w: Any = None
    v: Any = None
    b: Any = None
    c: Any = None
    down: Any = None
    down_bias: Any = None


def _worth_keeping(inputs: _Inputs, needs: _Inputs, recompute: bool) -> _Inputs:
    again = recompute and any(needs[:-1])
    keeps = _Inputs(
        x=again or needs.w or needs.v,
        w=again or needs.x,
        v=again or needs.x,
        b=again,
        c=again,
        down=any(needs[:-2]),
    )
    return _Inputs._make(tensor if keep else None for tensor, keep in zip(inputs, keeps, strict=True))


class Layer(torch.autograd.Function):
    """The saved branches are outputs too, which is what lets a second backward follow them to the inputs."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, activation, layout, recompute, backend = arguments
        inputs, needs = _Inputs(*tensors), _Inputs(*ctx.needs_input_grad[:7])
        with torch._C._AutoDispatchBelowAutograd():
            if recompute or not any(needs[:-1]):
                outputs = (torch.ops.cutlass_glu._layer.default(*arguments),)
            else:
                outputs = _steps.saving_forward(*inputs, activation, layout, backend)
        ctx.save_for_backward(*_worth_keeping(inputs, needs, recompute), *outputs[1:])
        ctx.set_materialize_grads(False)
        ctx.activation, ctx.layout, ctx.backend = activation, layout, backend
        ctx.x_shape, ctx.rows = inputs.x.shape, inputs.w.shape[0]
        return outputs

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *d_branches: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, rows = _Inputs(*ctx.needs_input_grad[:7]), None if dout is None else as_rows(dout)
        is_second_order = any(gradient is not None for gradient in d_branches)
        if not any(needs[:-1]) or (rows is None and not is_second_order):
            gradients = _Inputs()
        elif rows is None or is_second_order or _is_differentiated(rows):
            gradients = _differentiable_backward(ctx, needs, rows, d_branches)
        else:
            gradients = _fused_backward(ctx, needs, rows)
        gradients = gradients._replace(
            x=None if gradients.x is None else gradients.x.view(ctx.x_shape),
            down_bias=rows.sum(0) if needs.down_bias and rows is not None else None,
        )
        return *gradients, None, None, None, None


def _is_differentiated(dout: Tensor) -> bool:
    """Whether something follows the backward's own ops: a second backward, forward mode or vmap."""
    return (
        torch.is_grad_enabled() or _functorch.is_legacy_batchedtensor(dout) or why_plain([dout]) is not None
    )


def _unpack(ctx: Any) -> tuple[_Inputs, tuple[Tensor, ...]]:
    saved = ctx.saved_tensors
    return _Inputs(*saved[:7]), saved[7:]


def _fused_backward(ctx: Any, needs: _Inputs, dout: Tensor) -> _Inputs:
    """Peak memory depends on the order here, and on each `del`."""
    kept, branches = _unpack(ctx)
    ctx.maybe_clear_saved_tensors()
    layout, rows = ctx.layout, ctx.rows
    n = rows // 2 if layout else rows
    wanted = [
        needs.x or needs.w or needs.b,
        not layout and (needs.x or needs.v or needs.c),
        needs.down,
        needs.b,
        needs.b if layout else needs.c,
    ]
    if kept.down is not None and dout.stride(1) != 1 and dout.stride(0) != 1:
        dout = dout.contiguous()  # As from sum(). Each GEMM would otherwise make its own copy.
    of_w, of_v, y, db, dc = BranchGradients._make(
        _steps.branch_gradients(
            dout, branches or kept[:5], kept.down, n, ctx.activation, layout, ctx.backend, wanted
        )
    )
    del branches
    with torch._C._DisableAutocast():
        d_down = without_padding(dout.T @ y, n).contiguous() if needs.down else None
    del y
    dx = _steps.input_gradient(of_w, of_v, kept.w, kept.v, layout) if needs.x else None
    x = as_rows(kept.x) if needs.w or needs.v else None
    dv = _steps.weight_gradient(of_v, x, rows, None) if needs.v else None
    del of_v
    dw = _steps.weight_gradient(of_w, x, rows, layout) if needs.w else None
    if needs.b and layout:
        db = merge(db, dc, layout)
    return _Inputs(dx, dw, dv, db if needs.b else None, dc if needs.c else None, d_down)


def _differentiable_backward(
    ctx: Any, needs: _Inputs, dout: Tensor | None, d_branches: tuple[Tensor | None, ...]
) -> _Inputs:
    kept, branches = _unpack(ctx)
    layout = ctx.layout
    with torch._C._DisableAutocast():
        gate, value = branches or _plain.branches(Tensors(*kept[:5]), layout)
        if dout is None or not any(needs[:5]):
            dy = torch.zeros_like(gate)
        else:
            dy = dout if kept.down is None else dout @ kept.down
        d_gate, d_value, y = (
            result.to(gate.dtype)
            for result in _plain.differentiate(find_activation(ctx.activation), gate, value, dy)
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
