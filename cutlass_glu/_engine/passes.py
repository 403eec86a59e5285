"""The forward, and the steps of the backward, each on whichever backend takes it.

Host time is most of a small call's cost. So each offers its arguments to the library as they are, and only
after that has declined does Python look for an error, a copy or the fallback.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._codegen.activations import Activation
from .._codegen.tiles import Pass
from .._gates.definition import DEFINED, find_activation, require_current
from .._spec import formula
from .._spec.layer import Layer, check
from .._spec.layouts import as_rows, halves, merge, side_by_side
from .._torch import allows_fp16_accumulation, without_views
from . import fallback, float8, padding, routing
from .backend import overrides
from .gemms import Gemms
from .jit.loading import load_missing_kernel, warn_once
from .jit.toolchain import NoKernelError
from .library import BUILT_IN_GATES, GATE_INDICES, LAYOUT_INDICES, OPS, describe_gpu, gate_index, native
from .misfits import is_loadable
from .padding import ALIGNMENT, MIN_ROWS_TO_PAD, without_padding

Writes = Sequence[Tensor | None]  # The gate and the value, or their gradients; then y.


def _is_declined(found: Any) -> bool:
    verdict = found[0] if isinstance(found, tuple) else found
    return verdict is None or verdict is False


def launch(name: str, backend: str, *arguments: Any) -> Any:
    """The op's result. False or None if the library declines, or lacks a user's kernel that cannot be had."""
    try:
        while _is_declined(found := OPS[name](*arguments)) and load_missing_kernel():
            pass
        return found
    except NoKernelError as error:
        if backend == "dual_gemm":
            raise routing.refusal(str(error)) from None
        warn_once(error)
        return None


def _try_gemm(
    layer: Layer, known: Activation, purpose: Pass, reads: Writes, writes: Writes, backend: str, weighs: bool
) -> bool:
    """With `weighs`, the library declines where it expects the fallback to be faster."""
    if backend == "fallback" or not layer.x.is_cuda or (index := gate_index(known)) is None:
        return False
    if layer.x.dtype is torch.float16:
        native.allow_half_sums(allows_fp16_accumulation())
    operands = layer.x, layer.w, layer.v, layer.b, layer.c, layer.low_x, layer.low_w, layer.low_v
    options = int(purpose), index, LAYOUT_INDICES[layer.layout], overrides.kernel, weighs
    return bool(launch("_gemm_pass", backend, *operands, *reads, *writes, *options))


def _try_gate(name: str, activation: Activation, gate: Tensor, *others: Tensor | None) -> bool:
    if not gate.is_cuda or (index := gate_index(activation)) is None:
        return False
    gpu = describe_gpu(gate.get_device())
    has_kernel = not isinstance(gpu, str) and gpu.capability >= native.MIN_CAPABILITY
    return has_kernel and bool(launch(name, "auto", gate, *others, index))


def _loadable(tensor: Any) -> Any:
    return tensor if tensor is None or is_loadable(tensor) else padding.aligned_copy(tensor)


def run_pass(
    layer: Layer, activation: Activation, backend: str, purpose: Pass, writes: Writes, dy: Any = None
) -> bool:
    """Runs a dual GEMM of the backward that fills `writes`, unless the call is one for the fallback."""
    if layer.x.dtype is torch.float32:  # TF32 has kernels only for the forward.
        return False
    if _try_gemm(layer, activation, purpose, (dy, None), writes, backend, backend == "auto"):
        return True
    if (prepared := routing.prepare(layer, activation, backend, purpose)) is None:
        return False
    has_run = _try_gemm(prepared, activation, purpose, (_loadable(dy), None), writes, backend, weighs=False)
    if not has_run and backend == "dual_gemm":
        raise routing.refusal(routing.DECLINED)
    return has_run


def run_down(
    activation: Activation, backend: str, dout: Tensor, down: Tensor, branches: Writes, writes: Writes
) -> bool:
    """Runs `dout @ down` with the gate's backward as its epilogue, unless that is slower or has no kernel."""
    if _try_gemm(Layer(dout, down), activation, Pass.DOWN, branches, writes, backend, backend == "auto"):
        return True
    if backend != "dual_gemm" or not dout.is_cuda or dout.dtype is torch.float32:
        return False
    dout, down, *branches = map(_loadable, (dout, down, *branches))
    return _try_gemm(Layer(dout, down), activation, Pass.DOWN, branches, writes, backend, weighs=False)


def apply_gate(activation: Activation, gate: Tensor, value: Tensor, y: Tensor) -> None:
    if not _try_gate("_gate_pass", activation, gate, value, y):
        fallback.apply_gate(activation, gate, value, y)


def fused_gate(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    """As `formula.apply_gate`, but by the gate kernel where there is one."""
    y = gate.new_empty(gate.shape)
    apply_gate(activation, as_rows(gate), as_rows(value), as_rows(y))
    return y


def gate_backward(
    activation: Activation, gate: Tensor, value: Tensor, dy: Tensor, writes: Writes, sums: Writes
) -> None:
    """Fills those of `writes`, and of the first two's column sums, that are given. y may be dy."""
    if not _try_gate("_gate_backward", activation, gate, value, dy, *writes, *sums):
        fallback.gate_backward(activation, gate, value, dy, writes)
        _add_up(writes, sums)


def _add_up(writes: Writes, sums: Writes) -> None:
    for matrix, total in zip(writes, sums, strict=False):
        if total is not None and matrix is not None:
            torch.sum(matrix, 0, out=total)


def new_branches(layer: Layer) -> tuple[Tensor, Tensor]:
    """The same on every backend, since a checkpoint may run its forward again under another."""
    m, n = math.prod(layer.x.shape[:-1]), layer.n()
    return padding.new_aligned(layer.x, m, n), padding.new_aligned(layer.x, m, n)


def _run_prepared(prepared: Layer, activation: Activation, backend: str, saves: bool) -> Any:
    """As `forward`, or None for the fallback."""
    x, w, v, b, c, down, down_bias, _, layout, _, _, *others = prepared
    options = gate_index(activation), LAYOUT_INDICES[layout], overrides.kernel, False
    name = "_saving_dual_gemm" if saves else "_dual_gemm"
    if not _is_declined(found := launch(name, backend, x, w, v, b, c, *options, down, down_bias, *others)):
        return found
    if backend == "dual_gemm":
        held = [prepared.output_shape(), () if down is None else down.shape]
        routing.refuse_declined(x, held, x.shape[:-1].numel(), x.shape[-1] + 3 * prepared.n())
    return None


def _run_fallback(layer: Layer, activation: Activation, backend: str, saves: bool) -> Any:
    if layer.scales():
        return formula.run(float8.for_fallback(layer), activation, fused_gate, float8.linear)
    x, down, n, leading = layer.x, layer.down, layer.n(), layer.x.shape[:-1]
    m = math.prod(leading)
    if down is not None and n % ALIGNMENT and m >= MIN_ROWS_TO_PAD:
        y, down = padding.new_padded(x, m, n, zeroed=True), padding.padded(down, zeroed=True)
        rows, y = without_padding(y, n), y.view(*leading, y.shape[1])
    else:
        y = x.new_empty((*leading, n))
        rows = y if len(leading) == 1 else y.view(m, n)

    branches = new_branches(layer) if saves and x.is_cuda else ()  # Elsewhere their strides do not matter.
    if branches:
        fallback.store_branches(layer, *branches)
    gate, value = branches = branches or formula.branches(layer)
    apply_gate(activation, gate, value, rows)
    out = y if down is None else Gemms(backend).linear(y, down, layer.down_bias)
    return (out, *branches) if saves else out


def _declined_forward(layer: Layer, backend: str, saves: bool) -> Any:
    check(layer)
    activation = find_activation(layer.activation)
    prepared = routing.prepare(layer, activation, backend, Pass.SAVE if saves else Pass.FORWARD)
    found = None if prepared is None else _run_prepared(prepared, activation, backend, saves)
    return _run_fallback(layer, activation, backend, saves) if found is None else found


def forward(arguments: Sequence[Any], backend: str, saves: bool = False) -> Any:
    """The output, or with `saves` that, the gate and the value. It takes a Layer's items, yet unchecked."""
    x, w, v, b, c, down, down_bias, activation, layout, _, _, *others = arguments
    index = GATE_INDICES.get(activation) if x.is_cuda and backend != "fallback" else None
    if (
        index is not None
        and layout in LAYOUT_INDICES
        and ((dtype := x.dtype) is not torch.float32 or routing.allows_tf32())
    ):
        if activation in DEFINED:
            require_current(activation)
        if dtype is torch.float16:
            native.allow_half_sums(allows_fp16_accumulation())
        try:
            found = OPS["_saving_dual_gemm" if saves else "_dual_gemm"](
                x, w, v, b, c, index, LAYOUT_INDICES[layout], overrides.kernel, backend == "auto",
                down, down_bias, *others,
            )  # fmt: skip
        except RuntimeError:  # A sparse tensor, for one.
            check(Layer._make(arguments))
            raise
        if (found[0] if saves else found) is not None:
            return found
    with without_views():  # Autograd forbids writing to an output that is a view.
        return _declined_forward(Layer._make(arguments), backend, saves)


class Call(NamedTuple):
    """What a backward knows of its forward, beside the saved tensors."""

    needs: Layer
    bits: int  # Of `needs`, one for each tensor; or 0 if the branches' gradients are not needed.
    activation: str
    layout: Any
    backend: Any
    split: int  # Of the low-rank term.
    rows: int  # Of w.
    x_shape: Any = None
    float32: int = 0  # The bits of those that were float32 before autocast.
    is_scaled: bool = False  # The three scales are then saved in place of the branches.

    def unpacked(self, saved: list[Any]) -> tuple[Layer, list[Tensor]]:
        """What was kept, and the branches. It empties `saved`."""
        x, w, v, b, c, down, low_x, low_w, low_v, *branches = saved
        saved.clear()
        options = self.activation, self.layout, None, self.backend
        if self.is_scaled:
            return Layer(x, w, v, b, c, down, None, *options, low_x, low_w, low_v, *branches), []
        # The compiler of torch 2.10 makes a tuple of the branches, which could not be cleared.
        return Layer(x, w, v, b, c, down, None, *options, low_x, low_w, low_v), [*branches]


def backward(dout: Tensor, saved: list[Any], call: Call) -> Any:
    """The gradients as a Layer, from one call of the library; or None, and then the steps must give them.

    `saved` is as the node saves it, and is emptied once that is spent.
    """
    x, w, v, _, _, down, low_x, low_w, low_v, *branches = saved
    _, bits, activation, layout, backend, split, _, _, float32, is_scaled = call
    index = GATE_INDICES.get(activation) if branches and dout.is_cuda and backend != "fallback" else None
    if index is None or is_scaled:
        return None
    has_run, dx, dw, rows, dv, db, dc, d_down, d_low_x, d_low_w, d_low_v = OPS["_backward"](
        dout, *branches, x, w, v, down, low_x, low_w, low_v,
        split, bits, float32, index, LAYOUT_INDICES[layout], overrides.kernel, backend == "auto",
    )  # fmt: skip
    if not has_run:
        return None
    del branches, saved[:]
    if rows is not None:
        dw = torch.mm(dw, rows)
        dw = dw if dw.shape[0] == call.rows else dw[: call.rows]  # Without the padding's rows.
    db, dc = (merge(db, dc, layout), None) if layout and db is not None else (db, dc)
    return Layer(dx, dw, dv, db, dc, d_down, None, None, None, None, None, d_low_x, d_low_w, d_low_v)


def cast_together(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Without gradients. Float32 tensors on a GPU take one launch."""
    is_fit = tensors and tensors[0].is_cuda and BUILT_IN_GATES and dtype.itemsize == 2
    results: list[Tensor] = OPS["_cast"](tensors, dtype is torch.bfloat16) if is_fit else []
    return results or [tensor.detach().to(dtype) for tensor in tensors]


class BranchGradients(NamedTuple):
    """What the gate's backward yields, as far as it is wanted. The matrices are padded."""

    of_w: Any  # The gradient of x @ w.T. With a merged w, its two branches lie side by side.
    of_v: Any
    y: Any
    db: Any  # Of the gate's bias, also when it is merged.
    dc: Any


def new_gradients(dout: Tensor, n: int, layout: str | None, wanted: Sequence[bool]) -> BranchGradients:
    m, width = dout.shape[0], padding.padded_width(n, dout) if n % ALIGNMENT else n
    shapes = (m, 2 * width if layout else width), (m, width), (m, width), (n,), (n,)
    return BranchGradients(*[dout.new_empty(shapes[i]) if wanted[i] else None for i in range(len(shapes))])


def branch_gradients(
    dout: Tensor, branches: Sequence[Tensor], kept: Layer, n: int, wanted: Sequence[bool]
) -> BranchGradients:
    """Without the saved `branches`, it computes them again from `kept`, which also names the backend."""
    activation, backend, down = find_activation(kept.activation, is_new_use=False), kept.backend, kept.down
    d_gate, d_value, y, *sums = results = new_gradients(dout, n, kept.layout, wanted)
    if kept.layout and d_gate is not None:
        d_gate, d_value = halves(d_gate, side_by_side(kept.layout), dim=1)
    writes = [d_gate, d_value, y]
    if n % ALIGNMENT:
        writes = [None if matrix is None else without_padding(matrix, n) for matrix in writes]

    if d_gate is None and d_value is None:
        if branches or not run_pass(kept, activation, backend, Pass.FORWARD, writes):
            gate, value = branches or formula.branches(kept)
            apply_gate(activation, gate, value, writes[2])
        return results

    dy, is_done = dout, False
    if down is not None:
        wide, product = down, writes[2]  # y then replaces dy there, element by element.
        if n % ALIGNMENT and dout.shape[0] >= MIN_ROWS_TO_PAD:
            wide, product = padding.padded(down, zeroed=False), y
            down = without_padding(wide, n)
        is_done = len(branches) > 0 and run_down(activation, backend, dout, down, branches, writes)
        if not is_done:
            dy = Gemms(backend).product((dout, wide), out=product)
            dy = dy if wide is down else dy[:, :n]
    if is_done or (not branches and run_pass(kept, activation, backend, Pass.RECOMPUTE, writes, dy)):
        _add_up(writes, sums)
    else:
        gate, value = branches or formula.branches(kept)
        gate_backward(activation, gate, value, dy, writes, sums)
    return results
