"""Tensors that hold ordinary ones, on which the layer then runs: jagged nested tensors and DTensors."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._arguments import LayerArguments

Run: TypeAlias = Callable[[LayerArguments], Tensor]

COMMON_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


def is_dtensor(tensor: object) -> bool:
    # Slow to import, and there can be none before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


def holds_any(inputs: tuple[Any, ...]) -> bool:
    """`inputs` starts with x."""
    others: Iterable[Any] = [tensor for tensor in inputs if type(tensor) not in COMMON_TYPES]
    return any(is_dtensor(tensor) or (tensor is inputs[0] and is_jagged(tensor)) for tensor in others)


def _run_jagged(given: LayerArguments, run_dense: Run) -> Tensor:
    x: Any = given.x
    if x._ragged_idx == x.dim() - 1:
        raise ValueError(f"x has shape {list(x.shape)}, which is ragged in its last size; expected [..., K]")
    values = run_dense(given._replace(x=x.values()))
    return torch.nested.nested_tensor_from_jagged(
        values, x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
    )


def run(given: LayerArguments, run_dense: Run) -> Tensor:
    if is_jagged(given.x):
        return _run_jagged(given, run_dense)
    from ._sharding import run_on_shards

    return run_on_shards(given, run_dense)
