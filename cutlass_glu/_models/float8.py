"""When the op may take a library's float8 weight, and how a call gets that weight.

The op rounds x to e4m3 by rows, or by 128 columns beside block scales. A library's recipe must round as much.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .._engine.library import describe_gpu, native
from .._reading.values import Held
from .._reading.with_torch import TorchReader
from .._spec.float8 import Float8Weight
from .._spec.layer import DTYPES
from .._spec.scales import BLOCK
from .weights import NotPlainError, is_ordinary

E4M3, HALVES = torch.float8_e4m3fn, (torch.bfloat16, torch.float16)
_HOPPER = 90

_UNQUANTISED = "load the model unquantised to fuse it in 16 bits"
ADAPTED = "has LoRA adapters, which no kernel takes beside float8; merge them, or adapt other modules"
WEIGHT_ONLY = "has float8 weights but leaves x as it is, and the op would round x"
STATIC = "has a static scale for x, and the op finds one on each call"

# The attributes that lead from a module to the data and to the scale, and whether that is stored transposed.
Storage: TypeAlias = tuple[tuple[str, ...], tuple[str, ...], bool]


class LibraryWeight(NamedTuple):
    """What the reader has learnt of a library's float8 weight."""

    storage: Storage
    expression: str  # The guard's, for its `Float8Weight`.
    shape: tuple[int, ...]
    has_blocks: bool
    x_dtypes: tuple[torch.dtype, ...] = HALVES  # Those for which its library's result has x's dtype.
    has_own_gemm: bool = True  # Whether its library multiplies in float8.


def _scale_shapes(shape: tuple[int, ...], block: tuple[int, ...], is_merged: bool) -> list[tuple[int, ...]]:
    """Those that a scale may have. There are none for a `block` that the op lacks."""
    *experts, rows, columns = shape
    if block == (BLOCK, BLOCK):
        return [(*experts, -(-rows // BLOCK), -(-columns // BLOCK))]
    if block == (1, columns):
        return [(*experts, rows, 1)]
    if block not in ((), (rows, columns)):
        return []
    return [(*experts, 1, 1), *[(*experts, 2, 1)] * is_merged] if experts else [(), (1,), (1, 1)]


def examine(
    reader: TorchReader,
    data: Any,
    scale: Any,
    block: tuple[int, ...],
    storage: Storage,
    takes_dtensors: bool = False,
    is_merged: bool = False,
) -> LibraryWeight:
    """`block` is the rows and columns that share a scale, or empty for all. Raises NotPlainError."""
    guard, is_transposed = reader.guard, storage[2]
    if not all(isinstance(one, Held) and is_ordinary(reader, one, takes_dtensors) for one in (data, scale)):
        raise NotPlainError(f"has a weight or a scale that is sharded or otherwise special; {_UNQUANTISED}")
    if (dtype := guard.same(f"{data.variable}.dtype")) is not E4M3:
        stored = f"{dtype} weights" if dtype.is_floating_point else "packed weights, such as FP4"
        raise NotPlainError(f"has {stored}, and the op takes {E4M3}; {_UNQUANTISED}")
    shape, found = reader.shape_of(data), reader.shape_of(scale)
    if len(shape) < 2 or not (expected := _scale_shapes(shape, block, is_merged)):
        raise NotPlainError(
            f"has a scale for each {' x '.join(map(str, block))} weights, and the op takes one for each "
            f"tensor, row or {BLOCK} x {BLOCK} block; {_UNQUANTISED}"
        )
    is_float = guard.same(f"{scale.variable}.dtype").is_floating_point
    if not is_float or (found[::-1] if is_transposed else found) not in expected:
        raise NotPlainError(
            f"has scales of {[*found]} that do not fit its weight's {[*shape]}; {_UNQUANTISED}"
        )
    expression = f"{guard.constant(Float8Weight)}({data.variable}, {scale.variable}{'.mT' * is_transposed})"
    return LibraryWeight(storage, expression, shape, block == (BLOCK, BLOCK))


def check_layout(weight: LibraryWeight, layout: str | None) -> None:
    """Raises NotPlainError for a merged weight whose block scales the op could misread."""
    rows, columns = weight.shape[-2:]
    looks_like_branches = layout == "interleaved" and rows == 2 * BLOCK and columns <= BLOCK
    if layout and weight.has_blocks and (rows % (2 * BLOCK) or looks_like_branches):
        raise NotPlainError(
            f"merges two branches of {rows // 2} rows, which share blocks of scales; "
            f"quantise it by rows, or {_UNQUANTISED}"
        )


def _has_fast_path(device: torch.device) -> bool:
    if device.type != "cuda":
        return device.type in ("cpu", "meta")
    gpu = describe_gpu(device.index)
    is_hopper = not isinstance(gpu, str) and gpu.capability == _HOPPER
    return is_hopper and any(name.startswith(f"sm{_HOPPER}") for name in native.KERNELS)


def check_input(weight: LibraryWeight, dtype: torch.dtype | None, device: torch.device) -> None:
    """`dtype` is x's, or None if a child has made x. Raises NotPlainError."""
    if dtype is None:
        raise NotPlainError(
            "has float8 weights, and takes an x of unknown dtype from another step; "
            "to fuse it, move that step out of the block"
        )
    if dtype not in weight.x_dtypes:
        raise NotPlainError(
            f"has float8 weights and is given an x of {dtype}; load the model with dtype={weight.x_dtypes[0]}"
        )
    if weight.has_own_gemm and not _has_fast_path(device):
        raise NotPlainError(
            f"has float8 weights on {device}, where our fallback is slower than its library's own GEMM; "
            "to fuse it, use a GPU of compute capability 9.0, and a build with kernels for that"
        )


def weight_in(module: nn.Module, storage: Storage) -> Float8Weight:
    """As `LibraryWeight.expression` gives it."""
    data: Any = module
    scale: Any = module
    for name in storage[0]:
        data = getattr(data, name)
    for name in storage[1]:
        scale = getattr(scale, name)
    return Float8Weight(data, scale.mT if storage[2] else scale)


def activation_dtype(model: nn.Module) -> torch.dtype:
    """A float8 weight does not tell x's dtype. The model's first other weight does, such as its embedding."""
    others = (one.dtype for name, one in model.named_parameters() if "scale" not in name.rpartition(".")[2])
    return next((dtype for dtype in others if dtype in DTYPES), HALVES[0])
