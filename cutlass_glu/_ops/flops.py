"""Tells torch's FLOP counter what the ops hide. Each formula is given shapes in place of tensors."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from .._engine.expert_backward import needs_products, reaches_branches
from .._engine.expert_fallback import projections
from .._spec.layer import Layer
from .._spec.routed import Routed, as_routed, with_options
from .._torch import running_node
from . import schemas
from .imports import after_import
from .registration import as_layer

_SHARE = "cutlass_glu_share"  # The elements of y in all shards, and those in this one.
_thread = threading.local()


def counted_as_whole(run: Callable[[Layer], Tensor], shard: Layer, whole: Layer) -> Tensor:
    """torch counts an op on DTensors by their global shapes, while our ops see only a shard."""
    share = tuple(math.prod(layer.x.shape[:-1]) * layer.n() for layer in (whole, shard))
    vars(_thread)[_SHARE] = share
    try:
        out = run(shard)
    finally:
        del vars(_thread)[_SHARE]
    node: Any = out.grad_fn
    if node is not None:
        node.metadata[_SHARE] = share
    return out


def _scaled(count: int, notes: dict[str, Any]) -> int:
    whole, part = notes.get(_SHARE, (0, 0))
    return count * whole // part if part else count


def _backward(formula: Callable[..., int], *arguments: Any, **named: Any) -> int:
    return _scaled(formula(*arguments, **named), getattr(running_node(), "metadata", {}))


def _products(rows: Sequence[int], *weights: Sequence[int] | None) -> int:
    return 2 * math.prod(rows[:-1]) * sum(math.prod(weight) for weight in weights if weight is not None)


def _forward(op: Any, *arguments: Any, **_: Any) -> int:
    layer = as_layer(op, *arguments)
    return _scaled(_products(layer.x, layer.w, layer.v, layer.down, layer.low_w, layer.low_v), vars(_thread))


def _branch_gradients(dout: Any, source: Any, down: Any, *others: Any, **_: Any) -> int:
    again = Layer() if len(source) == 2 else Layer(**dict(zip(schemas.RECOMPUTED_FROM, source, strict=True)))
    needs_dy = any(others[-1][:2])  # y alone is made from the branches.
    return _products(dout, down if needs_dy else None, again.w, again.v, again.low_w, again.low_v)


def _expert_products(routed: Routed, *weights: Sequence[int] | None) -> int:
    """Every row is counted, since only values tell which have no expert."""
    rows = math.prod(routed.layer.x[:-1] if routed.expert_ids is None else routed.expert_ids)
    return 2 * rows * sum(math.prod(weight[1:]) for weight in weights if weight is not None)


def _of_projections(routed: Routed) -> list[tuple[Any, ...]]:
    """The weight and the factors of each, in the order of `projections`."""
    return [(own.weight, own.a, own.b) for own in projections(routed)]


def _experts(*arguments: Any, **_: Any) -> int:
    routed = as_routed(*arguments)
    return _expert_products(routed, *chain(*_of_projections(routed)))


def _expert_gradients(dout: Any, tensors: Sequence[Any], *options: Any, **_: Any) -> int:
    activation, layout, flags, kept, _backend = options
    routed, needs = (with_options(each, activation, layout) for each in (tensors, flags))
    *ups, down = all_three = _of_projections(routed)
    products = [*chain(*ups)] * (needs.layer.x + (needs_products(needs) and kept is None))
    products += down * (reaches_branches(needs) or needs.expert_weights)
    for (weight, a, b), (of_weight, of_a, of_b) in zip(all_three, _of_projections(needs), strict=True):
        products += [weight] * of_weight + [a, b] * (bool(of_a) + bool(of_b))
    return _expert_products(routed, *products)


def _register(counter: Any) -> None:
    for op in (schemas.experts, schemas.saving_experts):
        counter.register_flop_formula(op.overloadpacket)(_experts)
    counter.register_flop_formula(schemas.expert_gradients.overloadpacket)(_expert_gradients)
    for op in (schemas.forward, schemas.layer, schemas.saving_forward):
        counter.register_flop_formula(op.overloadpacket)(partial(_forward, op))
    counter.register_flop_formula(schemas.float8_product.overloadpacket)(
        lambda rows, data, *_, **__: _products(rows, data)
    )
    steps: dict[Any, Callable[..., int]] = {
        schemas.branch_gradients: _branch_gradients,
        schemas.input_gradient: lambda of_w, of_v, w, v, *_, **__: _products(of_w, w, v),
        schemas.down_gradient: lambda dout, *_, out_shape, **__: _products(dout, out_shape),
        schemas.weight_gradient: lambda gradient, *_, out_shape, **__: _products(gradient, out_shape),
    }
    for op, formula in steps.items():
        counter.register_flop_formula(op.overloadpacket)(partial(_backward, formula))


after_import("torch.utils.flop_counter", _register)  # That imports Triton.
