"""The layer and its gate's derivative in plain torch ops, which run anywhere and autograd can follow."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.activations import Activation
from .._codegen.derivatives import Dual, DualOps
from .._codegen.programs import Program
from .layer import Layer
from .layouts import as_rows, columns_met, halves, split_of
from .tensor_ops import TensorOps

Linear = Callable[..., Tensor]

# torch's own function for each built-in activation.
TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda gate: gate,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "gelu": F.gelu,
    "fast_gelu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _torch_functions(like: Tensor) -> dict[str, Callable[..., Any]]:
    """For each step, what the user's function called. For branches of the dtype and device of `like`."""
    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow", "lt", "le", "eq")},
        **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "erf", "sigmoid")},
        **{name: getattr(F, name) for name in ("relu", "silu", "gelu", "leaky_relu", "softplus")},
        "div": operator.truediv,
        "minimum": torch.clamp_max,
        "maximum": torch.clamp_min,
        "fast_gelu": partial(F.gelu, approximate="tanh"),
        "full_like": torch.full_like,
        "where": TensorOps(like).where,  # Between two numbers, torch would choose its default dtype.
        "not": operator.invert,
        "and": operator.and_,
        "or": operator.or_,
    }


def replay(program: Program, gate: Tensor, value: Tensor) -> Tensor:
    """The torch calls of a user's function, as they were traced."""
    y: Tensor = program.run(_torch_functions(gate), gate, value)
    return y.clone() if y is gate or y is value else y


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def branches(layer: Layer, linear: Linear = F.linear) -> tuple[Tensor, Tensor]:
    """The gate and the value, as matrices."""
    rows = as_rows(layer.x)
    gate, value = linear(rows, layer.w, layer.b), None if layer.layout else linear(rows, layer.v, layer.c)
    if layer.low_x is not None:
        for_w, for_v = columns_met(layer.low_x, split_of(layer.low_x, layer.low_w))
        gate = gate + F.linear(for_w, layer.low_w)
        value = None if value is None else value + F.linear(for_v, layer.low_v)
    return halves(gate, layer.layout, 1) if value is None else (gate, value)


def apply_gate(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    wide = widened(gate)
    if isinstance(activation, Program):
        y = replay(activation, wide, widened(value))
    else:
        y = activation.product(wide, value, TensorOps(wide))
    return y.to(gate.dtype).contiguous()


def eager_gate(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    """As a model would write it, for a graph that other tools read. It never asks for a dtype or a size."""
    if isinstance(activation, Program):
        return replay(activation, gate, value).type_as(gate)
    return TORCH_ACTIVATIONS[activation.name](gate) * value


def differentiate(
    activation: Activation, gate: Tensor, value: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the gate and the value, and y, in at least float32."""
    gate, value, dy = map(widened, (gate, value, dy))
    ops = DualOps(TensorOps(gate))
    along_gate = activation.product(Dual(gate, 1), Dual(value), ops)
    along_value = activation.product(Dual(gate), Dual(value, 1), ops)
    return dy * along_gate.slope, dy * along_value.slope, along_gate.value


def run(
    layer: Layer, activation: Activation, apply: Callable[..., Tensor] = apply_gate, linear: Linear = F.linear
) -> Tensor:
    """It gives the weights to `linear`, and asks nothing else of them."""
    gate, value = branches(layer, linear)
    if (n := gate.shape[1]) != value.shape[1]:
        raise ValueError(f"the gate has {n} columns and the value {value.shape[1]}; expected as many of each")
    y = apply(activation, *(branch.view(*layer.x.shape[:-1], n) for branch in (gate, value)))
    return y if layer.down is None else linear(y, layer.down, layer.down_bias)
