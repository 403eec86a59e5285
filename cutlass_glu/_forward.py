"""The forward, on whichever backend takes it."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _dual_gemm, _fallback, _plain
from ._arguments import Call, Tensors, check
from ._codegen.tiles import Pass
from ._gates.definition import DEFINED, require_current
from ._jit.toolchain import NoKernelError
from ._padding import MIN_ROWS_TO_PAD_WEIGHT, as_rows, new_aligned, new_padded, padded, without_padding


def _run_declined(call: Call, backend: str) -> Tensor:
    prepared = _dual_gemm.prepare(call, backend)
    if prepared is None:
        return _fallback.run(call)
    y = _dual_gemm.try_run(prepared, call.activation.name, call.layout, "dual_gemm")
    if y is None:
        # Only allocating y can have failed. From here, that raises torch's own error.
        call.tensors.x.new_empty(call.y_shape)
        raise RuntimeError(f"y, of shape {list(call.y_shape)}, could not be allocated")
    return y


def glu(tensors: Sequence[Any], activation: str, layout: str | None, backend: str) -> Tensor:
    """`tensors` are x, w, v, b and c, not yet checked."""
    if DEFINED:
        require_current(activation.lower())
    try:
        y = _dual_gemm.try_run(tensors, activation, layout, backend)
        return _run_declined(check(Tensors(*tensors), activation, layout), backend) if y is None else y
    except NoKernelError as error:
        _dual_gemm.report(error, backend)
    return _fallback.run(check(Tensors(*tensors), activation, layout))


def glu_into(y: Tensor, call: Call, backend: str, branches: tuple[Tensor, Tensor] | None = None) -> None:
    """Fills the matrix y, and `branches` if they are given."""
    purpose = Pass.FORWARD if branches is None else Pass.SAVE
    if _dual_gemm.run_pass(call, backend, purpose, (*(branches or (None, None)), y)):
        return
    if branches is None:
        branches = _plain.branches(call)
    else:
        _fallback.store_branches(call, *branches)
    _fallback.apply_gate(call.activation, *branches, y)


def new_branches(call: Call) -> tuple[Tensor, Tensor]:
    """The same on every backend, since a checkpoint may run its forward again under another."""
    x = call.tensors.x
    m, n = math.prod(x.shape[:-1]), call.n
    return new_aligned(x, m, n), new_aligned(x, m, n)


def layer(call: Call, backend: str, branches: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """The output, after the down projection if the call has one."""
    x, n = call.tensors.x, call.n
    out = x.new_empty(call.output_shape)
    rows = as_rows(out)
    if call.down is None:
        glu_into(rows, call, backend, branches)
    elif rows.shape[0] < MIN_ROWS_TO_PAD_WEIGHT:
        y = x.new_empty(rows.shape[0], n)
        glu_into(y, call, backend, branches)
        _fallback.linear_into(rows, y, *call.down)
    else:
        y = new_padded(x, rows.shape[0], n, zeroed=True)
        glu_into(without_padding(y, n), call, backend, branches)
        _fallback.linear_into(rows, y, padded(call.down.weight, zeroed=True), call.down.bias)
    return out


def saving_forward(call: Call, backend: str) -> tuple[Tensor, ...]:
    """The output, the gate and the value."""
    branches = new_branches(call)
    return layer(call, backend, branches), *branches
