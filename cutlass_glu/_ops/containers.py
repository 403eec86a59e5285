"""Tensors that hold ordinary ones, on which the layer then runs: jagged nested tensors and DTensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._spec.layer import Layer, is_dtensor
from .._torch import jagged_arguments


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.jagged


def holds_any(layer: Layer) -> bool:
    return is_jagged(layer.x) or any(is_dtensor(item) for item in layer if item is not None)


def run(layer: Layer, run_dense: Callable[[Layer], Tensor]) -> Tensor:
    if not is_jagged(x := layer.x):
        if layer.scales():
            raise TypeError("float8 weights cannot be mixed with DTensors; expected this rank's own tensors")
        from .sharding import run_on_shards

        return run_on_shards(layer, run_dense)
    _, _, ragged_dim, *_ = structure = jagged_arguments(x)
    if ragged_dim == x.dim() - 1:
        raise ValueError(f"x has shape {list(x.shape)}, which is ragged in its last size; expected [..., K]")
    return torch.nested.nested_tensor_from_jagged(run_dense(layer._replace(x=x.values())), *structure)
