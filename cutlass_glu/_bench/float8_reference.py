"""Layers with float8 weights, and the accuracy that a call on them owes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._spec.float8 import Float8Weight
from .expert_reference import ExpertTensors, eager_experts, routed_sum
from .quantising import Scales, dequantise, quantise_weight, round_activations
from .reference import Error, Judge, Mlp, Tensors, eager, eager_mlp

_Layer = TypeVar("_Layer", Tensors, ExpertTensors)
_ROUNDING_SLACK = 1.1


@dataclass(frozen=True)
class Quantised(Generic[_Layer]):
    wide: _Layer  # The same layer for a 16-bit call: each weight is `data * scale`, in x's dtype.
    weights: dict[str, Float8Weight]
    scales: Scales

    def arguments(self) -> Any:
        """Those of `glu` or `moe`, in a record like `wide`."""
        wide: Any = self.wide
        return wide._replace(**self.weights)

    def exact_mlp(self, x: Tensor, expert: int | None = None) -> Mlp:
        """The dense layer or one expert, in float64."""
        index = slice(None) if expert is None else expert

        def exact(name: str) -> Tensor | None:
            if weight := self.weights.get(name):
                return dequantise(Float8Weight(weight.data[index], weight.scale[index]))
            bias = getattr(self.wide, name, None)
            return None if bias is None else bias[index].double()

        return Mlp._make([x.double(), *map(exact, Mlp._fields[1:])])


def quantised(layers: Sequence[_Layer], scales: Scales) -> list[Quantised[_Layer]]:
    """Layers that share a weight still do."""
    known: dict[int, tuple[Float8Weight, Tensor]] = {}

    def both_forms(weight: Tensor) -> tuple[Float8Weight, Tensor]:
        if weight.data_ptr() not in known:
            narrow = quantise_weight(weight, scales)
            known[weight.data_ptr()] = narrow, dequantise(narrow, weight.dtype)
        return known[weight.data_ptr()]

    results = []
    for layer in layers:
        given = {name: getattr(layer, name, None) for name in ("w", "v", "down")}
        forms = {name: both_forms(weight) for name, weight in given.items() if weight is not None}
        wide = layer._replace(**{name: weight for name, (_, weight) in forms.items()})
        results.append(Quantised(wide, {name: weight for name, (weight, _) in forms.items()}, scales))
    return results


def _mlp_with_rounding(mlp: Mlp, activation: str, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    y = eager_mlp(mlp._replace(x=rounding(mlp.x), down=None), activation)
    return y if mlp.down is None else F.linear(rounding(y), mlp.down, mlp.down_bias)


def is_within_rounding(judge: Judge, y: Tensor, rounding: Error) -> bool:
    """`rounding` is the error of rounding each GEMM's input to float8, and doing all else exactly."""
    error = judge.error(y)
    return (
        error.relative <= _ROUNDING_SLACK * rounding.relative
        and error.largest <= 2 * rounding.largest + judge.ulp
    )


class Float8Oracle(Judge):
    """The formula in float64, on `data * scale` and the given x. A merged weight is `gate_first`.

    A result may have 1.1 times the error of rounding to float8, or twice the error of eager in 16 bits.
    """

    def __init__(self, layer: Quantised[Tensors] | Quantised[ExpertTensors], activation: str) -> None:
        wide = layer.wide

        def in_float64(rounding: Callable[[Tensor], Tensor]) -> Tensor:
            def run(x: Tensor, expert: int | None = None) -> Tensor:
                return _mlp_with_rounding(layer.exact_mlp(x, expert), activation, rounding)

            return run(wide.x) if isinstance(wide, Tensors) else routed_sum(wide, run, torch.float64)

        if isinstance(wide, Tensors):
            in_16_bits = eager(wide, activation)
        else:
            in_16_bits = eager_experts(wide, activation, wide.layout(), wide.x.dtype)
        super().__init__(in_float64(lambda x: x), in_16_bits)
        self.rounding_error = self.error(in_float64(partial(round_activations, scales=layer.scales)))

    def yardstick(self) -> str:
        return f"rounding to float8 alone: {self.rounding_error.relative:.2e}"

    def accepts(self, y: Tensor, backend: str) -> bool:
        return self.accepts_peer(y)

    def accepts_peer(self, y: Tensor) -> bool:
        return self.is_within(y, 2) or is_within_rounding(self, y, self.rounding_error)
