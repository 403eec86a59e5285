"""Runs a block through the op. Our own modules and patched ones share this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .._arguments import LayerArguments, autocast_dtype, autocast_target
from .._backend import overrides
from .._differentiation import may_train
from .._op import gains_from_down, run_layer
from . import lora, tensor_parallel
from .tensors import Path, Step


class Plan(NamedTuple):
    """What a block computes, in plain data. Children go by name, so that like blocks can share it."""

    projections: tuple[Path, ...]  # In the order of their calls.
    adapters: tuple[tuple[str, ...] | None, ...]  # For each of those, as in `Linear`.
    is_column_parallel: bool
    activation: str
    layout: str | None
    gate: int  # Which of the projections is activated.
    steps: tuple[Step, ...]
    has_down: bool  # Whether the first step calls a Linear that the op can take.


def _child(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _arguments(
    x: Tensor, linears: Sequence[Any], plan: Plan, activation: str, recompute: bool
) -> LayerArguments:
    gate, value = linears[plan.gate], linears[-1 - plan.gate]
    v, c = (None, None) if plan.layout else (value.weight, value.bias)
    options = activation, plan.layout, recompute and may_train(), overrides.backend
    return LayerArguments(x, gate.weight, v, gate.bias, c, None, None, *options)


def _follow(block: nn.Module, y: Tensor, steps: Sequence[Step]) -> Tensor:
    for kind, argument in steps:
        if kind == "call":
            y = _child(block, argument)(y)
        elif kind == "dropout":
            y = F.dropout(y, argument)
        else:
            y = y.to(argument) if kind == "cast" else y.contiguous()
    return y


def run(block: nn.Module, x: Tensor, plan: Plan, activation: str, recompute: bool = False) -> Tensor:
    """Inside a model this runs from cold caches, so the way for plain Linears is kept short."""
    projections, steps = [_child(block, path) for path in plan.projections], plan.steps
    if plan.is_column_parallel:
        y = tensor_parallel.between_hooks(
            projections[0],
            x,
            lambda whole: run_layer(_arguments(whole, projections, plan, activation, recompute)),
        )
        return _follow(block, y, steps)

    linears = [
        layer if adapters is None else layer.base_layer
        for layer, adapters in zip(projections, plan.adapters, strict=True)
    ]
    given = _arguments(x, linears, plan, activation, recompute)
    if plan.adapters[0] or plan.adapters[-1]:
        term = lora.low_rank_term(projections, plan.adapters, x, autocast_dtype(given.w, autocast_target(x)))
        low_v = None if plan.layout else term[2 - plan.gate]
        given = given._replace(low_x=term[0], low_w=term[1 + plan.gate], low_v=low_v)
    if plan.has_down and gains_from_down(may_train(), given.w.shape[0] // (2 if plan.layout else 1)):
        down = _child(block, steps[0][1])
        given, steps = given._replace(down=down.weight, down_bias=down.bias), steps[1:]
    return _follow(block, run_layer(given), steps)
