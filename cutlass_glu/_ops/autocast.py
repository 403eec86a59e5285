"""Casts a call's tensors as autocast casts a Linear's: each trained weight once in a region.

torch's own cache is closed to Python, so we keep another, and empty it when torch empties that one.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._engine.passes import cast_together
from .._torch import any_requires_grad, without_dispatch, without_function_modes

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


def cast_all(arguments: Iterable[Any], target: torch.dtype, is_watched: bool = False) -> list[Any]:
    results, casts, trains, places = [*arguments], _region.casts, torch.is_grad_enabled(), []
    for place, item in enumerate(results):
        if isinstance(item, Tensor) and item.dtype is not target and item.dtype in _CASTABLE:
            if known := casts.get((id(item), target, trains)):
                results[place] = known[1]
            else:
                places.append(place)
    sources, had_casts = [results[place] for place in places], bool(casts)
    is_alone = is_watched or (trains and any_requires_grad(*sources))
    made = [source.to(target) for source in sources] if is_alone else cast_together(sources, target)
    keeps = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    for place, source, cast in zip(places, sources, made, strict=True):
        results[place] = cast
        if (
            keeps
            and type(source) is torch.nn.Parameter
            and source.requires_grad
            and source.dtype is torch.float32
        ):
            casts[id(source), target, trains] = source, cast
    if casts and not had_casts:
        _clear_with_torchs_cache(casts)
    return results
