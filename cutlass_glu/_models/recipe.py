"""What a patched block remembers of its trace."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .probe import Form
from .shadows import Path


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


@dataclass(frozen=True)
class Recipe:
    """What a block computes. Children go by name, so a copy of the block can use the same recipe."""

    projections: tuple[str, ...]  # In the order of their calls.
    form: Form
    tail: tuple[str, ...]  # Called in turn on y.
    inlined: tuple[tuple[str, type[nn.Module]], ...] = ()  # Replaced by the op, as the activation is.
    settings: tuple[tuple[Path, Any], ...] = ()  # What else the forward read, as it was then.
    # Where all this was seen to hold.
    ranks: tuple[int, ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()
    autocast_dtypes: tuple[torch.dtype, ...] = ()

    def __deepcopy__(self, _: object) -> "Recipe":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A forward that pickle cannot find by name becomes None, so that the loaded block runs unfused."""
        settings = tuple(
            (path, None if path[-1] == "forward" and not _can_pickle(value) else value)
            for path, value in self.settings
        )
        return vars(self) | {"settings": settings}
