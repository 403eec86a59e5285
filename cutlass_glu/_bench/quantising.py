"""Float8 in plain torch ops: quantising a weight, and the rounding that a float8 call may give its input."""

from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .._spec.float8 import Float8Weight
from .._spec.scales import BLOCK

Scales: TypeAlias = Literal["blocks", "rows"]  # What a weight has one scale for each of.

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max


def _quantise(matrix: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The data, and a scale for each tile, which takes that tile's largest value to float8's."""
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale = (tiles.abs().amax((1, 3), keepdim=True) / LARGEST).clamp_min(torch.finfo(torch.float32).tiny)
    data = (tiles / scale).reshape(padded.shape)[:rows, :columns].to(E4M3)
    return data.contiguous(), scale[:, 0, :, 0].contiguous()


def quantise_weight(weight: Tensor, scales: Scales) -> Float8Weight:
    """For `[N, K]` or `[E, N, K]`. The scales are float32."""
    tile = (BLOCK, BLOCK) if scales == "blocks" else (1, weight.shape[-1])
    if weight.dim() == 2:
        return Float8Weight(*_quantise(weight, *tile))
    data, scale = zip(*(_quantise(expert, *tile) for expert in weight), strict=True)
    return Float8Weight(torch.stack(data), torch.stack(scale))


def round_activations(x: Tensor, scales: Scales) -> Tensor:
    """x in float64, rounded to e4m3 by the largest value of each row, or for blocks, of each 128 columns."""
    width = BLOCK if scales == "blocks" else x.shape[-1]
    rounded = Float8Weight(*_quantise(x.reshape(-1, x.shape[-1]), 1, width))
    return dequantise(rounded).view(x.shape)


def dequantise(weight: Float8Weight, dtype: torch.dtype = torch.float64) -> Tensor:
    """`data * scale`, for scales as `quantise_weight` gives them."""
    if weight.data.dim() == 3:  # One at a time, since all experts might not fit in float64.
        pairs = zip(weight.data, weight.scale, strict=True)
        return torch.stack([dequantise(Float8Weight(*pair), dtype) for pair in pairs])
    scale = weight.scale.double()
    for dim, size in enumerate(weight.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return (weight.data.double() * scale).to(dtype)
