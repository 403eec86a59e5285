"""Finds the *misfits*: those of a layer's tensors that the kernels cannot read where they lie."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._codegen.tiles import Pass
from .._spec.layer import Layer
from .._spec.scales import SCALES
from .library import LAYOUT_INDICES, native
from .padding import ALIGNMENT, aligned_copy

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)  # That kernels read.


def is_loadable(tensor: Tensor) -> bool:
    return native.is_loadable(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize)


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1


def _as_cast(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors, with the strides that autocast will give them."""
    scales = layer.scales()
    return {
        name: given
        if given.dtype == dtype or name in scales
        else torch.empty_like(given, dtype=dtype, device="meta")
        for name, given in layer.tensors().items()
    }


def _misfit_scales(layer: Layer) -> dict[str, Tensor]:
    return {SCALES[name]: scale for name, scale in layer.scales().items() if scale.dtype not in _SCALE_DTYPES}


def dense_misfits(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    ours = layer._replace(down=None, down_bias=None) if layer.down_scale is None else layer
    return _misfit_scales(layer) | {
        name: tensor
        for name, tensor in _as_cast(ours, dtype).items()
        if not (tensor.is_contiguous() if name in ("b", "c", "down_bias") else is_loadable(tensor))
    }


def can_be_gathered(x: Tensor) -> bool:
    stride = next((x.stride(dim) for dim in reversed(range(x.dim() - 1)) if x.shape[dim] > 1), 0)
    span = 2 * ((math.prod(x.shape[:-1]) - 1) * stride + x.shape[-1])
    return is_loadable(x) and span <= native.MAX_GATHERED_BYTES


def expert_passes(layer: Layer, dtype: torch.dtype) -> tuple[list[Pass], dict[str, Tensor]]:
    """The pass of each GEMM, which goes by how its weights are stored; and the tensors that need a copy."""
    tensors, misfits, orders = _as_cast(layer, dtype), _misfit_scales(layer), {}
    for name in ("w", "v", "down"):
        if (weight := tensors.get(name)) is not None:
            layout = LAYOUT_INDICES[layer.layout if name == "w" else None]
            orders[name] = native.expert_order(
                weight.data_ptr(), weight.shape, weight.stride(), layout, weight.itemsize
            )
    if orders["w"] != orders.get("v", orders["w"]):  # One kernel reads both, and a copy is never by K.
        orders |= {name: None for name in ("w", "v") if orders[name]}
    for name, tensor in tensors.items():
        if name == "x":
            fits = can_be_gathered(tensor)
        else:
            fits = orders[name] is not None if name in orders else tensor.is_contiguous()
        if not fits:
            misfits[name] = tensor
    up = Pass.EXPERT_UP_BY_K if orders["w"] else Pass.EXPERT_UP
    down = Pass.EXPERT_DOWN_BY_K if orders.get("down") else Pass.EXPERT_DOWN
    return [up, down] if "down" in orders else [up], misfits


def is_slow_for_cublas(matrix: Tensor, k: int) -> bool:
    """It reads a transposed matrix at full speed, and torch copies for it what has no even rows."""
    matrix = matrix.mT if _is_transposed(matrix) else matrix
    is_aligned = is_loadable(matrix) if matrix.stride(-1) == 1 else k % ALIGNMENT == 0
    return (matrix.dim() <= 2 or matrix.is_contiguous()) and not is_aligned


def copy_microseconds(misfits: dict[str, Tensor], device: "native.Device") -> float:
    return sum(native.copy_microseconds(t.numel(), _is_transposed(t), device) for t in misfits.values())


def with_copies(layer: Layer, names: Iterable[str]) -> Layer:
    """The named misfits are replaced by copies that the kernels can read."""
    copy = dict.fromkeys(SCALES.values(), Tensor.float)
    return layer._replace(**{name: copy.get(name, aligned_copy)(getattr(layer, name)) for name in names})
