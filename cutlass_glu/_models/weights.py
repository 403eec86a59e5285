"""What the examinations of Linears and of experts share."""

import torch

from .._reading.values import Held
from .._reading.with_torch import TorchReader
from .._spec.layer import ORDINARY_TYPES, is_dtensor

# Each reason ends with what a user can do about it.
OFFLOADED = "is offloaded; give the model more memory in its device_map or max_memory"


class NotPlainError(Exception):
    """Calling the module may do more than the op would. The text goes on from the module's name."""


def name_of(kind: type) -> str:
    """How we know another library's class without importing it."""
    return f"{kind.__module__}.{kind.__name__}"


def is_ordinary(reader: TorchReader, tensor: Held, takes_dtensors: bool = False) -> bool:
    is_known = reader.type_of(tensor) in ORDINARY_TYPES or (takes_dtensors and is_dtensor(tensor.value))
    return is_known and reader.guard.same(f"{tensor.variable}.layout") is torch.strided
