"""A layer of routed experts as a loop over them, and random layers with uneven routing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._spec.layouts import halves
from .reference import GradientJudge, Judge, Mlp, eager_mlp, step_results


class ExpertTensors(NamedTuple):
    """The arguments of `moe`."""

    x: Tensor
    w: Tensor
    v: Tensor | None
    down: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    b: Tensor | None = None
    c: Tensor | None = None
    down_bias: Tensor | None = None

    def floats(self) -> dict[str, Tensor]:
        return {name: t for name, t in self._asdict().items() if t is not None and t.is_floating_point()}

    def trainable(self, dtype: torch.dtype | None = None) -> "ExpertTensors":
        return self._replace(
            **{name: t.detach().to(dtype).requires_grad_() for name, t in self.floats().items()}
        )

    def layout(self) -> str | None:
        """For a layer whose weight, if it is merged, has the gate first."""
        return "gate_first" if self.v is None else None

    def expert_bytes(self, in_float8: bool = False) -> int:
        """Scales are too few to count."""
        parts = self.w, self.v, self.down, self.b, self.c, self.down_bias
        first = [part[0] for part in parts if part is not None]
        return sum(part.numel() if in_float8 and part.dim() == 2 else part.nbytes for part in first)

    def bytes_read(self, in_float8: bool = False) -> int:
        """Of x, and of the experts that some token chose."""
        return self.x.nbytes + len(self.expert_ids.unique()) * self.expert_bytes(in_float8)

    def rows(self) -> Tensor:
        """One for each (token, choice) pair, which is how `explain` takes x."""
        return self.x.flatten(0, -2).repeat_interleave(self.expert_ids.shape[-1], dim=0)


def random_routing(m: int, experts: int, top_k: int, skew: float, device: str) -> tuple[Tensor, Tensor]:
    """Ids and weights. Each score is N(0, 1) plus its expert's popularity, which is N(0, skew²)."""
    scores = torch.randn(m, experts, device=device) + skew * torch.randn(experts, device=device)
    best, ids = scores.topk(top_k)
    return ids, best.softmax(-1)


def routed_sum(layer: ExpertTensors, run: Callable[[Tensor, int], Tensor], dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum over its choices. `run` takes an expert's rows of x, and its id."""
    x, ids, weights = (tensor.flatten(0, -2) for tensor in (layer.x, layer.expert_ids, layer.expert_weights))
    out = x.new_zeros(len(x), layer.down.shape[1], dtype=dtype)
    for expert in (chosen for chosen in ids.unique().tolist() if 0 <= chosen < len(layer.w)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        out.index_add_(0, tokens, (run(x[tokens], expert) * weights[tokens, choices, None]).to(dtype))
    return out.view(*layer.x.shape[:-1], -1)


def with_branches_apart(layer: ExpertTensors, layout: str) -> ExpertTensors:
    w, v = halves(layer.w, layout, 1)
    b, c = (None, None) if layer.b is None else halves(layer.b, layout, 1)
    return layer._replace(w=w, v=v, b=b, c=c)


def eager_experts(layer: ExpertTensors, activation: str, layout: str | None, dtype: torch.dtype) -> Tensor:
    """It casts one expert at a time, since all of them might not fit in float64."""
    _, w, v, down, _, _, b, c, down_bias = with_branches_apart(layer, layout) if layout else layer
    # The backward of each index would make a gradient of the whole tensor's size.
    stacks = [None if t is None else t.unbind() for t in (w, v, b, c, down, down_bias)]

    def run(rows: Tensor, expert: int) -> Tensor:
        parts = (None if stack is None else stack[expert].to(dtype) for stack in stacks)
        return eager_mlp(Mlp._make([rows.to(dtype), *parts]), activation)

    return routed_sum(layer, run, dtype)


class ExpertOracle(Judge):
    """The loop in float64, on the same rounded inputs."""

    def __init__(self, layer: ExpertTensors, activation: str, layout: str | None) -> None:
        super().__init__(
            eager_experts(layer, activation, layout, torch.float64),
            eager_experts(layer, activation, layout, layer.x.dtype),
        )


class ExpertGradientOracle(GradientJudge):
    """The loop's step in float64, on the same rounded inputs. Its gradients are stored as the layer is."""

    def __init__(self, layer: ExpertTensors, activation: str, layout: str | None, dout: Tensor) -> None:
        def results(dtype: torch.dtype) -> dict[str, Tensor]:
            leaves = layer.trainable(dtype)
            return step_results(eager_experts(leaves, activation, layout, dtype), leaves.floats(), dout)

        super().__init__(results(torch.float64), results(layer.x.dtype))
