"""Says how a call would run, and why. The library makes the same decision for itself when it is called."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from .._codegen.activations import Activation
from .._codegen.tiles import Format, Pass
from .._spec.layer import Layer, autocast_dtype
from .._torch import allows_fp16_accumulation, current_raw_stream
from .backend import PLANNER_CHOICE, overrides
from .jit.toolchain import find_toolchain
from .library import BUILT_IN_GATES, MISSING, describe_gpu, gate_index, native
from .misfits import copy_microseconds, dense_misfits, expert_passes, is_slow_for_cublas, with_copies
from .padding import ALIGNMENT

DECLINED = "the library declined a call that was routed to it"
_FORBIDS_TF32 = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # It holds for cuBLAS, whatever torch says.


@dataclass(frozen=True)
class Explanation:
    """How a call would run."""

    backend: str
    """`dual_gemm` or `fallback`."""
    kernel: str | None = None
    reasons: tuple[str, ...] = ()
    """Why not `dual_gemm`."""
    copies: tuple[str, ...] = ()
    """The arguments that are copied on each call, since the kernel cannot read them where they lie."""


def _fallback(*reasons: str) -> Explanation:
    return Explanation("fallback", reasons=reasons)


def refusal(*reasons: str) -> RuntimeError:
    return RuntimeError(f"the backend is dual_gemm, which cannot run this call: {'; '.join(reasons)}")


def refuse_declined(like: Tensor, results: Iterable[Sequence[int]], rows: int, row_width: int) -> NoReturn:
    """The library cannot pass on torch's out-of-memory error. This asks for a little more than it did."""
    padding = 512
    held = [like.new_empty(shape) for shape in results]
    held[0].new_empty(rows + padding, row_width + padding)
    raise refusal(DECLINED)


def allows_tf32() -> bool:
    # This name reflects every way of making the setting. Reading `allow_tf32` can raise.
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not _FORBIDS_TF32


def _format(layer: Layer, weight: str, dtype: torch.dtype) -> Format:
    if form := layer.scale_form(weight):
        return Format.FLOAT8_BLOCKS if form == "block" else Format.FLOAT8_ROWS
    return Format.TF32 if dtype is torch.float32 else Format.HALF


def _extents(layer: Layer) -> tuple[int, int, int, int]:
    """M, N, K, and the rank of the low-rank term."""
    *leading, k = layer.x.shape
    return math.prod(leading), layer.n(), k, 0 if layer.low_x is None else layer.low_x.shape[-1]


def _is_empty(layer: Layer, rows: int) -> bool:
    """Whether some product has nothing to do."""
    return rows == 0 or any(0 in weight.shape for weight in (layer.w, layer.down) if weight is not None)


def _limits(layer: Layer, expert_rows: int | None) -> list[tuple[str, int, int]]:
    """Each size by name, and the most that it may be."""
    m, n, k, _ = _extents(layer)
    if expert_rows is None:
        return [(name, size, native.MAX_EXTENT) for name, size in zip("MNK", (m, n, k), strict=True)]
    widths = zip("NKH", (n, k, layer.output_shape()[-1]), strict=True)
    return [
        ("E", layer.w.shape[0], native.MAX_EXPERTS),
        ("the number of rows", expert_rows, native.MAX_PAIRS),
        *((name, size, native.MAX_EXPERT_EXTENT) for name, size in widths),
        ("the size of x in bytes", 2 * m * (k + -k % ALIGNMENT), native.MAX_GATHERED_BYTES),
    ]


def _unmet_conditions(
    layer: Layer, activation: Activation, dtype: torch.dtype, expert_rows: int | None
) -> list[str]:
    x, reasons, index = layer.x, [], gate_index(activation)
    if not x.is_cuda or torch.version.hip:
        reasons.append(f"the device is {x.device}, and the kernel needs an NVIDIA GPU")
    may_be_tf32 = dtype is torch.float32 and expert_rows is None
    if dtype.itemsize != 2 and not (may_be_tf32 and allows_tf32()):
        unless = ', unless torch.backends.cuda.matmul.fp32_precision is "tf32"' * may_be_tf32
        reasons.append(f"the dtype is {dtype}, and the kernel needs float16 or bfloat16{unless}")
    if MISSING:
        return [*reasons, MISSING]
    if index is None:
        reasons.append(f"the library was built without {activation.name}")
    elif x.is_cuda and index >= BUILT_IN_GATES and isinstance(problem := find_toolchain(), str):
        reasons.append(problem)
    for name, extent, limit in _limits(layer, expert_rows) if x.is_cuda or expert_rows is None else ():
        if extent > limit:
            reasons.append(f"{name} is {extent}, past the kernel's limit of {limit}")
    return reasons


@dataclass(frozen=True)
class _Gemm:
    """One of a layer's GEMMs that needs a kernel, as the planner is asked about it."""

    purpose: Pass
    extents: tuple[int, int, int, int]
    form: Format
    experts: int = 0
    feeds_float8: bool = False  # Whether it rounds y for a float8 down.
    is_weighed: bool = True  # Against the fallback, by `auto`. The rest bears only on that.
    copied: dict[str, Tensor] = field(default_factory=dict)
    is_slow_for_cublas: bool = False
    half_sums: bool = False

    def decide(self, device: "native.Device", only_if_faster: bool) -> "native.Decision":
        return native.decide(
            self.purpose,
            self.extents,
            device,
            overrides.kernel,
            only_if_faster=only_if_faster and self.is_weighed,
            copy_microseconds=copy_microseconds(self.copied, device),
            slow_for_cublas=self.is_slow_for_cublas,
            half_sums=self.half_sums,
            experts=self.experts,
            format=self.form,
            feeds_float8=self.feeds_float8,
        )


def _dense_gemms(layer: Layer, dtype: torch.dtype, purpose: Pass) -> tuple[list[_Gemm], dict[str, Tensor]]:
    """And the misfits. The down projection needs a kernel only in float8."""
    m, n, k, _ = extents = _extents(layer)
    form, feeds_float8 = _format(layer, "w", dtype), layer.down_scale is not None
    if (form is not Format.HALF or feeds_float8) and _is_empty(layer, m):  # Only 16-bit kernels take that.
        return [], {}
    misfits = dense_misfits(layer, dtype)
    up = _Gemm(
        purpose,
        extents,
        form,
        feeds_float8=feeds_float8,
        is_weighed=not feeds_float8,
        copied=misfits,
        is_slow_for_cublas=any(
            is_slow_for_cublas(misfits[name], k) for name in misfits.keys() & {"x", "w", "v"}
        ),
        half_sums=dtype is torch.float16 and allows_fp16_accumulation(),
    )
    if not feeds_float8:
        return [up], misfits
    down = _Gemm(Pass.LINEAR, (m, layer.down.shape[0], n, 0), _format(layer, "down", dtype), is_weighed=False)
    return [up, down], misfits


def _expert_gemms(layer: Layer, dtype: torch.dtype, rows: int) -> tuple[list[_Gemm], dict[str, Tensor]]:
    """And the misfits, of which only a GEMM's own weights count against it."""
    if _is_empty(layer, rows):
        return [], {}
    (purposes, misfits), (_, n, k, _) = expert_passes(layer, dtype), _extents(layer)

    def gemm(purpose: Pass, n: int, k: int, *weights: str, feeds_float8: bool = False) -> _Gemm:
        copied = {name: misfits[name] for name in weights if name in misfits}
        form = _format(layer, weights[0], dtype)
        return _Gemm(purpose, (rows, n, k, 0), form, layer.w.shape[0], feeds_float8, copied=copied)

    up = gemm(purposes[0], n, k, "w", "v", feeds_float8=layer.down_scale is not None)
    if layer.down is None:
        return [up], misfits
    return [up, gemm(purposes[1], layer.down.shape[1], n, "down")], misfits


def _why_not_worth_it(verdict: "native.Verdict", gemm: _Gemm) -> str:
    k = sum(gemm.extents[2:])  # The low-rank term is more of K.
    if verdict == native.Verdict.INACCURATE and k <= native.MAX_ACCURATE_K:
        return "where M or N is 1, eager PyTorch keeps all of float32's bits, and the kernel would not"
    if verdict == native.Verdict.INACCURATE:
        return f"K is {k}, and past {native.MAX_ACCURATE_K} the kernel's error may exceed eager PyTorch's"
    setting = ", with torch's allow_fp16_accumulation on" * gemm.half_sums
    if verdict == native.Verdict.TOO_CLOSE:
        return f"the kernel is not expected to be clearly faster on this untimed kind of GPU{setting}"
    return f"the fallback is expected to be faster for this shape on this GPU{setting}"


def _why_no_plan(layer: Layer, device: "native.Device", purpose: Pass, form: Format) -> str:
    capability, refusals = f"compute capability {device.capability / 10}", device.refusals
    for index, (name, its_pass) in enumerate(zip(native.KERNELS, native.KERNEL_PASSES, strict=True)):
        if name in refusals and its_pass == purpose and overrides.kernel in (PLANNER_CHOICE, index):
            return f"CUDA refused to launch the kernel on this GPU ({refusals[name]})"
    in_format = "" if form is Format.HALF else f" in {form.family}"
    if layer.low_x is not None:
        return f"no kernel takes a low-rank term{in_format} on {capability}"
    if overrides.kernel != PLANNER_CHOICE:
        return f"the forced kernel cannot run this shape on {capability}"
    kind = f"kernel{in_format} for" if layer.w.dim() == 2 else f"kernel for experts{in_format} on"
    return f"the build has no {kind} {capability} ({native.BUILD})"


def route_on(
    layer: Layer,
    dtype: torch.dtype,
    device: "native.Device",
    only_if_faster: bool,
    purpose: Pass = Pass.FORWARD,
    expert_rows: int | None = None,
) -> Explanation:
    """The part of `route` that depends on the GPU. Every GEMM must take a kernel, and the first is named."""
    if expert_rows is None:
        gemms, misfits = _dense_gemms(layer, dtype, purpose)
    else:
        gemms, misfits = _expert_gemms(layer, dtype, expert_rows)
    kernel = None
    for gemm in gemms:
        decision = gemm.decide(device, only_if_faster)
        if decision.plan is None:
            return _fallback(_why_no_plan(layer, device, gemm.purpose, gemm.form))
        if not decision.takes_kernel:
            copies = (
                f"the kernel would need a copy of {', '.join(gemm.copied)}, for their strides or alignment"
            )
            return _fallback(_why_not_worth_it(decision.verdict, gemm), *[copies] * bool(gemm.copied))
        kernel = kernel or decision.plan.kernel
    return Explanation("dual_gemm", kernel, copies=tuple(misfits))


def route(
    layer: Layer,
    activation: Activation,
    backend: str,
    purpose: Pass = Pass.FORWARD,
    autocast: torch.dtype | None = None,
    plain_because: str | None = None,
    expert_rows: int | None = None,
) -> Explanation:
    """A layer of experts comes with `expert_rows`, those of all experts together, in place of a `purpose`."""
    dtype = autocast_dtype(layer.x.dtype, autocast)
    reasons = ["the backend is set to fallback"] * (backend == "fallback")
    reasons += _unmet_conditions(layer, activation, dtype, expert_rows)
    if plain_because:
        reasons.append(f"{plain_because}, and only plain torch ops give those")
    if reasons:
        return _fallback(*reasons)
    index = layer.x.device.index
    gpu = describe_gpu(index)
    if isinstance(gpu, str):
        return _fallback(gpu)
    if current_raw_stream:
        gpu = native.describe_stream(index, current_raw_stream(index)) or gpu
    return route_on(layer, dtype, gpu, backend == "auto", purpose, expert_rows)


def prepare(
    layer: Layer,
    activation: Activation,
    backend: str,
    purpose: Pass = Pass.FORWARD,
    expert_rows: int | None = None,
) -> Layer | None:
    """For a call that was declined: its tensors as the kernel can read them, or None for the fallback."""
    x = layer.x
    may_fit = x.is_cuda and (x.dtype.itemsize == 2 or (x.dtype is torch.float32 and allows_tf32()))
    if backend == "fallback" or (backend == "auto" and not may_fit):
        return None  # Nobody asks for the reasons.
    explanation = route(layer, activation, backend, purpose, expert_rows=expert_rows)
    if explanation.backend == "dual_gemm":
        return with_copies(layer, explanation.copies) if explanation.kernel else None
    if backend == "dual_gemm":
        raise refusal(*explanation.reasons)
    return None
