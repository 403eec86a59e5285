"""Keeps the readings of blocks: a few for each block, and the latest of each class for its other blocks."""

import threading
import weakref
from collections import deque
from typing import Any

from torch import nn

from .._torch import without_function_modes
from .recognition import BlockReader, Reading, Script

MEMORY = "_cutlass_glu_readings"  # In a block's __dict__.
NEVER_FUSED = Reading(lambda block: True, lambda x, keyword: True, None)

_KEPT_BY_BLOCK, _KEPT_BY_CLASS = 8, 32
# A setting that changes on each call would have the block read on each. It is then read only now and then.
_FREE_MISSES, _MISSES_BETWEEN_READINGS = 32, 256

_lock = threading.RLock()
_recent: "weakref.WeakKeyDictionary[type, deque[weakref.ref[Reading]]]" = weakref.WeakKeyDictionary()


class Memory:
    """The readings that have served a block, with the latest first."""

    def __init__(self, *readings: Reading) -> None:
        self.readings, self.misses = readings, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # For a class that stores its __dict__ by its own means.


def without_memory(state: Any) -> Any:
    """For `__getstate__`. A copy is recognised anew."""
    return {key: value for key, value in state.items() if key != MEMORY} if type(state) is dict else state


def reading_of(
    block: nn.Module, x: Any, keyword: str | None, script: Script, is_gathered: bool = False
) -> Reading:
    """That of a like block if there is one, and otherwise a new one."""
    with _lock, without_function_modes():
        recent = _recent.setdefault(type(block), deque(maxlen=_KEPT_BY_CLASS))
        for reading in filter(None, [reference() for reference in recent]):
            if (
                reading.assumes_gathering == is_gathered
                and reading.suits(x, keyword)
                and reading.holds_for(block)
            ):
                return reading
        reading = BlockReader(block, x, keyword, is_gathered).run(script)
        recent.appendleft(weakref.ref(reading))
        return reading


def after_a_miss(block: nn.Module, x: Any, keyword: str | None, script: Script) -> Reading:
    """For a call for which none of the block's own readings holds."""
    memory = block.__dict__[MEMORY] = block.__dict__.get(MEMORY) or Memory()
    memory.misses += 1
    if memory.misses > _FREE_MISSES and memory.misses % _MISSES_BETWEEN_READINGS:
        return NEVER_FUSED
    reading = reading_of(block, x, keyword, script)
    memory.readings = (reading, *memory.readings)[:_KEPT_BY_BLOCK]
    return reading
