"""Sees the layers that a model gives to the op."""

from collections.abc import Callable
from typing import Any

from .._codegen.tiles import Pass
from .._engine import experts
from .._engine.backend import current_backend
from .._engine.routing import Explanation, route
from .._gates.definition import find_activation
from .._ops import schemas
from .._ops.registration import as_layer
from .._spec.layer import Layer
from .._spec.routed import Routed, as_routed
from .._torch import TorchDispatchMode

_PASSES = {schemas.forward: Pass.FORWARD, schemas.layer: Pass.FORWARD, schemas.saving_forward: Pass.SAVE}


class Recorder(TorchDispatchMode):
    """A function mode or a hook on a Linear would keep the block from being fused."""

    def __init__(self, record: Callable[[Layer | Routed, Pass], None]) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(self, op: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if op in _PASSES:
            self._record(as_layer(op, *arguments), _PASSES[op])
        elif op in (schemas.experts, schemas.saving_experts):
            self._record(as_routed(*arguments), Pass.FORWARD)
        return op(*arguments, **keywords or {})


def record_routes(step: Callable[[], object]) -> list[Explanation]:
    """How each of the op's forward calls in `step` is run."""
    routes: list[Explanation] = []

    def record(call: Layer | Routed, purpose: Pass) -> None:
        if isinstance(call, Routed):
            routes.append(experts.explain(call, current_backend()))
        else:
            routes.append(route(call, find_activation(call.activation), current_backend(), purpose))

    with Recorder(record):
        step()
    return routes
