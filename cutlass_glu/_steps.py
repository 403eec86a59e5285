"""The steps of training as private ops, so that torch.compile and dispatch modes see each as a whole.

They take what the functions behind them take. `backend` is None where the setting at run time decides.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _backward, _forward
from ._arguments import Call, LayerArguments, known_activation
from ._backend import current_backend, overrides
from ._backward import BranchGradients, BranchInputs, Source
from ._codegen.activations import Activation
from ._padding import padded_width

LAYER_SCHEMA = (
    "Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor? down, Tensor? down_bias, str activation, "
    "str? layout, bool recompute, str? backend, Tensor? low_x=None, Tensor? low_w=None, Tensor? low_v=None"
)

_BACKEND_NOTE = "_cutlass_glu_backend"

_registrations = torch.library.Library("cutlass_glu", "FRAGMENT")


def _refuse_gradients(*_: Any) -> None:
    raise RuntimeError(
        "a traced backward of cutlass_glu cannot be differentiated; trace with create_graph=True"
    )


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], is_backward: bool = True) -> Any:
    def run_as_traced(*arguments: Any) -> Any:
        with torch._C._DisableAutocast():  # A compiled backward may be called inside one.
            return run(*arguments)

    name = _registrations.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _registrations.impl(name, run_as_traced, "CompositeExplicitAutograd")
    if is_backward:
        torch.library.register_autograd(f"cutlass_glu::{name}", _refuse_gradients, lib=_registrations)
    torch.library.register_fake(f"cutlass_glu::{name}", fake, lib=_registrations)
    return getattr(torch.ops.cutlass_glu, name).default


def _run_saving_forward(*arguments: Any) -> tuple[Tensor, ...]:
    given = LayerArguments(*arguments)
    outputs = _forward.saving_forward(given.checked(), given.backend or current_backend())
    if given.backend is None and overrides.backend:
        # A graph has no other place in which to hand the thread's setting to its backward.
        setattr(outputs[1].untyped_storage(), _BACKEND_NOTE, overrides.backend)
    return outputs


def _fake_saving_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = LayerArguments(*arguments).checked()
    return call.tensors.x.new_empty(call.output_shape), *_forward.new_branches(call)


_saving_forward = _define(
    f"_saving_forward({LAYER_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_saving_forward,
    _fake_saving_forward,
    is_backward=False,  # Its gradient is registered in _op.py.
)


def saving_forward(call: Call, backend: str | None) -> tuple[Tensor, ...]:
    return tuple(_saving_forward(*LayerArguments.of(call, False, backend)))


def _as_outputs(gradients: BranchGradients, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _run_branch_gradients(
    dout: Tensor,
    kept: Sequence[Any],
    down: Tensor | None,
    n: int,
    activation: str,
    layout: str | None,
    backend: str | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    known = known_activation(activation)
    source = (kept[0], kept[1]) if len(kept) == 2 else BranchInputs(*kept).as_call(known, layout)
    backend = backend or getattr(kept[0].untyped_storage(), _BACKEND_NOTE, None) or current_backend()
    gradients = _backward.branch_gradients(dout, source, down, known, layout, backend, wanted, n)
    if (width := padded_width(n, dout)) != n:  # An op must return the same values each time.
        for matrix in (gradients.of_w, gradients.of_v, gradients.y):
            if matrix is not None:
                matrix.unflatten(1, (matrix.shape[1] // width, width))[..., n:].zero_()
    return _as_outputs(gradients, dout)


# `kept` is the gate and the value, or `BranchInputs`.
_branch_gradients = _define(
    "_branch_gradients(Tensor dout, Tensor?[] kept, Tensor? down, SymInt n, str activation, str? layout, "
    "str? backend, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_branch_gradients,
    lambda dout, kept, down, n, activation, layout, backend, wanted: _as_outputs(
        BranchGradients.new(dout, n, layout, wanted), dout
    ),
)


def branch_gradients(
    dout: Tensor,
    source: Source,
    down: Tensor | None,
    activation: Activation,
    layout: str | None,
    backend: str | None,
    wanted: Sequence[bool],
    n: int,
) -> BranchGradients:
    kept = tuple(BranchInputs.of(source)) if isinstance(source, Call) else source
    outputs = _branch_gradients(dout, kept, down, n, activation.name, layout, backend, wanted)
    return BranchGradients._make(
        output if wants else None for output, wants in zip(outputs, wanted, strict=True)
    )


input_gradient = _define(
    "_input_gradient(Tensor of_w, Tensor? of_v, Tensor w, Tensor? v, str? layout) -> Tensor",
    _backward.input_gradient,
    lambda of_w, of_v, w, v, layout: w.new_empty(of_w.shape[0], w.shape[1]),
)
weight_gradient = _define(
    "_weight_gradient(Tensor gradient, Tensor x, SymInt rows, str? layout) -> Tensor",
    _backward.weight_gradient,
    lambda gradient, x, rows, layout: x.new_empty(rows, x.shape[1]),
)
