"""The formula in torch's own functions, and the accuracy that every backend owes it.

Nothing here uses the activations' definitions, so a fault in one cannot hide.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._gates.definition import DEFINED
from .._spec.formula import TORCH_ACTIVATIONS


class Tensors(NamedTuple):
    """The arguments of `glu`."""

    x: Tensor
    w: Tensor
    v: Tensor | None
    b: Tensor | None
    c: Tensor | None

    def given(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def bytes_read(self, in_float8: bool = False) -> int:
        """Scales are too few to count."""
        given = self.given().items()
        return sum(t.numel() if in_float8 and name in ("w", "v") else t.nbytes for name, t in given)


def random_layer(m: int, k: int, n: int, *, bias: bool, dtype: torch.dtype, device: str) -> Tensors:
    """Split weights, scaled so that outputs are of order one: tiny outputs would pass any tolerance."""

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

    scale = max(k, 1) ** -0.5
    b, c = (draw(n), draw(n)) if bias else (None, None)
    return Tensors(draw(m, k), draw(n, k, scale=scale), draw(n, k, scale=scale), b, c)


def _merge(gate: Tensor, value: Tensor, layout: str) -> Tensor:
    if layout == "interleaved":
        return torch.stack([gate, value], dim=1).flatten(0, 1)
    return torch.cat([gate, value] if layout == "gate_first" else [value, gate])


def merged(layer: Tensors, layout: str | None) -> Tensors:
    """The same layer with its weights, and its biases, stored in `layout`."""
    x, w, v, b, c = layer
    if layout is None or v is None:
        return layer
    bias = None if b is None or c is None else _merge(b, c, layout)
    return Tensors(x, _merge(w, v, layout), None, bias, None)


def converted(layer: Tensors, dtype: torch.dtype, device: str | None = None) -> Tensors:
    return Tensors._make(None if tensor is None else tensor.to(device, dtype) for tensor in layer)


def gated(activation: str, gate: Tensor, value: Tensor) -> Tensor:
    if activation in DEFINED:
        return DEFINED[activation](gate, value)
    return TORCH_ACTIVATIONS[activation](gate) * value


def eager(layer: Tensors, activation: str) -> Tensor:
    x, w, v, b, c = layer
    assert v is not None
    if activation in DEFINED:
        return gated(activation, F.linear(x, w, b), F.linear(x, v, c))
    # In a model's own order, which frees the gate before the value is made.
    return TORCH_ACTIVATIONS[activation](F.linear(x, w, b)) * F.linear(x, v, c)


def eager_merged(layer: Tensors, activation: str) -> Tensor:
    """For the `gate_first` layout."""
    return gated(activation, *F.linear(layer.x, layer.w, layer.b).chunk(2, dim=-1))


class Mlp(NamedTuple):
    """A layer, and its down projection if it has one."""

    x: Tensor
    w: Tensor
    v: Tensor | None
    b: Tensor | None
    c: Tensor | None
    down: Tensor | None = None
    down_bias: Tensor | None = None

    def given(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def layer(self) -> Tensors:
        return Tensors(self.x, self.w, self.v, self.b, self.c)


def random_mlp(m: int, k: int, n: int, *, bias: bool, dtype: torch.dtype, device: str) -> Mlp:
    down = random_layer(0, n, k, bias=bias, dtype=dtype, device=device)
    return Mlp(*random_layer(m, k, n, bias=bias, dtype=dtype, device=device), down.w, down.b)


def merged_mlp(mlp: Mlp, layout: str | None) -> Mlp:
    return Mlp(*merged(mlp.layer(), layout), mlp.down, mlp.down_bias)


def trainable(mlp: Mlp, dtype: torch.dtype | None = None) -> Mlp:
    return mlp._replace(**{name: t.detach().to(dtype).requires_grad_() for name, t in mlp.given().items()})


def eager_mlp(mlp: Mlp, activation: str) -> Tensor:
    """A merged weight is taken to be `gate_first`."""
    y = (eager_merged if mlp.v is None else eager)(mlp.layer(), activation)
    return y if mlp.down is None else F.linear(y, mlp.down, mlp.down_bias)


@dataclass(frozen=True)
class Error:
    relative: float  # Norm-wise.
    largest: float


class Judge:
    """Holds a result against the exact one, by the measure of eager's error."""

    def __init__(self, exact: Tensor, eager_result: Tensor) -> None:
        self.exact = exact
        self.eager_error = self.error(eager_result)
        self.ulp = torch.finfo(eager_result.dtype).eps * exact.abs().max().item()

    def error(self, y: Tensor) -> Error:
        gap = y.double() - self.exact
        return Error(gap.norm().item() / (self.exact.norm().item() or 1), gap.abs().max().item())

    def is_within(self, y: Tensor, slack: float) -> bool:
        """A norm alone would hide one bad tile."""
        error = self.error(y)
        if y.dtype == torch.float64:
            return error.relative <= 1e-12
        return (
            error.relative <= slack * self.eager_error.relative
            and error.largest <= 2 * self.eager_error.largest + self.ulp
        )

    def accepts(self, y: Tensor, backend: str) -> bool:
        """A 16-bit kernel rounds once, so it may not trail eager at all."""
        return self.is_within(y, 1 if backend == "dual_gemm" and y.itemsize == 2 else 2)

    def accepts_peer(self, y: Tensor) -> bool:
        return self.error(y).relative <= max(2 * self.eager_error.relative, 1e-12)

    def yardstick(self) -> str:
        """The norm-wise error that a result's is held against."""
        return f"eager: {self.eager_error.relative:.2e}"


class Oracle(Judge):
    """The formula in float64, on the same rounded inputs."""

    def __init__(self, layer: Tensors, activation: str, one_gemm: bool = False) -> None:
        """With `one_gemm`, eager gets a merged weight, for which cuBLAS may sum in another order."""
        super().__init__(
            eager(converted(layer, torch.float64), activation),
            eager_merged(merged(layer, "gate_first"), activation) if one_gemm else eager(layer, activation),
        )


def step_results(out: Tensor, leaves: Mapping[str, Tensor], dout: Tensor) -> dict[str, Tensor]:
    """The output, named `out`, and each leaf's gradient, under that leaf's name."""
    gradients = torch.autograd.grad(out, [*leaves.values()], dout.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


@dataclass
class GradientJudge:
    """Holds each of `step_results` against the exact one, by the measure of eager's error."""

    exact: dict[str, Tensor]
    eager: dict[str, Tensor]
    eager_merged: dict[str, Tensor] | None = None  # With one GEMM for both branches.

    def faults(self, results: Mapping[str, Tensor], layout: str | None = None) -> list[str]:
        """A line for each result whose error is past twice eager's.

        With a layout, eager may use one GEMM or two, for which cuBLAS sums in different orders.
        """

        def stored(known: dict[str, Tensor], name: str) -> Tensor:
            partner = {"w": "v", "b": "c"}.get(name)
            return _merge(known[name], known[partner], layout) if layout and partner else known[name]

        faults = []
        rivals = [self.eager, self.eager_merged] if layout and self.eager_merged else [self.eager]
        for name, result in results.items():
            exact = stored(self.exact, name)
            judges = [Judge(exact, stored(rival, name)) for rival in rivals]
            if result.shape != exact.shape:
                faults.append(f"{name} has shape {list(result.shape)}")
            elif not any(judge.is_within(result, 2) for judge in judges):
                faults.append(f"{name} has {judges[0].error(result)}; eager has {judges[0].eager_error}")
        return faults


class GradientOracle(GradientJudge):
    """The formula's step in float64, on the same rounded inputs. Takes split weights."""

    def __init__(self, mlp: Mlp, activation: str, dout: Tensor) -> None:
        def results(dtype: torch.dtype, one_gemm: bool = False) -> dict[str, Tensor]:
            leaves = trainable(mlp, dtype)
            out = eager_mlp(merged_mlp(leaves, "gate_first" if one_gemm else None), activation)
            return step_results(out, leaves.given(), dout)

        super().__init__(results(torch.float64), results(mlp.x.dtype), results(mlp.x.dtype, one_gemm=True))
