"""transformers' float8 modules. transformers itself is never imported."""

import sys

from .._reading.values import Held
from .._reading.with_torch import TorchReader, home_of
from . import float8
from .float8 import LibraryWeight
from .weights import Finder, NotPlainError, is_ordinary, name_of, optional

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


def _require_stock(reader: TorchReader, home: str) -> None:
    names = vars(sys.modules[home])
    for name in filter(names.__contains__, _HELPERS[home]):
        if home_of(reader.guard.same(f"{reader.guard.constant(names)}[{name!r}]")) != home:
            raise NotPlainError(f"calls transformers' {name}, which has been replaced; restore it")


def _block_of(reader: TorchReader, module: Held) -> tuple[int, ...]:
    block: tuple[int, ...] = reader.guard.equal(f"tuple({module.variable}.block_size or ())")
    return block


def examine_linear(
    reader: TorchReader, module: Held, find: Finder, is_gathered: bool
) -> LibraryWeight | None:
    """For one of `LINEARS`. None if it only calls `F.linear`. Raises NotPlainError."""
    weight, is_by_rows = find("weight"), name_of(reader.type_of(module)) == _BY_ROWS
    is_plain = not is_by_rows and isinstance(weight, Held) and is_ordinary(reader, weight, is_gathered)
    if is_plain and reader.guard.same(f"{weight.variable}.dtype").itemsize > 1:
        return None
    if find("activation_scale") is not None:
        raise NotPlainError(_STATIC)
    _require_stock(reader, _COMPRESSED if is_by_rows else HOME)
    block = (1, reader.attribute(module, "in_features")) if is_by_rows else _block_of(reader, module)
    scale = "weight_scale" if is_by_rows else "weight_scale_inv"  # Which multiplies, despite its name.
    return float8.examine(
        reader, weight, find(scale), block, (("weight",), (scale,), is_by_rows), is_gathered
    )


def examine_stack(
    reader: TorchReader, experts: Held, name: str, stack: Held, is_gathered: bool
) -> LibraryWeight:
    """For a weight of `FP8Experts`. Raises NotPlainError."""
    if optional(reader, experts, "activation_scheme") == "static":
        raise NotPlainError(_STATIC)
    _require_stock(reader, HOME)
    scale, block = f"{name}_scale_inv", _block_of(reader, experts)
    storage, is_merged = ((name,), (scale,), False), name != "down_proj"
    return float8.examine(
        reader, stack, optional(reader, experts, scale), block, storage, is_gathered, is_merged
    )
