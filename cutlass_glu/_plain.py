"""The layer and its gate's derivative in plain torch ops, which run anywhere and autograd can follow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Call, Tensors
from ._codegen.activations import Activation, BuiltIn
from ._codegen.derivatives import Dual, DualOps
from ._codegen.programs import Program
from ._gates.definition import replay
from ._layouts import halves
from ._padding import as_rows
from ._tensor_ops import TensorOps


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
    wide = _widened(gate)
    if isinstance(activation, Program):
        y = replay(activation, wide, _widened(value))
    else:
        y = activation.product(wide, value, TensorOps(wide))
    return y.to(gate.dtype).contiguous()


def differentiate(
    activation: Activation, gate: Tensor, value: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the gate and the value, and y, in at least float32."""
    gate, value, dy = map(_widened, (gate, value, dy))
    ops = DualOps(TensorOps(gate))
    if isinstance(activation, BuiltIn):  # Linear in the value, so one pass serves.
        activated = activation.definition(Dual(gate, 1), ops)
        return dy * (activated.slope * value), dy * activated.value, activated.value * value
    along_gate = activation.product(Dual(gate, 1), Dual(value), ops)
    return (
        dy * along_gate.slope,
        dy * activation.product(Dual(gate), Dual(value, 1), ops).slope,
        along_gate.value,
    )


def run(call: Call) -> Tensor:
    gate, value = (branch.view(call.y_shape) for branch in branches(call))
    y = apply_gate(call.activation, gate, value)
    return y if call.down is None else F.linear(y, *call.down)
