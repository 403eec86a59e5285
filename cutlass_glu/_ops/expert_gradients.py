"""The autograd node of experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._engine import expert_fallback, experts
from .._engine.backend import current_backend
from .._engine.expert_backward import needs_products
from .._engine.padding import ALIGNMENT
from .._gates.definition import find_activation
from .._spec.routed import Routed, as_routed, with_options
from . import schemas
from .autograd import is_traced, saveable
from .differentiable import why_plain


def _needs_plain_ops(dout: Tensor) -> bool:
    """Whether a second backward, forward mode or vmap may follow the ops of this backward."""
    return torch.is_grad_enabled() or (
        not is_compiling() and (_torch.is_batched(dout) or bool(why_plain([dout])))
    )


def _in_plain_ops(
    dout: Tensor, tensors: Sequence[Any], name: str, layout: str | None, needs: Sequence[bool]
) -> tuple[Tensor, ...]:
    """The needed gradients, from a second forward that autograd follows."""
    activation, makes_graph = find_activation(name, is_new_use=False), torch.is_grad_enabled()

    def alias(tensor: Tensor, is_needed: bool) -> Tensor:
        """One input may be made from another, as routing weights are from x. The gradients must stop here."""
        return tensor.view_as(tensor) if makes_graph else tensor.detach().requires_grad_(is_needed)

    with torch.inference_mode(False), torch.enable_grad(), _torch.without_autocast():
        aliases: list[Any] = [
            t if t is None else alias(t, need) for t, need in zip(tensors, needs, strict=True)
        ]
        out = expert_fallback.run(with_options(aliases, name, layout), activation, is_plain=True)[0]
        wanted = [tensor for tensor, is_needed in zip(aliases, needs, strict=True) if is_needed]
        return torch.autograd.grad(out, wanted, dout, create_graph=makes_graph, materialize_grads=True)


def _keeps_branches(routed: Routed, needs: Sequence[bool]) -> bool:
    """The kernels read them in 16-byte units.

    The backend has no say: a checkpoint's recomputation may have another, and must save the same tensors.
    """
    down = routed.layer.down
    has_whole_units = isinstance(down, Tensor) and down.dim() == 3 and bool(down.shape[2] % ALIGNMENT == 0)
    may_keep = has_whole_units and not routed.layer.recompute and not routed.scales()
    return may_keep and needs_products(as_routed(*needs))


class Node(torch.autograd.Function):
    """Takes the arguments of `_experts`, and then whether the call is watched."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *arguments, is_watched = given
        routed = as_routed(*arguments)
        tensors, layer, backend = routed.tensors(), routed.layer, routed.layer.backend
        ctx.activation, ctx.layout = layer.activation, layer.layout
        keeps = _keeps_branches(routed, ctx.needs_input_grad[: len(tensors)])
        tensors += routed.scales()
        if is_watched:
            # The backward may run on another thread. A graph finds the setting when it runs.
            backend = backend or (None if is_traced(tensors) else current_backend())
            with _torch.without_views(), _torch.without_autocast():
                out, branches = (
                    schemas.saving_experts(*arguments) if keeps else (schemas.experts(*arguments), None)
                )
        else:
            out, branches = experts.forward(routed, backend, keeps)
        ctx.backend = backend
        ctx.save_for_backward(*saveable(tensors), branches)
        return out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (dout,), (*tensors, branches) = given, ctx.saved_tensors
        names = ctx.activation, ctx.layout
        # A graph may have lost the `detach` of a float8 weight.
        needs = [
            flag and one.dtype != torch.float8_e4m3fn
            for one, flag in zip(tensors, ctx.needs_input_grad, strict=False)
        ]
        if _needs_plain_ops(dout):
            found: Sequence[Tensor] = _in_plain_ops(dout, tensors, *names, needs)
        elif ctx.backend is None or is_compiling() or is_traced((dout, *tensors)):
            found = schemas.expert_gradients(dout, tensors, *names, needs, branches, ctx.backend)
        else:
            found = experts.gradients(with_options(tensors, *names), dout, branches, needs, ctx.backend)
        each = iter(found)
        others = len(ctx.needs_input_grad) - len(needs)
        return *(next(each) if is_needed else None for is_needed in needs), *[None] * others


apply: Callable[..., Tensor] = super(torch.autograd.Function, Node).apply  # As for the dense layer's.
