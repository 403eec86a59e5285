"""transformers' float8 modules. transformers itself is never imported."""

import sys
from typing import Any

import torch

from .._reading.values import Held, MissingError
from .._reading.with_torch import TorchReader, home_of
from . import float8
from .float8 import Scaled
from .weights import NotPlainError, is_ordinary, name_of

HOME, _COMPRESSED = (
    "transformers.integrations.finegrained_fp8",
    "transformers.integrations.compressed_tensors",
)
_BY_BLOCKS, _BY_ROWS = f"{HOME}.FP8Linear", f"{_COMPRESSED}.CompressedTensorsFP8Linear"
LINEARS = _BY_BLOCKS, _BY_ROWS
# Those that the flags and `_apply_gate` define.
IMPLEMENTATIONS = tuple(f"fp8_{name}_experts_forward" for name in ("auto", "batched_mm", "grouped_mm"))
# What a module's call goes through on its way to a GEMM. Some releases lack some of these.
_HELPERS = {
    HOME: ("fp8_linear", "finegrained_fp8_linear", "fp8_grouped_matmul", *IMPLEMENTATIONS[1:]),
    _COMPRESSED: ("quantize_fp8_per_row", "_scaled_mm_rowwise"),
}
_STATIC = f'{float8.STATIC}; set activation_scheme to "dynamic" in its quantization_config'


def is_experts(kind: type) -> bool:
    return any(name_of(base) == f"{HOME}.FP8Experts" for base in kind.__mro__)


def _setting(reader: TorchReader, module: Held, name: str) -> Any:
    try:
        return reader.attribute(module, name)
    except MissingError:
        return None


def _require_stock(reader: TorchReader, home: str) -> None:
    names = vars(sys.modules[home])
    for name in filter(names.__contains__, _HELPERS[home]):
        if home_of(reader.guard.same(f"{reader.guard.constant(names)}[{name!r}]")) != home:
            raise NotPlainError(f"calls transformers' {name}, which has been replaced; restore it")


def _finegrained(
    reader: TorchReader, module: Held, data: Any, names: tuple[str, str], is_gathered: bool, is_merged: bool
) -> Scaled:
    _require_stock(reader, HOME)
    block = reader.guard.equal(f"tuple({module.variable}.block_size or ())")
    scale, storage = _setting(reader, module, names[1]), (names[:1], names[1:], False)  # It multiplies.
    return float8.examine(reader, data, scale, block, storage, is_gathered, is_merged)


def examine_linear(reader: TorchReader, module: Held, weight: Any, is_gathered: bool) -> Scaled | None:
    """For one of `LINEARS`. None if it only calls `F.linear`. Raises NotPlainError."""
    if name_of(reader.type_of(module)) == _BY_ROWS:
        _require_stock(reader, _COMPRESSED)
        scale, storage = _setting(reader, module, "weight_scale"), (("weight",), ("weight_scale",), True)
        row = 1, reader.attribute(module, "in_features")
        return float8.examine(reader, weight, scale, row, storage, is_gathered)
    if isinstance(weight, Held) and is_ordinary(reader, weight, is_gathered):
        dtype: torch.dtype = reader.guard.same(f"{weight.variable}.dtype")
        if dtype.itemsize > 1:
            return None
    if _setting(reader, module, "activation_scale") is not None:
        raise NotPlainError(_STATIC)
    return _finegrained(reader, module, weight, ("weight", "weight_scale_inv"), is_gathered, is_merged=False)


def examine_stack(reader: TorchReader, experts: Held, name: str, stack: Held, is_gathered: bool) -> Scaled:
    """For a weight of `FP8Experts`. Raises NotPlainError."""
    if _setting(reader, experts, "activation_scheme") == "static":
        raise NotPlainError(_STATIC)
    return _finegrained(reader, experts, stack, (name, f"{name}_scale_inv"), is_gathered, name != "down_proj")
