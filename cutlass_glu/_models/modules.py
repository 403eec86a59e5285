"""The layer as modules, with Hugging Face's names for the parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import LAYOUTS, find_activation, name_of
from .._gates.definition import Gate
from .._layouts import halves
from .._plain import apply_gate
from .fusion import run_fused, run_tail
from .probe import Form
from .tensor_parallel import MISPAIRED


class _Gated(nn.Module):
    def __init__(
        self,
        in_features: int,
        width: int,
        bias: bool,
        activation: str | Gate,
        layout: str | None,
        recompute: bool,
        **factory: Any,
    ) -> None:
        super().__init__()
        if layout is not None and layout not in LAYOUTS:
            raise ValueError(f"layout is {layout!r}; expected None or one of {', '.join(LAYOUTS)}")
        self.in_features, self._width = in_features, width
        self.activation = activation if isinstance(activation, Gate) else find_activation(activation).name
        self.layout, self.recompute = layout, recompute
        if layout is None:
            self.gate_proj = nn.Linear(in_features, width, bias, **factory)
            self.up_proj = nn.Linear(in_features, width, bias, **factory)
        else:
            self.gate_up_proj = nn.Linear(in_features, 2 * width, bias, **factory)

    def _run(self, x: Tensor, tail: list[nn.Module]) -> Tensor:
        projections = [self.gate_proj, self.up_proj] if self.layout is None else [self.gate_up_proj]
        out = run_fused(x, projections, Form(name_of(self.activation), self.layout, 0), tail, self.recompute)
        if out is not None:
            return out
        branches = [projection(x) for projection in projections]
        if self.layout is not None:
            columns = branches[0].shape[-1]
            if columns != 2 * self._width and (self.layout != "interleaved" or columns % 2 != 0):
                raise RuntimeError(f"gate_up_proj gave {columns} of {2 * self._width} columns: {MISPAIRED}")
            branches = [*halves(branches[0], self.layout, branches[0].dim() - 1)]
        return run_tail(apply_gate(find_activation(self.activation), *branches), tail)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, layout={self.layout!r}, recompute={self.recompute}"


class GLU(_Gated):
    """`act(gate_proj(x)) * up_proj(x)`. With a `layout`, one `gate_up_proj` holds both. See `glu`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: str | Gate = "silu",
        layout: str | None = None,
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features, out_features, bias, activation, layout, recompute, device=device, dtype=dtype
        )
        self.out_features = out_features

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, [])


class GatedMLP(_Gated):
    """A `GLU`, and then `down_proj` back to `in_features`. See `gated_mlp`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        bias: bool = False,
        *,
        activation: str | Gate = "silu",
        layout: str | None = None,
        recompute: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features, hidden_features, bias, activation, layout, recompute, device=device, dtype=dtype
        )
        self.hidden_features = hidden_features
        self.down_proj = nn.Linear(hidden_features, in_features, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, [self.down_proj])
