"""Finds out what kind of gradients a call needs."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing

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


def may_train() -> bool:
    """torch.jit.trace checks its trace by making another, with gradients off."""
    return torch.is_grad_enabled() or is_tracing()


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
