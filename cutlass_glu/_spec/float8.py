"""The public record of a weight in float8, and its way into a Layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .layer import DTYPES, Layer, check_type
from .scales import SCALES, check_dtypes


@dataclass(frozen=True, eq=False)
class Float8Weight:
    """A weight that stands for `data * scale`. Neither tensor is cast by autocast or given a gradient.

    Args:
        data: `float8_e4m3fn`, with the weight's shape of `[N, K]`.
        scale: Of any float dtype. It is one number, or `[N, 1]` for rows, or `[ceil(N/128), ceil(K/128)]`
            for blocks. A merged weight may also have `[2, 1]`, for its branches. Experts add a leading
            E or 1.
    """

    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.data.shape


Float8Weight.__module__ = "cutlass_glu"  # As pickles will name it.


def with_scales_apart(layer: Layer) -> Layer:
    """Each Float8Weight's data takes its place, and its scale goes to a field of its own."""
    parts: dict[str, Any] = {}
    for name, scale_name in SCALES.items():
        if isinstance(weight := getattr(layer, name), Float8Weight):
            parts[name], parts[scale_name] = weight.data, weight.scale
            if not (isinstance(weight.data, (Tensor, Proxy)) and isinstance(weight.scale, (Tensor, Proxy))):
                check_type(f"{name}.data", weight.data)
                check_type(f"{name}.scale", weight.scale)
            if isinstance(weight.data, Tensor) and weight.data.dtype in DTYPES:  # Autocast would change that.
                check_dtypes(name, weight.data, weight.scale)
    if torch.is_grad_enabled():  # transformers loads both with requires_grad.
        parts = {name: part.detach() if part.requires_grad is True else part for name, part in parts.items()}
    return layer._replace(**parts)
