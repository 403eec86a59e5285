"""Linears under torch's ColwiseParallel. Its hooks convert to and from DTensors, and the op goes between."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._spec.layer import Layer, is_dtensor
from .._torch import HOOKS, PARAMETERS, column_parallel_hooks

MISPAIRED = (
    "a merged weight is sharded by rows, and each rank splits its own shard, which pairs the wrong rows "
    "unless they were arranged for that; gather the projection's output, or leave this block unpatched"
)


class Style(NamedTuple):
    before: tuple[Any, ...]  # What the hooks were given: layouts, and then whether the output is local.
    after: tuple[Any, ...]
    local_rows: int
    ranks: int

    def gives_shards(self, rank: int) -> bool:
        """Whether the block's own code sees only this process's columns. `rank` is x's."""
        placements, is_local = self.after
        is_sharded = any(placement.is_shard(-1) or placement.is_shard(rank - 1) for placement in placements)
        return self.ranks > 1 and is_local and is_sharded


def _settings(hooks: dict[int, Any], function: object) -> tuple[Any, ...] | None:
    """The layouts that the only hook gives to `function`, if it is such a hook."""
    cells = getattr(next(iter(hooks.values())), "__closure__", None) if len(hooks) == 1 else None
    bound = [cell.cell_contents for cell in cells or ()]
    return next((item.args for item in bound if getattr(item, "func", None) is function), None)


def style_of(linear: nn.Linear) -> Style | None:
    """None unless ColwiseParallel's are its only hooks."""
    styles = sys.modules.get("torch.distributed.tensor.parallel.style")
    weight, hooks = getattr(linear, PARAMETERS).get("weight"), [getattr(linear, name) for name in HOOKS]
    if styles is None or not is_dtensor(weight) or any(hooks[2:]):
        return None
    before, after = map(_settings, hooks, column_parallel_hooks(styles))
    with torch.no_grad():
        rows = weight.to_local().shape[0]
    return None if before is None or after is None else Style(before, after, rows, weight.device_mesh.size())


def between_hooks(linear: nn.Module, layer: Layer, run: Callable[[Layer], Tensor]) -> Tensor:
    (before,), (after,), *_ = (getattr(linear, name).values() for name in HOOKS)
    x = before(linear, (layer.x,))
    y: Tensor = after(linear, (x,), run(layer._replace(x=x)))
    return y
