"""Linears to which compressed-tensors has given a forward. The library itself is never imported.

Their weights stay float8 until the model's first call. A hook then widens them, and moves them into a cache
for offloading. From then on that forward rounds x to float8 and back, and calls `F.linear`.
"""

from typing import TYPE_CHECKING, Any

from .._reading.values import Bound, Held
from .._spec.float8 import BLOCK
from .._torch import PARAMETERS
from . import accelerate, float8
from .float8 import Scaled
from .weights import OFFLOADED, NotPlainError, name_of

if TYPE_CHECKING:
    from .tensor_reader import TensorReader

_QUANTISING, _OFFLOADING = "compressed_tensors.quantization.lifecycle.forward", "compressed_tensors.offload"
_DEQUANTISE = "to fuse it in 16 bits, load it with CompressedTensorsConfig(dequantize=True)"
_FLOAT8 = "float", 8, True


def has_its_forward(reader: "TensorReader", module: Held) -> bool:
    """Perhaps under a hook of accelerate's that has nothing to do."""
    guard, attributes, name = reader.guard, reader.dict_of(module), "forward"
    assert attributes is not None
    if not all(guard.test(f"{key!r} in {attributes.variable}") for key in ("quantization_scheme", name)):
        return False
    if guard.test(f"'_hf_hook' in {attributes.variable}"):
        is_idle, device = map(guard.constant, (accelerate.has_idle_hook, reader.device()))
        name = "_old_forward" if guard.test(f"{is_idle}({module.variable}, {device})") else name
    method = reader.entry(attributes, name, module.label)
    if not (isinstance(method, Bound) and reader.truth(reader.is_same(method.owner, module))):
        return False
    function = method.function
    if reader.is_written_in(function, _OFFLOADING):
        function = reader.entry(attributes, "_original_forward_func", module.label)
    return reader.is_written_in(function, _QUANTISING) and reader.has_stock_call(module)


def _parameters(reader: "TensorReader", module: Held) -> Held:
    """As they are stored, since to ask a cache for one may copy it."""
    guard, table = reader.guard, reader.table(module, PARAMETERS)
    if not name_of(reader.type_of(table)).startswith(_OFFLOADING):
        return table
    stored, device = guard.fetch(f"{table.variable}.offloaded_values", module.label), reader.device()
    places = (guard.equal(f"{table.variable}.{name}_device") for name in ("onload", "offload"))
    if not all(place != "disk" and accelerate.is_there(place, device) for place in places):
        raise NotPlainError(OFFLOADED)
    return stored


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
    if number != _FLOAT8 or not (
        strategy in ("token", "tensor") or (strategy, group_size) == ("group", BLOCK)
    ):
        raise NotPlainError(f"rounds x in another way than dynamic FP8; {_DEQUANTISE}")


def examine(reader: "TensorReader", module: Held) -> tuple[Any, Any, Scaled | None]:
    """Its weight and its bias, and that weight again while it is float8. Raises NotPlainError."""
    guard, parameters = reader.guard, _parameters(reader, module)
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
    if status == "compressed" and not (weights and weights[0] == _FLOAT8):
        raise NotPlainError(f"has compressed weights that are not float8; {_DEQUANTISE}")
    weight, bias = (reader.entry(parameters, name, module.label) for name in ("weight", "bias"))
    if status == "decompressed" or not weights:
        return weight, bias, None

    *_, strategy, group_size, structure = weights
    if not inputs:
        raise NotPlainError(f"{float8.WEIGHT_ONLY}; {_DEQUANTISE}")
    if inputs[2] == "group" and strategy != "block":
        raise NotPlainError(f"rounds x more finely than the op; {_DEQUANTISE}")
    row = 1, group_size or reader.attribute(module, "in_features")
    block = () if strategy == "tensor" else structure if strategy == "block" else row
    scale, storage = (
        reader.entry(parameters, "weight_scale", module.label),
        (("weight",), ("weight_scale",), False),
    )
    return weight, bias, float8.examine(reader, weight, scale, block, storage)._replace(has_own_gemm=False)
