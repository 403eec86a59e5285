"""torchao's `Float8Tensor`, a weight that carries its own recipe. torchao itself is never imported."""

import torch

from .._reading.values import Held
from .._reading.with_torch import TorchReader, home_of
from .._spec.scales import BLOCK
from .._torch import LINEAR
from . import float8
from .float8 import LibraryWeight
from .weights import NotPlainError, name_of

_DYNAMIC = "quantise it with a plain Float8DynamicActivationFloat8WeightConfig"
_GRANULARITIES = "torchao.quantization.granularity."


def is_float8(reader: TorchReader, tensor: object) -> bool:
    if not isinstance(tensor, Held):
        return False
    name = name_of(reader.type_of(tensor))
    return name.startswith("torchao.quantization.") and name.endswith(".Float8Tensor")


def _require_stock(reader: TorchReader, kind: type) -> None:
    """That nobody has registered another `F.linear` for it."""
    guard, table = reader.guard, getattr(kind, "_TORCH_FN_TABLE", {}).get(kind, {})
    linear = LINEAR in table and guard.same(f"{guard.constant(table)}[{guard.constant(LINEAR)}]")
    if not home_of(getattr(linear, "__wrapped__", None)).startswith("torchao."):
        raise NotPlainError(
            "has a Float8Tensor whose F.linear is not that of torchao 0.18; restore or upgrade it"
        )


def _rounds_as_coarsely(reader: TorchReader, recipe: str, has_blocks: bool) -> bool:
    """Whether its groups of x's elements are no smaller than the op's."""
    guard, groups = reader.guard, f"{recipe}.granularity"
    name = name_of(guard.same(f"type({groups})")).removeprefix(_GRANULARITIES)
    if name == "PerBlock":
        return has_blocks and guard.test(f"tuple({groups}.block_size) == (1, {BLOCK})")
    return name == "PerTensor" or (name == "PerRow" and guard.test(f"{groups}.dim == -1"))


def examine(reader: TorchReader, weight: Held, name: str) -> LibraryWeight:
    """For a `Float8Tensor` that its module holds under `name`. Raises NotPlainError."""
    guard, own = reader.guard, weight.variable
    _require_stock(reader, reader.type_of(weight))
    recipe = guard.fetch(f"{own}.act_quant_kwargs", weight.label).variable
    if guard.test(f"{recipe} is None"):
        raise NotPlainError(f"{float8.WEIGHT_ONLY}; {_DYNAMIC}")
    if not guard.test(f"{recipe}.hp_value_lb is None and {recipe}.hp_value_ub is None"):
        raise NotPlainError(f"bounds the largest value of x, which the op does not; {_DYNAMIC}")
    data, scale = (guard.fetch(f"{own}.{part}", weight.label) for part in ("qdata", "scale"))
    block = guard.equal(f"tuple({own}.block_size or ())")[-2:]
    scaled = float8.examine(reader, data, scale, block, ((name, "qdata"), (name, "scale"), False))
    is_e4m3 = guard.same(f"{recipe}.float8_dtype") is float8.E4M3
    if not (is_e4m3 and _rounds_as_coarsely(reader, recipe, scaled.has_blocks)):
        raise NotPlainError(f"rounds x in another way than the op; {_DYNAMIC}")
    # Its GEMMs for rows and for blocks may give bfloat16 whatever x is.
    return scaled if scale.value.numel() == 1 else scaled._replace(x_dtypes=(torch.bfloat16,))
