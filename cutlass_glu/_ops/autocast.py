"""Casts a call's tensors as autocast casts a Linear's: each trained weight once in a region.

torch's own cache is closed to Python, so we keep another, and empty it when torch empties that one.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._torch import without_dispatch, without_function_modes

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_EMPTY = torch.empty(0, 0, dtype=torch.bfloat16, device="cpu")


class _Region(threading.local):
    def __init__(self) -> None:
        # Each weight beside its cast, so that its id stays its own.
        self.casts: dict[tuple[int, torch.dtype, bool], tuple[Tensor, Tensor]] = {}


_region = _Region()


def _clear_with_torchs_cache(casts: dict[Any, Any]) -> None:
    """Has torch cache the cast of a marker. That cast's graph is all that keeps the marker alive."""
    was_on = torch.is_autocast_enabled("cpu")
    with without_dispatch(), without_function_modes(), torch.set_grad_enabled(True):
        marker = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        weakref.finalize(marker, casts.clear)
        torch.set_autocast_enabled("cpu", True)
        try:
            torch.addmm(marker, _EMPTY, _EMPTY)  # This saves no tensor, which a checkpoint would count.
        finally:
            torch.set_autocast_enabled("cpu", was_on)


def _cast(tensor: Tensor, target: torch.dtype) -> Tensor:
    if not (tensor.requires_grad and type(tensor) is torch.nn.Parameter and tensor.dtype is torch.float32):
        return tensor.to(target)
    casts, key = _region.casts, (id(tensor), target, torch.is_grad_enabled())
    if known := casts.get(key):
        return known[1]
    cast = tensor.to(target)
    if torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled():
        casts[key] = tensor, cast
        if len(casts) == 1:
            _clear_with_torchs_cache(casts)
    return cast


def cast_all(arguments: Iterable[Any], target: torch.dtype) -> list[Any]:
    return [
        _cast(item, target)
        if isinstance(item, Tensor) and item.dtype in _CASTABLE and item.dtype is not target
        else item
        for item in arguments
    ]
