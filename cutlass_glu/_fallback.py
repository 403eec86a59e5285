"""The fallback: torch's GEMMs, then the gate."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Call
from ._library import GATE_INDICES, describe_gpu, native


class _TensorOps:
    relu = staticmethod(torch.relu)
    tanh = staticmethod(torch.tanh)
    sigmoid = staticmethod(torch.sigmoid)

    def saturated(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp(max=limit)

    def normal_cdf(self, x: Tensor) -> Tensor:
        return 0.5 * torch.erfc(x * -math.sqrt(0.5))


def _branches(call: Call) -> tuple[Tensor, Tensor]:
    """The gate and the value, as matrices."""
    x, w, v, b, c = call.tensors
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if v is not None:
        return F.linear(rows, w, b), F.linear(rows, v, c)
    merged, n = F.linear(rows, w, b), call.output_shape[-1]
    if call.layout == "interleaved":
        return merged[:, 0::2], merged[:, 1::2]
    first, last = merged.split([n, n], dim=1)
    return (first, last) if call.layout == "gate_first" else (last, first)


def run_plain(call: Call) -> Tensor:
    """Plain torch ops, which run anywhere and which autograd can follow."""
    gate, value = (branch.view(call.output_shape) for branch in _branches(call))
    wide = torch.promote_types(gate.dtype, torch.float32)
    y: Tensor = call.activation.definition(gate.to(wide), _TensorOps()) * value
    return y.to(gate.dtype).contiguous()


def _has_gate_kernel(call: Call) -> bool:
    x = call.tensors.x
    if not x.is_cuda or call.activation.name not in GATE_INDICES:
        return False
    gpu = describe_gpu(x.device.index)
    return not isinstance(gpu, str) and gpu.capability >= native.MIN_CAPABILITY


def run(call: Call) -> Tensor:
    if not _has_gate_kernel(call):
        return run_plain(call)
    gate, value = _branches(call)
    y = gate.new_empty(call.output_shape)
    torch.ops.cutlass_glu._gate_pass(gate, value, y.view(gate.shape), GATE_INDICES[call.activation.name])
    return y
