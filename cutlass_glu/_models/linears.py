"""Finds out whether the op may stand in for a module, and guards the answer."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._reading.values import Held
from .._reading.with_torch import TorchReader
from .._spec.layer import DTYPES
from .._torch import CHILDREN, LINEAR
from . import accelerate, float8_compressed, float8_torchao, float8_transformers
from .float8 import LibraryWeight
from .weights import OFFLOADED, Finder, NotPlainError, is_ordinary, name_of, optional

if TYPE_CHECKING:
    from .tensor_reader import TensorReader

# Each reason ends with what a user can do about it.
HOOKED = "has a hook, or a forward of its own; remove that, or move it to the block"
REPLACED_FORWARD = "is of a class whose forward has been replaced; restore it"
_UNDER_DIFFUSERS = (
    "has a hook of diffusers', for layerwise casting or offloading; leave this block out of that"
)
_UNQUANTISED = "load the model unquantised, or leave these Linears out of what replaces them"
_OTHER_RECIPES = {
    "transformers.integrations.fbgemm_fp8.FbgemmFp8Linear": (
        "bounds the largest value of x as fbgemm does, and the op does not; "
        "quantise the model with FineGrainedFP8Config or torchao instead"
    ),
    "torchao.float8.float8_linear.Float8Linear": (
        "trains its weight through float8, and the op gives such a weight no gradient; "
        "leave it out of convert_to_float8_training"
    ),
    "peft.tuners.lora.torchao.TorchaoLoraLinear": (
        "has LoRA adapters, which no kernel takes beside a quantised weight; "
        "merge them, or adapt other modules"
    ),
}


class Linear(NamedTuple):
    out_features: int
    dtypes: frozenset[torch.dtype]  # Of the bias, and of the weight unless that is float8.
    variables: tuple[str, str] = ("None", "None")  # The guard's, for those two.
    adapters: tuple[str, ...] | None = None  # The active ones, of a LoRA layer.
    # Each adapter's dtype, or None if its lora_A must be called.
    joinable: frozenset[torch.dtype | None] = frozenset()
    scaled: LibraryWeight | None = None  # The weight, if it is float8.

    def has_bias(self) -> bool:
        return self.variables[1] != "None"


def looks_linear(module: object) -> bool:
    return isinstance(module, nn.Module) and all(
        type(vars(module).get(name)) is int for name in ("in_features", "out_features")
    )


def linears_in(module: nn.Module) -> Iterator[nn.Module]:
    if looks_linear(module):
        yield module
    else:
        yield from (
            one
            for child in getattr(module, CHILDREN).values()
            if child is not None
            for one in linears_in(child)
        )


def wraps_one_linear(module: nn.Module) -> bool:
    return not looks_linear(module) and len([*islice(linears_in(module), 2)]) == 1


def is_lora(kind: type) -> bool:
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def own_linears(block: nn.Module, unwraps: bool = False) -> list[nn.Module]:
    children = [] if is_lora(type(block)) else [*getattr(block, CHILDREN).values()]
    children += [item for child in children if type(child) is nn.ModuleList for item in child]
    children = [child for child in children if child is not None]
    wrapped = [next(linears_in(child)) for child in children if unwraps and wraps_one_linear(child)]
    return [*filter(looks_linear, children), *wrapped]


def is_shaped_like_a_glu(block: nn.Module) -> bool:
    """For a forward whose gate could not be read."""
    sizes = [(vars(linear)["in_features"], vars(linear)["out_features"]) for linear in own_linears(block)]
    return any(
        sorted(sizes) in (sorted([(k, n), (k, n), (n, k)]), sorted([(k, 2 * n), (n, k)]))
        for n, k in sizes
        if n != k
    )


def _why_hooked(module: nn.Module) -> str:
    if accelerate.is_offloaded(module):
        return OFFLOADED
    return _UNDER_DIFFUSERS if "_diffusers_hook" in vars(module) else HOOKED


def why_hooked(reader: TorchReader, module: Held) -> str:
    reason: str = reader.guard.equal(f"{reader.guard.constant(_why_hooked)}({module.variable})")
    return reason


def _is_known(kind: type) -> bool:
    return kind is nn.Linear or name_of(kind) in float8_transformers.LINEARS


def _float8_weight(
    reader: "TensorReader", module: Held, find: Finder, takes_dtensors: bool
) -> LibraryWeight | None:
    if reader.type_of(module) is not nn.Linear:
        return float8_transformers.examine_linear(reader, module, find, takes_dtensors)
    is_torchaos = float8_torchao.is_float8(reader, weight := find("weight"))
    return float8_torchao.examine(reader, weight, "weight") if is_torchaos else None


def examine_unhooked(reader: "TensorReader", module: Held, takes_dtensors: bool) -> Linear:
    """All but its hooks."""
    if not _is_known(kind := reader.type_of(module)):
        name = name_of(kind)
        raise NotPlainError(_OTHER_RECIPES.get(name, f"is a {name}, not a plain Linear; {_UNQUANTISED}"))
    wrapped, is_rerouted = None, float8_compressed.seems_wrapped(module.value) or reader.is_rerouted(module)
    if is_rerouted and not (wrapped := float8_compressed.wrapped_forward(reader, module)):
        raise NotPlainError(why_hooked(reader, module))
    if not reader.has_stock_forward(module):
        raise NotPlainError(REPLACED_FORWARD)
    guard = reader.guard
    if not guard.test(f"{guard.constant(vars(F))}['linear'] is {guard.constant(LINEAR)}"):
        raise NotPlainError("calls an F.linear that has been replaced; restore it")

    find = partial(float8_compressed.parameter if wrapped else optional, reader, module)
    if float8_compressed.quantises(reader, wrapped):
        scaled = float8_compressed.examine(reader, module, find)
    else:
        scaled = _float8_weight(reader, module, find, takes_dtensors)
    weight, bias = find("weight"), find("bias")
    tensors = [weight] * (scaled is None) + [bias] * (bias is not None)
    if all(isinstance(tensor, Held) and is_ordinary(reader, tensor, takes_dtensors) for tensor in tensors):
        dtypes = frozenset(guard.same(f"{tensor.variable}.dtype") for tensor in tensors)
        shape = scaled.shape if scaled else reader.shape_of(weight)
        if dtypes <= {*DTYPES} and len(shape) == 2 and (bias is None or reader.shape_of(bias) == shape[:1]):
            variables = (
                scaled.expression if scaled else weight.variable,
                "None" if bias is None else bias.variable,
            )
            return Linear(shape[0], dtypes, variables, scaled=scaled)
    raise NotPlainError(f"has a quantised or otherwise special weight; {_UNQUANTISED}")


def examine(reader: "TensorReader", module: Held, takes_dtensors: bool = False) -> Linear:
    """Raises NotPlainError."""
    if _is_known(reader.type_of(module)) and reader.has_hooks(module):
        raise NotPlainError(HOOKED)
    return examine_unhooked(reader, module, takes_dtensors)


def child_at(module: Any, path: Sequence[str]) -> Any:
    for name in path:
        module = getattr(module, CHILDREN)[name]
    return module


def first_weight(module: nn.Module) -> Tensor | None:
    return next((weight for weight in module.parameters() if weight.dtype in DTYPES), None)
