"""Calls that run as torch's own ops, since whatever is to see them would not know ours."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._codegen.activations import Activation
from .._engine import expert_fallback
from .._engine.backend import current_backend
from .._engine.float8 import for_fallback
from .._engine.routing import refusal, route
from .._gates.definition import find_activation
from .._spec import formula
from .._spec.layer import TENSORS, Layer, autocast_target, check, check_layout, redefines_ops
from .._spec.routed import Routed, check_routed, check_routing
from .._torch import is_transforming, never_compiled
from .autocast import cast_all
from .differentiable import why_transformed
from .float8 import linear

_ONNX = "ONNX needs standard ops"
BUDGET = "a memory budget needs GEMMs that the compiler can weigh"


def _why_subclassed(layer: Layer) -> str | None:
    for name in TENSORS:
        if name not in ("x", "low_x") and redefines_ops(weight := getattr(layer, name)):
            return f"{name} is a {type(weight).__name__}, a tensor subclass that needs calls of F.linear"
    return None


def why_for_weights(layer: Layer) -> str | None:
    if layer.scales() and is_transforming():  # Inside an op, it cannot follow their autograd function.
        return "torch.func needs the products of float8 weights"
    return _why_subclassed(layer)


def is_for_onnx() -> bool:
    # Slow to import, and nothing is exported before someone has. Dynamo has, and cannot read `sys.modules`.
    is_imported = torch.compiler.is_dynamo_compiling() or "torch.onnx" in sys.modules
    return is_imported and bool(torch.onnx.is_in_onnx_export())


def why_always(layer: Layer) -> str | None:
    """The reasons that hold with or without gradients."""
    return _ONNX if is_for_onnx() else why_for_weights(layer)


def _cast(layer: Layer) -> Layer:
    """`F.linear` follows autocast by itself, and a float8 product does not."""
    target = autocast_target(layer.x) if layer.scales() else None
    return Layer._make(cast_all(layer, target, is_watched=True)[0]) if target else layer


def _refuse_under_dual_gemm(
    layer: Layer, activation: Activation, reason: str | None, expert_rows: int | None = None
) -> None:
    if (layer.backend or current_backend()) == "dual_gemm":
        explanation = route(layer, activation, "dual_gemm", plain_because=reason, expert_rows=expert_rows)
        raise refusal(*explanation.reasons)


def _recomputed_if_asked(plainly: Callable[[], Tensor], layer: Layer, tensors: Iterable[Any]) -> Tensor:
    if layer.recompute and torch.is_grad_enabled() and not why_transformed(tensors):
        out: Tensor = checkpoint(lambda _: plainly(), layer.x, use_reentrant=False)
        return out
    return plainly()


def run(layer: Layer, reason: str | None) -> Tensor:
    if _why_subclassed(layer):  # A subclass's own shape and dtype may be those of its packed bytes.
        check_layout(layer)
    else:
        check(layer, autocast_target(layer.x))
    activation = find_activation(layer.activation)
    if reason == _ONNX and layer.scales():
        raise NotImplementedError("float8 weights cannot be exported to ONNX")
    gate = formula.eager_gate if reason in (_ONNX, BUDGET) else formula.apply_gate
    plainly = partial(formula.run, for_fallback(_cast(layer)), activation, gate, linear)
    if reason == _ONNX:
        return plainly()
    _refuse_under_dual_gemm(layer, activation, reason)
    return _recomputed_if_asked(plainly, layer, layer)


@never_compiled  # Its loop follows the routing.
def run_experts(routed: Routed, reason: str | None) -> Tensor:
    layer, target = routed.layer, autocast_target(routed.layer.x)
    if reason == _ONNX:  # A trace of the loop would hold one routing for ever.
        raise NotImplementedError("cutlass_glu's experts cannot be exported to ONNX")
    if _why_subclassed(layer):
        check_layout(layer)
        check_routing(routed)
    else:
        check_routed(routed, target)
    activation = find_activation(layer.activation)
    _refuse_under_dual_gemm(layer, activation, reason, routed.rows())
    cast = routed._replace(layer=_cast(layer))
    return _recomputed_if_asked(
        lambda: expert_fallback.run(cast, activation, is_plain=True)[0], layer, routed.tensors()
    )
