"""The formula in torch's own functions, and the accuracy that every backend owes it.

Nothing here uses the activations' definitions, so a fault in one cannot hide.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Tensors

TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda gate: gate,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "fast_gelu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def random_layer(m: int, k: int, n: int, *, bias: bool, dtype: torch.dtype, device: str) -> Tensors:
    """Split weights, scaled so that outputs are of order one: tiny outputs would pass any tolerance."""

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

    scale = max(k, 1) ** -0.5
    b, c = (draw(n), draw(n)) if bias else (None, None)
    return Tensors(draw(m, k), draw(n, k, scale=scale), draw(n, k, scale=scale), b, c)


def merged(layer: Tensors, layout: str | None) -> Tensors:
    """The same layer with its weights, and its biases, stored in `layout`."""

    def merge(gate: Tensor, value: Tensor) -> Tensor:
        if layout == "interleaved":
            return torch.stack([gate, value], dim=1).flatten(0, 1)
        return torch.cat([gate, value] if layout == "gate_first" else [value, gate])

    x, w, v, b, c = layer
    if layout is None or v is None:
        return layer
    return Tensors(x, merge(w, v), None, None if b is None or c is None else merge(b, c), None)


def converted(layer: Tensors, dtype: torch.dtype, device: str | None = None) -> Tensors:
    return Tensors._make(
        None if tensor is None else tensor.to(device=device, dtype=dtype) for tensor in layer
    )


def eager(layer: Tensors, activation: str) -> Tensor:
    x, w, v, b, c = layer
    assert v is not None
    return TORCH_ACTIVATIONS[activation](F.linear(x, w, b)) * F.linear(x, v, c)


def eager_merged(layer: Tensors, activation: str) -> Tensor:
    """For the `gate_first` layout."""
    gate, value = F.linear(layer.x, layer.w, layer.b).chunk(2, dim=-1)
    return TORCH_ACTIVATIONS[activation](gate) * value


@dataclass(frozen=True)
class Error:
    relative: float  # Norm-wise.
    largest: float


class Oracle:
    """The formula in float64, on the same rounded inputs."""

    def __init__(self, layer: Tensors, activation: str, one_gemm: bool = False) -> None:
        """With `one_gemm`, eager gets a merged weight, for which cuBLAS may sum in another order."""
        self.exact = eager(converted(layer, torch.float64), activation)
        self.eager_error = self.error(
            eager_merged(merged(layer, "gate_first"), activation) if one_gemm else eager(layer, activation)
        )
        self.ulp = torch.finfo(layer.x.dtype).eps * self.exact.abs().max().item()

    def error(self, y: Tensor) -> Error:
        difference = y.double() - self.exact
        return Error(
            difference.norm().item() / (self.exact.norm().item() or 1), difference.abs().max().item()
        )

    def accepts(self, y: Tensor, backend: str) -> bool:
        """The kernel rounds once, so it may not trail eager at all. A norm would hide one bad tile."""
        error, slack = self.error(y), 1 if backend == "dual_gemm" else 2
        if y.dtype == torch.float64:
            return error.relative <= 1e-12
        return (
            error.relative <= slack * self.eager_error.relative
            and error.largest <= 2 * self.eager_error.largest + self.ulp
        )
