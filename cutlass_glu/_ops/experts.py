"""Where every call of experts comes in.

As for a dense layer, a call that nothing watches goes straight to the engine, and any other through an op.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _torch
from .._engine import experts
from .._engine.backend import current_backend, overrides
from .._spec.float8 import Float8Weight, with_scales_apart
from .._spec.layer import Layer, autocast_dtype, autocast_target, is_dtensor
from .._spec.routed import Routed, check_routed, check_routed_types
from . import autocast, expert_gradients, plain, schemas
from .autograd import is_traced


def run(routed: Routed) -> Tensor:
    layer, *others = routed
    w, v, down = layer.w, layer.v, layer.down
    if isinstance(w, Float8Weight) or isinstance(v, Float8Weight) or isinstance(down, Float8Weight):
        routed = Routed(layer := with_scales_apart(layer), *others)
    if (
        is_dynamo_compiling()
        or is_traced((*layer, *others))
        or w is None
        or down is None
        or _torch.has_function_mode()
        or _torch.is_profiling()
    ):
        return _through_an_op(routed)
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*layer, *others)
    if _torch.is_any_autocast_on() and (target := autocast_target(layer.x)):
        routed = cast(routed, target, is_followed=trains)
    if trains:
        options = layer.activation, layer.layout, layer.recompute, current_backend()
        return expert_gradients.apply(*routed.tensors(), *options, *routed.scales(), False)
    return experts.forward(routed, current_backend())[0]


def cast(routed: Routed, target: torch.dtype, is_followed: bool) -> Routed:
    try:
        layer = Layer._make(autocast.cast_all(routed.layer, target, is_followed)[0])
    except (AttributeError, RuntimeError):
        check_routed(routed, target)
        raise
    factors = {name: one.to(autocast_dtype(one.dtype, target)) for name, one in routed.factors().items()}
    return routed._replace(layer=layer, **factors)


def _through_an_op(routed: Routed) -> Tensor:
    layer = routed.layer
    if not isinstance(layer.x, Proxy):  # torch.fx knows nothing of its tensors, and only records the op.
        check_routed_types(routed)
        _refuse_containers(routed)
        if reason := plain.why_always(layer):
            return plain.run_experts(routed, reason)
    options = layer.activation, layer.layout, bool(layer.recompute), layer.backend or overrides.backend
    return schemas.experts(*routed.tensors(), *options, *routed.scales())


def _refuse_containers(routed: Routed) -> None:
    scales = {f"{name}.scale": scale for name, scale in routed.layer.scales().items()}
    for name, tensor in {**routed.layer.tensors(), **scales, **routed.routing(), **routed.factors()}.items():
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor; expected this rank's own tensor, as to_local() gives it")
        if tensor.is_nested:
            raise TypeError(f"{name} is nested; expected a dense tensor")
