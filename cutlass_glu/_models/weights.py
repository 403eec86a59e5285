"""What the examinations of Linears and of experts share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .._reading.values import Held, MissingError
from .._reading.with_torch import TorchReader
from .._spec.layer import ORDINARY_TYPES, is_dtensor

# Each reason ends with what a user can do about it.
OFFLOADED = "is offloaded; give the model more memory in its device_map or max_memory"

Finder: TypeAlias = Callable[[str], Any]  # Reads a module's tensor of that name, or gives None.


class NotPlainError(Exception):
    """Calling the module may do more than the op would. The text goes on from the module's name."""


def name_of(kind: type) -> str:
    """How we know another library's class without importing it."""
    return f"{kind.__module__}.{kind.__name__}"


def optional(reader: TorchReader, owner: Held, name: str) -> Any:
    """An attribute, or None if there is none."""
    try:
        return reader.attribute(owner, name)
    except MissingError:
        return None


def is_ordinary(reader: TorchReader, tensor: Held, takes_dtensors: bool = False) -> bool:
    is_known = reader.type_of(tensor) in ORDINARY_TYPES or (takes_dtensors and is_dtensor(tensor.value))
    return is_known and reader.guard.same(f"{tensor.variable}.layout") is torch.strided
