"""Has the recomputation of a non-reentrant checkpoint repeat what its forward decided.

It must save the very tensors that the forward saved, though a hook or a mode may be active in only one pass.
The two share a `_CheckpointFrame` of torch's, which their hooks for saved tensors have in their closures.
"""

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from .._reading.with_torch import never_compiled
from .fusion import Plan


class _Record:
    def __init__(self) -> None:
        # By the block's id. The reference tells whether that id has since gone to another block.
        self.decisions: dict[int, list[tuple[weakref.ref[nn.Module], Plan | None]]] = defaultdict(list)
        self.repeats: Counter[tuple[Any, int]] = Counter()  # By recomputation and block.


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()  # By frame.


def _captured(function: Any, name: str) -> Any:
    function = inspect.unwrap(function)
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


@never_compiled
def repeated(pack_hook: Any, block: nn.Module, decide: Callable[..., Plan | None], *args: Any) -> Plan | None:
    """`decide(block, *args)`, or in a recomputation what that gave in the forward."""
    owner = getattr(pack_hook, "__qualname__", "").partition(".")[0]
    if owner == "_checkpoint_hook":
        plan, record = decide(block, *args), _records.setdefault(_captured(pack_hook, "frame"), _Record())
        record.decisions[id(block)].append((weakref.ref(block), plan))
        return plan
    if owner != "_recomputation_hook":
        return decide(block, *args)
    record = _records.setdefault(_captured(pack_hook, "target_frame_ref")(), _Record())
    key = _captured(pack_hook, "gid"), id(block)
    record.repeats[key] += 1
    plans = [plan for reference, plan in record.decisions[id(block)] if reference() is block]
    if record.repeats[key] <= len(plans):
        return plans[record.repeats[key] - 1]
    # Either the function makes its blocks anew in each pass, or this one was not patched during the forward.
    has_lost_blocks = any(found[0][0]() is None for found in record.decisions.values() if found)
    return decide(block, *args) if has_lost_blocks else None
