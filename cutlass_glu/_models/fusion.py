"""Runs a block's Linears through the op. Our own modules and patched ones share this."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import LayerArguments, autocast_target
from .._backend import overrides
from .._containers import is_jagged
from .._differentiation import ORDINARY_TYPES, may_train
from .._op import run_layer
from .._padding import ALIGNMENT
from . import lora, tensor_parallel
from .linears import does_nothing, has_global_hooks, why_not_plain
from .probe import Form


def obstacle(projection: nn.Module) -> str | None:
    return lora.why_not_fusable(projection) if lora.is_lora(projection) else why_not_plain(projection)


def _arguments(x: Tensor, linears: Sequence[Any], form: Form, recompute: bool) -> LayerArguments:
    gate = linears[form.gate]
    v, c = (None, None) if form.layout else (linears[1 - form.gate].weight, linears[1 - form.gate].bias)
    recompute = recompute and may_train()
    return LayerArguments(
        x,
        gate.weight,
        v,
        gate.bias,
        c,
        None,
        None,
        form.activation,
        form.layout,
        recompute,
        overrides.backend,
    )


def _gains_from_down(given: LayerArguments, down: Any) -> bool:
    """In inference the op would only call the same GEMM, unless it can pad it."""
    if why_not_plain(down) or (down.weight.dtype != given.w.dtype) or down.weight.device != given.w.device:
        return False
    return bool(may_train() or down.weight.shape[1] % ALIGNMENT != 0)


def run_tail(y: Tensor, tail: Sequence[Any]) -> Tensor:
    for module in tail:
        y = module(y)
    return y


def run_fused(
    x: Any, projections: Sequence[Any], form: Form, tail: Sequence[Any], recompute: bool = False
) -> Tensor | None:
    """The GLU of x, then each module of `tail`; or None, having run nothing, if the op may not stand in."""
    if has_global_hooks():
        return None
    if any(obstacle(projection) is not None for projection in projections):
        if not tensor_parallel.are_column_parallel(projections):
            return None
        y = tensor_parallel.between_hooks(
            projections[0], x, lambda whole: run_layer(_arguments(whole, projections, form, recompute))
        )
        return run_tail(y, tail)

    is_adapted = any(lora.is_lora(projection) for projection in projections)
    if (type(x) not in ORDINARY_TYPES or x.layout != torch.strided or x.is_nested) and (
        is_adapted or not is_jagged(x)
    ):
        return None
    linears = [
        projection.base_layer if lora.is_lora(projection) else projection for projection in projections
    ]
    given = _arguments(x, linears, form, recompute)
    if x.dtype != given.w.dtype and autocast_target(x) is None:
        return None
    if is_adapted and (term := lora.low_rank_term(projections, x, given.w.dtype)):
        low_v = None if form.layout else term[2 - form.gate]
        given = given._replace(low_x=term[0], low_w=term[1 + form.gate], low_v=low_v)

    tail = [module for module in tail if not does_nothing(module)]
    if tail and _gains_from_down(given, tail[0]):
        given, tail = given._replace(down=tail[0].weight, down_bias=tail[0].bias), tail[1:]
    return run_tail(run_layer(given), tail)
