"""Buffers with NaN before and after them, so that a stray read spoils a result and a stray write is found."""

import math
import warnings
from contextlib import contextmanager

import torch
from verdicts import expect_no

BAND = 16384  # Bytes.
_ALIGNMENT = 512  # As torch's own.
_FILL = 0xFF  # Such bytes are NaN in every float dtype.
_CHUNK_BYTES = {"cpu": 2**20, "cuda": 2**24}


class Bands:
    """Cuts buffers out of chunks that are full of NaN, so no kernel of torch's comes between two of ours."""

    def __init__(self):
        self._chunk, self._room, self._used, self._bands = None, 0, 0, []

    def empty(self, shape, strides, dtype, device):
        tensor = torch.empty(0, dtype=dtype, device=device)
        if 0 in shape:  # torch may resize it.
            return tensor.set_(tensor.untyped_storage(), 0, shape, strides)
        size = dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
        start = self._used + -self._used % _ALIGNMENT
        if start + size + BAND > self._room or self._chunk.device != tensor.device:
            self._room, start = max(size + 2 * BAND, _CHUNK_BYTES[tensor.device.type]), BAND
            self._chunk = torch.full((self._room,), _FILL, dtype=torch.uint8, device=device)
        self._used = start + size + BAND
        self._bands += self._chunk[start - BAND : start], self._chunk[start + size : self._used]
        # Not a view, which autograd would treat in another way.
        return tensor.set_(self._chunk.untyped_storage(), start // dtype.itemsize, shape, strides)

    def around(self, tensor):
        """A copy, with its whole storage between two bands."""
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        copy = self.empty((size,), (1,), tensor.dtype, tensor.device)
        copy.copy_(tensor.as_strided((size,), (1,), 0))
        offset = copy.storage_offset() + tensor.storage_offset()
        return copy.set_(copy.untyped_storage(), offset, tensor.shape, tensor.stride())

    def take(self):
        """The bands that were made since the last time."""
        bands, self._bands = self._bands, []
        return bands

    @contextmanager
    def allocating(self, device):
        """Stands in for the two ops by which the package allocates, be it from Python or from C++."""

        def empty_strided(shape, strides, dtype=None, device=device, **_):
            return self.empty(shape, strides, dtype or torch.get_default_dtype(), device)

        def new_empty(like, shape, dtype=None, device=None, **_):
            strides = [math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape))]
            return self.empty(shape, strides, dtype or like.dtype, device or like.device)

        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That a kernel is overridden.
                for kernel in (empty_strided, new_empty):
                    library.impl(kernel.__name__, kernel, torch.device(device).type.upper())
            yield


def expect_intact(bands):
    if bands:
        expect_no(torch.cat(bands).amin() != _FILL, "something was written outside a buffer")


@contextmanager
def guard_bands(device):
    """Puts them around each buffer that the package allocates, and checks them all."""
    bands = Bands()
    with bands.allocating(device):
        yield bands
    expect_intact(bands.take())
