"""The kernels of the experts' ops, in the order of those in `registration`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._engine import experts
from .._engine.backend import current_backend
from .._gates.definition import find_activation
from .._spec.layer import AUTOCAST_DEVICES
from .._spec.routed import as_routed, check_routed, with_options
from . import differentiable, expert_gradients, plain, schemas
from .experts import cast
from .registration import refuse_gradients
from .schemas import library


def _run(op: Any, *arguments: Any) -> Any:
    routed = as_routed(*arguments)
    outputs = experts.forward(routed, routed.layer.backend or current_backend(), op is schemas.saving_experts)
    return outputs[0] if op is schemas.experts else outputs


def _fake(op: Any, *arguments: Any) -> Any:
    check_routed(routed := as_routed(*arguments))
    find_activation(routed.layer.activation)
    out = routed.layer.x.new_empty(routed.layer.output_shape())
    return out if op is schemas.experts else (out, routed.new_branches())


def _autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    routed = as_routed(*arguments)
    reason = plain.why_always(routed.layer)
    if not reason and not differentiable.needs_gradients(arguments):
        with _torch.below_autograd():
            return op.redispatch(keys & _torch.BELOW_AUTOGRAD, *arguments)
    reason = reason or differentiable.why_plain(arguments)
    out = plain.run_experts(routed, reason) if reason else expert_gradients.apply(*arguments, True)
    return out if op is schemas.experts else (out, None)  # As in a graph that make_fx has traced.


def _autocast(device_type: str, *arguments: Any) -> Any:
    routed, target = as_routed(*arguments), torch.get_autocast_dtype(device_type)
    tensors = cast(routed, target, is_followed=True).tensors()
    with _torch.without_autocast():
        return schemas.experts(*tensors, *arguments[len(tensors) :])


def _fake_gradients(dout: Tensor, tensors: Sequence[Any], *options: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor, needs in zip(tensors, options[2], strict=True) if needs]


def _gradients(dout: Tensor, tensors: Sequence[Any], *options: Any) -> list[Tensor]:
    """An op's results must have the strides of its fake ones."""

    def laid_out(gradient: Tensor, model: Tensor) -> Tensor:
        if gradient.stride() == model.stride() and gradient.storage_offset() == 0:
            return gradient
        return torch.empty_like(model, device=gradient.device).copy_(gradient)

    name, layout, needs, branches, backend = options
    models = [torch.empty_like(t, device="meta") for t, need in zip(tensors, needs, strict=True) if need]
    routed = with_options(tensors, name, layout)
    found = experts.gradients(routed, dout, branches, needs, backend or current_backend())
    return [*map(laid_out, found, models)]


for _op in (schemas.experts, schemas.saving_experts):
    library.impl(_op, partial(_run, _op), "CompositeExplicitAutograd")
    library.impl(_op, partial(_autograd, _op), "Autograd", with_keyset=True)
    torch.library.register_fake(_op, partial(_fake, _op), lib=library)
for _kind in AUTOCAST_DEVICES:
    library.impl(schemas.experts, partial(_autocast, _kind), f"Autocast{_kind.upper()}")

library.impl(schemas.expert_gradients, _gradients, "CompositeExplicitAutograd")
torch.library.register_autograd(schemas.expert_gradients, refuse_gradients, lib=library)
torch.library.register_fake(schemas.expert_gradients, _fake_gradients, lib=library)
