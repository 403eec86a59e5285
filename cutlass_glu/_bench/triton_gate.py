"""The element-wise half of the `cublas+gate` peer: what a user would write in Triton."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _gate_kernel(
    branches: tl.tensor, y: tl.tensor, n: tl.tensor, activation: tl.constexpr, block: tl.constexpr
) -> None:
    blocks_per_row = tl.cdiv(n, block)
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_per_row * block + tl.arange(0, block)
    inside = columns < n
    gate = tl.load(branches + 2 * n * row + columns, inside).to(tl.float32)
    value = tl.load(branches + 2 * n * row + n + columns, inside).to(tl.float32)
    if activation == "silu":
        gate *= tl.sigmoid(gate)
    elif activation == "fast_gelu":
        gate *= tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate))
    elif activation == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067812)
    elif activation == "sigmoid":
        gate = tl.sigmoid(gate)
    elif activation == "relu":
        gate = tl.maximum(gate, 0.0)
    tl.store(y + n * row + columns, gate * value, inside)


def apply_gate(branches: Tensor, activation: str) -> Tensor:
    """For contiguous `branches` of [M, 2N], with the gate first."""
    m, n = branches.shape[0], branches.shape[1] // 2
    y = branches.new_empty(m, n)
    _gate_kernel[(m * triton.cdiv(n, _BLOCK),)](branches, y, n, activation, _BLOCK)
    return y
