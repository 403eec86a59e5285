"""Defines `torch.ops.cutlass_glu.forward`: autocast, then autograd, then a backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

from . import _dual_gemm, _fallback
from ._arguments import Tensors, autocast_dtype, check
from ._backend import current_backend
from ._routing import refusal, route

_registrations = torch.library.Library("cutlass_glu", "FRAGMENT")
_registrations.define(
    "forward(Tensor x, Tensor w, Tensor? v=None, Tensor? b=None, Tensor? c=None, "
    'str activation="silu", str? layout=None) -> Tensor',
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward = torch.ops.cutlass_glu.forward.default

_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_cuda_is_next: dict[int, bool] = {}  # By set of dispatch keys.


def _bind(
    x: Tensor,
    w: Tensor,
    v: Tensor | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    activation: str = "silu",
    layout: str | None = None,
) -> tuple[Tensors, str, str | None]:
    """The dispatcher leaves out trailing arguments that have their default."""
    return Tensors(x, w, v, b, c), activation, layout


def _run(tensors: Tensors, activation: str, layout: str | None) -> Tensor:
    backend = current_backend()
    if backend != "fallback":
        y = _dual_gemm.try_run(tensors, activation, layout, only_if_faster=backend == "auto")
        if y is not None:
            return y
    call = check(tensors, activation, layout)
    explanation = route(call)
    if explanation.backend == "dual_gemm":
        return _dual_gemm.run(call, explanation.copies)
    if backend == "dual_gemm":
        raise refusal(explanation.reasons)
    return _fallback.run(call)


def _fake(*arguments: Any) -> Tensor:
    call = check(*_bind(*arguments))
    return call.tensors.x.new_empty(call.output_shape)


_forward_mode_used = False


def needs_gradients(tensors: Tensors) -> bool:
    # Looking for tangents costs more than all else here, so it waits for the first sign of forward mode. It
    # then never stops: a compiled graph enters forward mode unseen, though not while it is being traced.
    global _forward_mode_used
    _forward_mode_used = _forward_mode_used or forward_ad._current_level >= 0
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return True
    return _forward_mode_used and any(
        forward_ad.unpack_dual(tensor, level=0).tangent is not None for tensor in tensors.given().values()
    )


def _autograd(keys: DispatchKeySet, *arguments: Any) -> Tensor:
    tensors, activation, layout = _bind(*arguments)
    if needs_gradients(tensors):
        call = check(tensors, activation, layout)
        if current_backend() == "dual_gemm":
            raise refusal(route(call, needs_gradients=True).reasons)
        return _fallback.run_plain(call)
    # With no mode or subclass below, a second trip through the dispatcher would only cost time.
    if (code := keys.raw_repr()) not in _cuda_is_next:
        _cuda_is_next[code] = (keys & _BELOW_AUTOGRAD).highestPriorityTypeId() == DispatchKey.CUDA
    if _cuda_is_next[code]:
        return _run(tensors, activation, layout)
    with torch._C._AutoDispatchBelowAutograd():
        y: Tensor = forward.redispatch(keys & _BELOW_AUTOGRAD, *arguments)
        return y


def _autocast(device_type: str, key: DispatchKey) -> Callable[..., Tensor]:
    keys = DispatchKeySet(key)

    def cast_and_run(*arguments: Any) -> Tensor:
        target = torch.get_autocast_dtype(device_type)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            y: Tensor = forward(
                *(
                    item.to(autocast_dtype(item, target)) if isinstance(item, Tensor) else item
                    for item in arguments
                )
            )
            return y

    return cast_and_run


_registrations.impl("forward", lambda *arguments: _run(*_bind(*arguments)), "CompositeExplicitAutograd")
_registrations.impl("forward", _autograd, "Autograd", with_keyset=True)
torch.library.register_fake("cutlass_glu::forward", _fake, lib=_registrations)
for _device_type in ("cpu", "cuda", "mps", "xpu"):
    _key = f"Autocast{_device_type.upper()}"
    _registrations.impl("forward", _autocast(_device_type, getattr(DispatchKey, _key)), _key)
