"""Three ways to give each row its own expert's weight with torch's GEMMs, and the choice among them.

A *spare* row has no expert. It may hold anything, until `cleared` makes it zero.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._spec.layer import Layer
from .._torch import is_transforming
from .float8 import Scaled, linear
from .library import describe_gpu, native
from .padding import ALIGNMENT

_MAX_GROUPS = 1023  # Of `F.grouped_mm`.
_GATHERED_BYTES = 2**29  # The most that `Gathered` copies at once, unless one expert is larger.
# Estimates of what a loop costs the host: for each expert, and for the lead that a wait gives up.
_MICROSECONDS_PER_EXPERT, _MICROSECONDS_PER_WAIT = 30, 800


def is_followed(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def experts_of_rows(ends: Tensor, rows: int) -> Tensor:
    """E for a spare row."""
    return torch.searchsorted(ends, torch.arange(rows, dtype=ends.dtype, device=ends.device), right=True)


class Loop:
    """For sorted rows: one GEMM for each expert that has any. It waits for the device, to learn which."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        bounds = [0, *ends.tolist()]
        counts = {e: bounds[e + 1] - bounds[e] for e in range(len(ends)) if bounds[e + 1] > bounds[e]}
        self._counts = counts or {0: 0}  # An empty product gives the weights zero gradients, and not None.
        self._experts, self._spare = len(ends), rows - bounds[-1]

    def _parts(self, rows: Tensor) -> Iterator[tuple[int, Tensor]]:
        return zip(self._counts, rows.split([*self._counts.values(), self._spare]), strict=False)

    @staticmethod
    def _by_expert(tensor: Tensor | Scaled) -> Any:
        if isinstance(tensor, Scaled):
            return tensor
        if tensor.shape[0] == 0:
            return [tensor.sum(0)]
        # The backward of each index would make a gradient of the whole tensor's size.
        return tensor.unbind() if is_followed(tensor) else tensor

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # oneDNN's bfloat16 GEMM may read past a row's end, so that NaN or infinity there spoils the row.
        out = self._products(rows.contiguous() if rows.is_cpu else rows, weight, bias)
        if out.is_cpu and out.dtype == torch.bfloat16 and not is_transforming():
            is_finite = rows.isfinite().all(1, keepdim=True)
            if not is_finite.all():
                return self._products(rows.where(is_finite, 0), weight, bias).where(is_finite, out)
        return out

    def _products(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weights, biases = self._by_expert(weight), None if bias is None else self._by_expert(bias)
        parts = [
            linear(own, weights[e], None if biases is None else biases[e]) for e, own in self._parts(rows)
        ]
        return torch.cat([*parts, parts[0].new_zeros(self._spare, parts[0].shape[1])])

    def _for_each(self, rows: Tensor, *shape: int) -> tuple[Tensor, Iterator[tuple[Tensor, Tensor]]]:
        """A result for all experts, and for each that has rows, its part of that and of them."""
        is_full = len(self._counts) == self._experts and self._spare < len(rows)
        out = (rows.new_empty if is_full else rows.new_zeros)(self._experts, *shape)
        return out, ((out[e], own) for e, own in self._parts(rows) if len(own))

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its rows."""
        out, parts = self._for_each(left, left.shape[1], right.shape[1])
        for (target, own), (_, other) in zip(parts, self._parts(right), strict=False):
            torch.mm(own.T, other, out=target)
        return out

    def sums(self, rows: Tensor) -> Tensor:
        out, parts = self._for_each(rows, rows.shape[1])
        for target, own in parts:
            torch.sum(own, 0, out=target)
        return out

    def cleared(self, rows: Tensor) -> Tensor:
        return rows


class Grouped:
    """For sorted rows: `F.grouped_mm`, which neither reads nor writes a spare row."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        self._ends, self._rows = ends.int(), rows

    @cached_property
    def _experts(self) -> Tensor:
        return experts_of_rows(self._ends, self._rows)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = F.grouped_mm(_aligned(rows), weight.mT, offs=self._ends)
        return out if bias is None else out.add_(F.pad(bias, (0, 0, 0, 1))[self._experts])

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return F.grouped_mm(_plain(left).T, _plain(right), offs=self._ends)

    def sums(self, rows: Tensor) -> Tensor:
        """By a GEMM, since adding by index takes atomics."""
        if not _has_grouped_kernel(rows):  # cuBLAS may add float16 in float16, and is too rough for float32.
            return Loop(self._ends, self._rows).sums(rows)
        return self.outer(rows, rows.new_ones(len(rows), ALIGNMENT))[..., 0]

    def cleared(self, rows: Tensor) -> Tensor:
        if not _has_grouped_kernel(rows) and self._ends[-1].item() == self._rows:  # It waits in any case.
            return rows
        return rows.where((self._experts < len(self._ends))[:, None], 0)


class Gathered:
    """For rows in any order: a copy of the weight for each. It never waits, and gives no gradients."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        self._experts = ids.clamp(0, experts - 1)
        self._is_spare = (self._experts != ids)[:, None]

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        def product(part: Tensor, ids: Tensor) -> Tensor:
            factors = part[:, None], weight[ids].mT
            return (torch.bmm(*factors) if bias is None else torch.baddbmm(bias[ids, None], *factors))[:, 0]

        step = max(1, _GATHERED_BYTES // max(1, weight.nbytes // len(weight)))
        if len(rows) <= step:
            return product(rows, self._experts)
        return torch.cat([*map(product, rows.split(step), self._experts.split(step))])

    def cleared(self, rows: Tensor) -> Tensor:
        return rows.masked_fill(self._is_spare, 0)


Groups = Loop | Grouped | Gathered


def _has_aligned_rows(tensor: Tensor) -> bool:
    *others, last = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride and stride % ALIGNMENT == 0 for stride in others)
    return is_aligned and last == 1 and others[-1] >= tensor.shape[-1]


def _aligned(rows: Tensor) -> Tensor:
    return rows if _has_aligned_rows(rows) else rows.clone(memory_format=torch.contiguous_format)


def _plain(rows: Tensor) -> Tensor:
    """Where it sums over rows, `F.grouped_mm` refuses other strides, some by an assertion on the GPU."""
    is_plain = rows.stride() == (rows.shape[1], 1) and rows.data_ptr() % 16 == 0
    return rows if is_plain else rows.clone(memory_format=torch.contiguous_format)


def _has_grouped_kernel(x: Tensor) -> bool:
    """Without one, `F.grouped_mm` is a loop in C++ over all experts, with or without rows."""
    return (
        x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    )


def can_group(weight: Tensor) -> bool:
    """Whether `F.grouped_mm` takes it as it lies, in the forward and in the backward."""
    has_whole_units = all(size and size % ALIGNMENT == 0 for size in weight.shape[1:])
    return has_whole_units and (_has_aligned_rows(weight) or _has_aligned_rows(weight.mT))


def fits_grouped(layer: Layer, rows: int) -> bool:
    return (
        layer.x.dtype != torch.float64
        and 0 < rows < 2**31
        and 0 < layer.w.shape[0] <= _MAX_GROUPS
        and all(weight is None or can_group(weight) for weight in (layer.w, layer.v, layer.down))
    )


def _gains_from_copies(layer: Layer, rows: int) -> bool:
    """A copy reads and writes, so a GEMM on few rows takes half its time."""
    if isinstance(gpu := describe_gpu(layer.x.get_device()), str):
        return False
    experts = layer.w.shape[0]
    halves = sum(weight.nbytes for weight in (layer.w, layer.v, layer.down) if weight is not None) // 2
    chosen = min(rows, experts)
    of_rows, of_chosen = (native.copy_microseconds(halves // experts * n, False, gpu) for n in (rows, chosen))
    return 1.5 * of_rows <= 0.5 * of_chosen + chosen * _MICROSECONDS_PER_EXPERT + _MICROSECONDS_PER_WAIT


def choose(layer: Layer, rows: int, trains: bool, may_group: bool) -> type[Groups]:
    x, experts = layer.x, layer.w.shape[0]
    if not x.is_cuda or experts == 0:
        return Loop
    if layer.scales():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph cannot hold the fallback or the gradients of float8 experts, for which the "
                "host must wait; it can hold their forward on a Hopper GPU"
            )
        return Loop
    may_group = may_group and not torch.version.hip and fits_grouped(layer, rows)
    if may_group and _has_grouped_kernel(x):
        return Grouped
    is_captured = torch.cuda.is_current_stream_capturing()
    if not trains and (is_captured or _gains_from_copies(layer, rows)):
        return Gathered
    if is_captured:
        raise RuntimeError(
            "a CUDA graph cannot hold the gradients of these experts, for which the host must wait; it needs "
            "bfloat16, a Hopper or data-centre Blackwell GPU, and sizes that are multiples of 8"
        )
    is_quicker = (trains or rows >= experts) and torch.cuda.get_device_capability(x.device)[0] >= 8
    return Grouped if may_group and is_quicker else Loop
