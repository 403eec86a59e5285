"""Linears to which compressed-tensors has given a forward. The library itself is never imported.

A quantised one stays float8 until the model's first call, when a hook widens it. Its forward then rounds x to
float8 and back, and calls `F.linear`. That hook also wraps every other Linear, ready for offloading.
"""

from typing import TYPE_CHECKING, Any

from torch import nn

from .._reading.values import Bound, Held, MissingError
from .._reading.with_torch import home_of
from .._spec.scales import BLOCK
from .._torch import PARAMETERS
from . import accelerate, float8
from .float8 import LibraryWeight
from .weights import OFFLOADED, Finder, NotPlainError, name_of

if TYPE_CHECKING:
    from .tensor_reader import TensorReader

_QUANTISING, _OFFLOADING = "compressed_tensors.quantization.lifecycle.forward", "compressed_tensors.offload"
_DEQUANTISE = "to fuse it in 16 bits, load it with CompressedTensorsConfig(dequantize=True)"
_FLOAT8 = "float", 8, True


def seems_wrapped(module: nn.Module) -> bool:
    """No guard sees this. It only spares each call the tests for accelerate's hooks."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return home_of(function).startswith((_QUANTISING, _OFFLOADING))


def wrapped_forward(reader: "TensorReader", module: Held) -> Held | None:
    """What a call reaches under the wrapper for offloading, and under an idle hook of accelerate's.

    None unless the library has had a hand in that.
    """
    guard, attributes, name = reader.guard, reader.dict_of(module), "forward"
    if not (attributes and reader.has_stock_call(module)):
        return None
    if guard.test(f"'_hf_hook' in {attributes.variable}"):
        is_idle, device = map(guard.constant, (accelerate.has_idle_hook, reader.device()))
        name = "_old_forward" if guard.test(f"{is_idle}({module.variable}, {device})") else name
    method = reader.entry(attributes, name, module.label)
    if isinstance(method, Held):
        reader.type_of(method)  # Only so that this refusal is not shared with a Linear of the library's.
    if not (isinstance(method, Bound) and reader.truth(reader.is_same(method.owner, module))):
        return None
    kind, function, is_own = reader.type_of(module), method.function, False
    if reader.is_written_in(function, _OFFLOADING):
        function = reader.entry(attributes, "_original_forward_func", module.label)
        is_own = reader.truth(reader.is_same(function, reader.member(kind, "forward")))
    return function if is_own or (quantises(reader, function) and kind is nn.Linear) else None


def quantises(reader: "TensorReader", forward: Held | None) -> bool:
    return reader.is_written_in(forward, _QUANTISING)


def parameter(reader: "TensorReader", module: Held, name: str) -> Any:
    """As it is stored, since to ask a cache for it is slow and may copy it. Raises NotPlainError."""
    guard, table = reader.guard, reader.table(module, PARAMETERS)
    if name_of(reader.type_of(table)).startswith(_OFFLOADING):
        places = [guard.equal(f"{table.variable}.{way}_device") for way in ("onload", "offload")]
        if not all(place != "disk" and accelerate.is_there(place, reader.device()) for place in places):
            raise NotPlainError(OFFLOADED)
        table = guard.fetch(f"{table.variable}.offloaded_values", module.label)
    try:
        return reader.entry(table, name, f"{module.label}.{name}")
    except MissingError:
        return None


def _arguments(reader: "TensorReader", scheme: str, part: str) -> tuple[Any, ...] | None:
    """How one kind of tensor is quantised: its number format, whether dynamically, and in what groups."""
    own = reader.guard.fetch(f"{scheme}.{part}", part).variable
    if reader.guard.test(f"{own} is None"):
        return None
    number = f"({own}.type, {own}.num_bits, {own}.symmetric)"
    groups = f"{own}.strategy, {own}.group_size, tuple({own}.block_structure or ())"
    found: tuple[Any, ...] = reader.guard.equal(f"({number}, {own}.dynamic, {groups})")
    return found


def _check_input(inputs: tuple[Any, ...]) -> None:
    number, dynamic, strategy, group_size, _ = inputs
    if dynamic is False:
        raise NotPlainError(f"{float8.STATIC}; {_DEQUANTISE}")
    has_our_groups = strategy in ("token", "tensor") or (strategy, group_size) == ("group", BLOCK)
    if number != _FLOAT8 or not has_our_groups:
        raise NotPlainError(f"rounds x in another way than dynamic FP8; {_DEQUANTISE}")


def examine(reader: "TensorReader", module: Held, find: Finder) -> LibraryWeight | None:
    """For a Linear whose forward `quantises`. None once it has been widened. Raises NotPlainError."""
    guard = reader.guard
    scheme = guard.fetch(f"{module.variable}.quantization_scheme", module.label).variable
    weights, inputs, outputs = (
        _arguments(reader, scheme, part) for part in ("weights", "input_activations", "output_activations")
    )
    status = guard.equal(f"{module.variable}.quantization_status")
    if status not in ("compressed", "decompressed"):
        raise NotPlainError(
            "rounds its weight on each call, as in calibration or training; compress it first"
        )
    if outputs:
        raise NotPlainError(f"rounds its result, which the op does not; {_DEQUANTISE}")
    if inputs:
        _check_input(inputs)
    if status == "decompressed":
        return None
    if not (weights and weights[0] == _FLOAT8):
        raise NotPlainError(f"has compressed weights that are not float8; {_DEQUANTISE}")

    *_, strategy, group_size, structure = weights
    if not inputs:
        raise NotPlainError(f"{float8.WEIGHT_ONLY}; {_DEQUANTISE}")
    if inputs[2] == "group" and strategy != "block":
        raise NotPlainError(f"rounds x more finely than the op; {_DEQUANTISE}")
    row = 1, group_size or reader.attribute(module, "in_features")
    block = () if strategy == "tensor" else structure if strategy == "block" else row
    storage = ("weight",), ("weight_scale",), False
    scaled = float8.examine(reader, find("weight"), find("weight_scale"), block, storage)
    return scaled._replace(has_own_gemm=False)
