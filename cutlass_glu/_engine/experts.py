"""Both passes of experts. As in `passes`, the library gets the arguments before Python looks at them."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._codegen.activations import Activation
from .._gates.definition import DEFINED, find_activation, require_current
from .._spec.layouts import as_rows
from .._spec.routed import FACTORS, Routed, check_routed, with_options
from .._torch import without_autocast
from . import expert_backward, expert_fallback, routing
from .backend import overrides
from .library import GATE_INDICES, LAYOUT_INDICES, OPS, gate_index
from .misfits import can_be_gathered
from .padding import aligned_copy
from .passes import launch

_LOW_RANK = "no kernel of the experts takes LoRA's factors; for inference, merge the adapters"
# Tensor cores truncate as they add. Over more of an expert's rows, that would show in a float16 gradient.
_MAX_FLOAT16_TOKENS = 2**19


def forward(routed: Routed, backend: str, saves: bool = False) -> tuple[Tensor, Any]:
    """The output, and if it `saves`, the branches. The backward of either backend reads those of both."""
    layer, ids, weights, offsets, *_ = routed
    x, w, v, b, c, down, down_bias, activation, layout, *_, w_scale, v_scale, down_scale = layer
    index = GATE_INDICES.get(activation) if x.is_cuda and backend != "fallback" else None
    if index is not None and layout in LAYOUT_INDICES and not routed.factors():
        if activation in DEFINED:
            require_current(activation)
        try:
            out, branches = OPS["_run_experts"](
                x, w, v, b, c, down, down_bias, ids, weights, offsets,
                index, LAYOUT_INDICES[layout], overrides.kernel, saves, backend == "auto",
                w_scale, v_scale, down_scale,
            )  # fmt: skip
        except RuntimeError:  # A sparse tensor, for one.
            check_routed(routed)
            raise
        if out is not None:
            return out, branches
    return _declined(routed, backend, saves)


def explain(routed: Routed, backend: str, autocast: Any = None) -> routing.Explanation:
    """How `forward` would run a call that has been checked."""
    if routed.factors():
        return routing.Explanation("fallback", reasons=(_LOW_RANK,))
    activation = find_activation(routed.layer.activation)
    return routing.route(routed.layer, activation, backend, autocast=autocast, expert_rows=routed.rows())


def _refuse_declined(routed: Routed, results: Iterable[Sequence[int]], row_width: int) -> NoReturn:
    routing.refuse_declined(routed.layer.x, results, routed.rows(), row_width)


def _prepared(routed: Routed, activation: Activation, backend: str) -> Routed | None:
    """The call as the kernels can read it, or None for the fallback."""
    if routed.factors():
        if backend == "dual_gemm":
            raise routing.refusal(_LOW_RANK)
        return None
    layer = routing.prepare(routed.layer, activation, backend, expert_rows=routed.rows())
    if layer is None:
        return None
    return Routed(layer, **{name: tensor.contiguous() for name, tensor in routed.routing().items()})


def _operands(routed: Routed) -> tuple[Any, ...]:
    return routed.tensors()[: -len(FACTORS)]


def _declined(routed: Routed, backend: str, saves: bool) -> tuple[Tensor, Any]:
    check_routed(routed)
    activation = find_activation(routed.layer.activation)
    if ready := _prepared(routed, activation, backend):
        options = gate_index(activation), LAYOUT_INDICES[routed.layer.layout], overrides.kernel, saves, False
        scales = ready.layer.w_scale, ready.layer.v_scale, ready.layer.down_scale
        out, branches = launch("_run_experts", backend, *_operands(ready), *options, *scales) or (None, None)
        if out is not None:
            return out, branches
        if backend == "dual_gemm":
            shape = routed.layer.output_shape()
            _refuse_declined(routed, [shape], (1 + 2 * saves) * routed.layer.n() + shape[-1])
    with without_autocast():
        return expert_fallback.run(routed, activation, saves)


def gradients(
    routed: Routed, dout: Tensor, branches: Any, needs: Sequence[bool], backend: str
) -> list[Tensor]:
    """Those of the tensors that `needs` flags. `branches` are those that the forward kept, if any."""
    activation = find_activation(routed.layer.activation, is_new_use=False)
    if backend == "auto" and dout.dtype is torch.float16 and dout.shape[:-1].numel() > _MAX_FLOAT16_TOKENS:
        backend = "fallback"
    may_launch = dout.is_cuda and backend != "fallback" and not routed.factors() and not routed.scales()
    index = gate_index(activation) if may_launch else None

    def by_kernels(tensors: Sequence[Any], rows: Tensor) -> list[Tensor]:
        bits = sum(1 << place for place, is_needed in enumerate(needs) if is_needed)
        options = index, LAYOUT_INDICES[routed.layer.layout], overrides.kernel
        _, *found = launch("_experts_backward", backend, *tensors, *options, rows, branches, bits) or (False,)
        return [gradient for gradient in found if gradient is not None]

    if index is not None:
        if found := by_kernels(_operands(routed), rows := as_rows(dout)):
            return found
        if ready := _prepared(routed, activation, backend):
            rows = rows if can_be_gathered(rows) else aligned_copy(rows)
            if found := by_kernels(_operands(ready), rows):
                return found
            if backend == "dual_gemm":
                shapes = (tensor.shape for tensor in compress(routed.tensors(), needs))
                _refuse_declined(routed, shapes, 5 * routed.layer.n() + routed.layer.x.shape[-1])
    with without_autocast():  # The backward has the forward's dtype, wherever it is called.
        return expert_backward.gradients(routed, activation, dout, branches, with_options(needs, "", None))
