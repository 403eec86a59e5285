"""What pickles hold in place of our private objects: a call of `cutlass_glu.restore`, with plain data."""

from collections.abc import Callable
from typing import Any

FORMAT = 2
LOADERS: dict[str, Callable[[Any], Any]] = {}  # By kind of object. Each takes what `reduced` was given.


def restore(version: int, kind: str, data: Any) -> Any:
    """For pickle, which calls this to load a patched block or a gate. Programs have no need to."""
    if version != FORMAT or kind not in LOADERS:
        raise ValueError(
            f"the file holds a {kind} in format {version}, and this cutlass_glu reads up to {FORMAT}"
        )
    return LOADERS[kind](data)


restore.__module__ = "cutlass_glu"


def reduced(kind: str, data: Any) -> tuple[Any, ...]:
    """For `__reduce__`."""
    return restore, (FORMAT, kind, data)
