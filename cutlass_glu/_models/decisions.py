"""Decides whether a call of a block is fused: by a guard where one holds, and otherwise by reading it."""

import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _every_module
from torch.overrides import _get_current_function_mode_stack

from .._differentiation import ORDINARY_TYPES
from .._reading.with_torch import never_compiled
from . import checkpoints, tensor_parallel
from .fusion import Plan
from .recognition import BlockReader, Reading, Script

MEMORY = "_cutlass_glu_readings"  # In a block's __dict__.

_KEPT_BY_BLOCK, _KEPT_BY_CLASS = 8, 32
# A setting that changes on each call would have the block read on each. It is then read only now and then.
_FREE_MISSES, _MISSES_BETWEEN_READINGS = 32, 256
# Their function modes change no result: `with torch.device(...)`, and those of export and compile.
_HARMLESS_MODES = ("torch.utils._device", "torch._export.", "torch.fx.", "torch._dynamo.", "torch.export.")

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


def why_watched() -> str | None:
    """What is active, for all blocks, that has to see each Linear."""
    if (
        _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or _every_module._global_backward_hooks
        or _every_module._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    if torch._C._len_torch_function_stack():
        for mode in _get_current_function_mode_stack():
            if not type(mode).__module__.startswith(_HARMLESS_MODES):
                return f"a TorchFunctionMode is active ({type(mode).__name__})"
    return None


def reading_of(
    block: nn.Module, x: Any, keyword: str | None, script: Script, is_gathered: bool = False
) -> Reading:
    """That of a like block if there is one, and otherwise a new one."""
    with _lock, torch._C.DisableTorchFunction():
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


@never_compiled
def _decide(block: nn.Module, x: Any, keyword: str | None, script: Script) -> Plan | None:
    if why_watched():
        return None
    memory = block.__dict__.get(MEMORY)
    if not memory:
        memory = block.__dict__[MEMORY] = Memory()
    for reading in memory.readings:
        if reading.suits(x, keyword) and reading.holds_for(block):
            break
    else:
        memory.misses += 1
        if memory.misses > _FREE_MISSES and memory.misses % _MISSES_BETWEEN_READINGS:
            return None
        reading = reading_of(block, x, keyword, script)
        memory.readings = (reading, *memory.readings)[:_KEPT_BY_BLOCK]
    if reading.reason is tensor_parallel.MISPAIRED:
        raise RuntimeError(f"in this {type(block).__name__}, {reading.reason}")
    return reading.plan


def _decide_while_tracing(context: Any) -> None:
    """torch.compile has guards of its own for x and for autocast."""
    from .._reading.under_dynamo import TracedFrame

    frame = TracedFrame(context)
    block, x, keyword, script = map(frame.variable, ("block", "x", "keyword", "script"))
    example = x.as_proxy().node.meta["example_value"]
    if block.source is None or x.python_type() not in (*ORDINARY_TYPES, type(example)):
        return
    with torch._C.DisableTorchFunction():
        reader = BlockReader(block.value, example, keyword.as_python_constant(), is_gathered=False)
        reading = reader.run(script.get_function())
    # It cannot trace the way between ColwiseParallel's hooks.
    if reading.plan and not reading.plan.is_column_parallel and not frame.has_written_to(reader):
        frame.guard(reading.holds_for, block.source)
        frame.assign("fields", tuple(reading.plan))


def plan_for(block: nn.Module, x: Any, keyword: str | None, script: Script) -> Plan | None:
    """None if the block is to run its own code."""
    if torch.compiler.is_dynamo_compiling():
        from .._reading.under_dynamo import while_tracing

        fields: Any = None
        if isinstance(x, torch.Tensor) and not why_watched():
            while_tracing(_decide_while_tracing)
        return None if fields is None else Plan(*fields)
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return _decide(block, x, keyword, script)
    return checkpoints.repeated(hooks[0], block, _decide, x, keyword, script)
