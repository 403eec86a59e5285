"""The fallback: torch's GEMMs, then one gate kernel, or plain torch ops where there is none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _plain
from ._arguments import Call
from ._codegen.activations import Activation
from ._jit.loading import launch, warn_once
from ._jit.toolchain import NoKernelError
from ._layouts import as_split
from ._library import GATE_INDICES, describe_gpu, native
from ._padding import as_rows


def _has_gate_kernel(activation: Activation, tensor: Tensor) -> bool:
    if not tensor.is_cuda or activation.name not in GATE_INDICES:
        return False
    gpu = describe_gpu(tensor.device.index)
    return not isinstance(gpu, str) and gpu.capability >= native.MIN_CAPABILITY


def _try_gate_kernel(name: str, activation: Activation, gate: Tensor, *others: Tensor | None) -> bool:
    if not _has_gate_kernel(activation, gate):
        return False
    op = getattr(torch.ops.cutlass_glu, name).default
    try:
        return bool(launch(op, gate, *others, GATE_INDICES[activation.name]))
    except NoKernelError as error:
        warn_once(error)
        return False


def linear_into(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, weight.T, out=out)
    elif out.is_contiguous():
        torch.addmm(bias.contiguous(), rows, weight.T, out=out)
    else:
        # With other strides addmm may round the product before it adds the bias, and so flip a gate's sign.
        out.copy_(torch.addmm(bias.contiguous(), rows, weight.T))


def store_branches(call: Call, gate: Tensor, value: Tensor) -> None:
    x, w, v, b, c = as_split(call.tensors, call.layout)
    assert v is not None
    rows = as_rows(x)
    linear_into(gate, rows, w, b)
    linear_into(value, rows, v, c)
    if call.low_rank is not None:
        x, w, v, *_ = as_split(call.low_rank, call.layout)
        assert v is not None
        gate.addmm_(as_rows(x), w.T)
        value.addmm_(as_rows(x), v.T)


def apply_gate(activation: Activation, gate: Tensor, value: Tensor, y: Tensor) -> None:
    if not _try_gate_kernel("_gate_pass", activation, gate, value, y):
        y.copy_(_plain.apply_gate(activation, gate, value))


def gate_backward(
    activation: Activation,
    gate: Tensor,
    value: Tensor,
    dy: Tensor,
    writes: Sequence[Tensor | None],
    sums: Sequence[Tensor | None],
) -> None:
    """Fills those of (d_gate, d_value, y) and (db, dc) that are given. y may be dy."""
    if _try_gate_kernel("_gate_backward", activation, gate, value, dy, *writes, *sums):
        return
    results = _plain.differentiate(activation, gate, value, dy)
    for target, result in zip(writes, results, strict=True):
        if target is not None:
            target.copy_(result)
    for target, result in zip(sums, results, strict=False):
        if target is not None:
            target.copy_(result.sum(0))


def run(call: Call) -> Tensor:
    if not _has_gate_kernel(call.activation, call.tensors.x):
        return _plain.run(call)
    gate, value = _plain.branches(call)
    y = gate.new_empty(call.y_shape)
    apply_gate(call.activation, gate, value, y.view(gate.shape))
    return y
