"""The layer and its gate's derivative in plain torch ops, which run anywhere and autograd can follow."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Call, Tensors
from ._codegen.activations import Activation
from ._codegen.derivatives import Dual, DualOps
from ._layouts import halves
from ._padding import as_rows


class _TensorOps:
    relu = staticmethod(torch.relu)
    tanh = staticmethod(torch.tanh)
    sigmoid = staticmethod(torch.sigmoid)

    def at_most(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp(max=limit)

    saturated = at_most

    def step(self, x: Tensor) -> Tensor:
        return (x > 0).to(x.dtype)

    def normal_cdf(self, x: Tensor) -> Tensor:
        return 0.5 * torch.erfc(x * -math.sqrt(0.5))

    def normal_pdf(self, x: Tensor) -> Tensor:
        return torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _products(tensors: Tensors, layout: str | None) -> tuple[Tensor, Tensor]:
    x, w, v, b, c = tensors
    if layout is not None:
        return halves(F.linear(as_rows(x), w, b), layout, dim=1)
    assert v is not None
    return F.linear(as_rows(x), w, b), F.linear(as_rows(x), v, c)


def branches(call: Call) -> tuple[Tensor, Tensor]:
    """The gate and the value, as matrices."""
    gate, value = _products(call.tensors, call.layout)
    if call.low_rank is None:
        return gate, value
    to_gate, to_value = _products(call.low_rank, call.layout)
    return gate + to_gate, value + to_value


def apply_gate(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    y: Tensor = activation.definition(_widened(gate), _TensorOps()) * value
    return y.to(gate.dtype).contiguous()


def differentiate(
    activation: Activation, gate: Tensor, value: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the gate and the value, and y, in at least float32."""
    activated = activation.definition(Dual(_widened(gate), 1), DualOps(_TensorOps()))
    return dy * (activated.slope * _widened(value)), dy * activated.value, activated.value * value


def run(call: Call) -> Tensor:
    gate, value = (branch.view(call.y_shape) for branch in branches(call))
    y = apply_gate(call.activation, gate, value)
    return y if call.down is None else F.linear(y, *call.down)
