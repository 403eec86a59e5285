"""Calls the dual-GEMM kernel."""

import torch
from torch import Tensor

from ._arguments import LAYOUTS, SPELLINGS, Call, Tensors
from ._backend import overrides
from ._library import GATE_INDICES, MISSING, native

_GATES = {text: GATE_INDICES[known.name] for text, known in SPELLINGS.items() if known.name in GATE_INDICES}
_LAYOUTS = {layout: index for index, layout in enumerate((None, *LAYOUTS))}

if not MISSING:
    _op = torch.ops.cutlass_glu._dual_gemm.default
    # Gradients are dealt with further up.
    _registrations = torch.library.Library("cutlass_glu", "IMPL")
    for _name in ("_dual_gemm", "_gate_pass"):
        _registrations.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    if torch.version.hip:
        _GATES.clear()  # AMD's GPUs also call themselves cuda.


def try_run(tensors: Tensors, activation: str, layout: str | None, only_if_faster: bool) -> Tensor | None:
    """y, or None for a call that is invalid, unsupported or in need of a copy.

    The checks are made in C++ here, since host time is most of the cost of a small call.
    """
    gate, layout_index = _GATES.get(activation.lower()), _LAYOUTS.get(layout)
    if gate is None or layout_index is None or not tensors.x.is_cuda:
        return None
    try:
        y: Tensor | None = _op(*tensors, gate, layout_index, overrides.kernel, only_if_faster)
    except NotImplementedError:  # A sparse tensor, for one.
        return None
    return y


def _with_aligned_rows(tensor: Tensor) -> Tensor:
    *leading, k = tensor.shape
    # The kernel never reads the padding: it loads zeros past K.
    return tensor.new_empty(*leading, k + -k % native.ROW_ALIGNMENT)[..., :k].copy_(tensor)


def run(call: Call, copies: tuple[str, ...]) -> Tensor:
    """Runs a call that was routed here."""
    given = call.tensors.given()
    tensors = call.tensors._replace(**{name: _with_aligned_rows(given[name]) for name in copies})
    y = try_run(tensors, call.activation.name, call.layout, only_if_faster=False)
    if y is None:
        # Only allocating y can have failed. From here, that raises torch's own error.
        tensors.x.new_empty(call.output_shape)
        raise RuntimeError(f"y, of shape {list(call.output_shape)}, could not be allocated")
    return y
