"""Buffers with NaN before and after them, so that a stray read spoils a result and a stray write is found."""

from contextlib import contextmanager
from unittest import mock

import torch

BAND = 4096  # Elements; keeps each buffer's alignment.


class Bands:
    def __init__(self):
        self.frames = []

    def around(self, tensor, fill=False):
        """A copy, with its whole storage between two bands. With `fill`, its values are NaN too."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        frame = tensor.new_full((size + 2 * BAND,), torch.nan)
        if not fill:
            frame[BAND:-BAND] = tensor.as_strided((size,), (1,), 0)
        self.frames.append(frame)
        # Not a view, which autograd would treat in another way.
        return frame.new_zeros(0).set_(
            frame.untyped_storage(), BAND + tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def are_intact(self):
        return all(frame[:BAND].isnan().all() and frame[-BAND:].isnan().all() for frame in self.frames)


@contextmanager
def guard_bands():
    """Also puts them around each buffer that the package allocates from Python, and checks them all."""
    bands = Bands()

    def guarded(allocate):
        return lambda *args, **kwargs: bands.around(allocate(*args, **kwargs), fill=True)

    allocators = {name: guarded(getattr(torch.Tensor, name)) for name in ("new_empty", "new_empty_strided")}
    with mock.patch.multiple(torch.Tensor, **allocators):
        yield bands
    assert bands.are_intact(), "something was written outside a buffer"
