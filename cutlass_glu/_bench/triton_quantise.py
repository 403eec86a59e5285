"""How the float8 peers quantise x: one Triton kernel, which writes the scales as their GEMMs read them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._spec.scales import BLOCK
from .quantising import E4M3, LARGEST, Scales

_ROW_MULTIPLE = 4  # With block scales, both GEMMs need each column of x's scales to start on 16 bytes.


@triton.jit  # type: ignore[untyped-decorator]
def _quantise_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    groups: tl.constexpr,
    width: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, groups)
    columns = group[:, None] * width + tl.arange(0, width)[None, :]
    inside = columns < k
    values = tl.load(x + k * row + columns, inside & (row < m), 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / largest
    tl.store(data + k * row + columns, (values * (1 / step)[:, None]).to(data.dtype.element_ty), inside)
    tl.store(scale + group * tl.num_programs(0) + row, step, group * width < k)


def quantise_activations(x: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    """The data and scales of a contiguous x of [M, K]. For blocks, rows of zeros may follow x's own."""
    m, k = x.shape
    span = triton.next_power_of_2(k)
    rows, width = (m + -m % _ROW_MULTIPLE, min(BLOCK, span)) if scales == "blocks" else (m, span)
    data, scale = x.new_empty(rows, k, dtype=E4M3), x.new_empty(-(-k // width), rows, dtype=torch.float32)
    warps = 4 if span <= 4096 else 8  # A program holds its whole row in registers.
    _quantise_kernel[(rows,)](x, data, scale, m, k, span // width, width, LARGEST, num_warps=warps)
    return data, scale.T if scales == "blocks" else scale.view(rows, 1)
