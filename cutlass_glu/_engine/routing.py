"""Says how a call would run, and why. The library makes the same decision for itself when it is called."""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from .._codegen.activations import Activation
from .._codegen.tiles import Format, Pass
from .._spec.layer import Layer, autocast_dtype
from .._spec.scales import SCALES
from .._torch import allows_fp16_accumulation, current_raw_stream
from .backend import PLANNER_CHOICE, overrides
from .jit.toolchain import find_toolchain
from .library import BUILT_IN_GATES, LAYOUT_INDICES, MISSING, describe_gpu, gate_index, native
from .padding import ALIGNMENT, aligned_copy

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)  # That kernels read.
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
    raise refusal("the library declined a call that was routed to it")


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


def is_empty(layer: Layer, rows: int) -> bool:
    """Whether some product has nothing to do. Only the dense 16-bit kernels take such a call."""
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


def is_loadable(tensor: Tensor) -> bool:
    return native.is_loadable(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize)


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1


def _as_cast(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors, with the strides that autocast will give them."""
    scales = layer.scales()
    return {
        name: given
        if given.dtype == dtype or name in scales
        else torch.empty_like(given, dtype=dtype, device="meta")
        for name, given in layer.tensors().items()
    }


def _misfit_scales(layer: Layer) -> dict[str, Tensor]:
    return {SCALES[name]: scale for name, scale in layer.scales().items() if scale.dtype not in _SCALE_DTYPES}


def _misfits(layer: Layer, dtype: torch.dtype) -> dict[str, Tensor]:
    ours = layer._replace(down=None, down_bias=None) if layer.down_scale is None else layer
    return _misfit_scales(layer) | {
        name: tensor
        for name, tensor in _as_cast(ours, dtype).items()
        if not (tensor.is_contiguous() if name in ("b", "c", "down_bias") else is_loadable(tensor))
    }


def can_be_gathered(x: Tensor) -> bool:
    stride = next((x.stride(dim) for dim in reversed(range(x.dim() - 1)) if x.shape[dim] > 1), 0)
    span = 2 * ((math.prod(x.shape[:-1]) - 1) * stride + x.shape[-1])
    return is_loadable(x) and span <= native.MAX_GATHERED_BYTES


def expert_passes(layer: Layer, dtype: torch.dtype) -> tuple[list[Pass], dict[str, Tensor]]:
    """The pass of each GEMM, which goes by how its weights are stored; and the tensors that need a copy."""
    tensors, misfits, orders = _as_cast(layer, dtype), _misfit_scales(layer), {}
    for name in ("w", "v", "down"):
        if (weight := tensors.get(name)) is not None:
            layout = LAYOUT_INDICES[layer.layout if name == "w" else None]
            orders[name] = native.expert_order(
                weight.data_ptr(), weight.shape, weight.stride(), layout, weight.itemsize
            )
    if orders["w"] != orders.get("v", orders["w"]):  # One kernel reads both, and a copy is never by K.
        orders |= {name: None for name in ("w", "v") if orders[name]}
    for name, tensor in tensors.items():
        if name == "x":
            fits = can_be_gathered(tensor)
        else:
            fits = orders[name] is not None if name in orders else tensor.is_contiguous()
        if not fits:
            misfits[name] = tensor
    up = Pass.EXPERT_UP_BY_K if orders["w"] else Pass.EXPERT_UP
    down = Pass.EXPERT_DOWN_BY_K if orders.get("down") else Pass.EXPERT_DOWN
    return [up, down] if "down" in orders else [up], misfits


def _is_slow_for_cublas(matrix: Tensor, k: int) -> bool:
    """It reads a transposed matrix at full speed, and torch copies for it what has no even rows."""
    matrix = matrix.mT if _is_transposed(matrix) else matrix
    is_aligned = is_loadable(matrix) if matrix.stride(-1) == 1 else k % ALIGNMENT == 0
    return (matrix.dim() <= 2 or matrix.is_contiguous()) and not is_aligned


def _copy_microseconds(misfits: dict[str, Tensor], device: "native.Device") -> float:
    return sum(native.copy_microseconds(t.numel(), _is_transposed(t), device) for t in misfits.values())


def _why_not_worth_it(verdict: "native.Verdict", k: int, half_sums: bool) -> str:
    if verdict == native.Verdict.INACCURATE and k <= native.MAX_ACCURATE_K:
        return "where M or N is 1, eager PyTorch keeps all of float32's bits, and the kernel would not"
    if verdict == native.Verdict.INACCURATE:
        return f"K is {k}, and past {native.MAX_ACCURATE_K} the kernel's error may exceed eager PyTorch's"
    setting = ", with torch's allow_fp16_accumulation on" * half_sums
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


def _not_worth_it(reason: str, misfits: Collection[str]) -> Explanation:
    copies = f"the kernel would need a copy of {', '.join(misfits)}, for their strides or alignment"
    return _fallback(reason, *[copies] * bool(misfits))


def route_on(
    layer: Layer,
    dtype: torch.dtype,
    device: "native.Device",
    only_if_faster: bool,
    purpose: Pass = Pass.FORWARD,
) -> Explanation:
    """The part of `route` that depends on the GPU."""
    misfits, extents, form = _misfits(layer, dtype), _extents(layer), _format(layer, "w", dtype)
    feeds_float8 = layer.down_scale is not None
    if (form is not Format.HALF or feeds_float8) and is_empty(layer, extents[0]):
        return Explanation("dual_gemm")
    copying = _copy_microseconds(misfits, device)
    is_slow = any(_is_slow_for_cublas(misfits[name], extents[2]) for name in misfits.keys() & {"x", "w", "v"})
    half_sums = dtype is torch.float16 and allows_fp16_accumulation()
    options = overrides.kernel, only_if_faster and not feeds_float8, copying, is_slow, half_sums
    decision = native.decide(purpose, extents, device, *options, format=form, feeds_float8=feeds_float8)
    plan = decision.plan
    if plan is None:
        return _fallback(_why_no_plan(layer, device, purpose, form))
    if feeds_float8:
        form, sizes = _format(layer, "down", dtype), (extents[0], layer.down.shape[0], extents[1], 0)
        if native.decide(Pass.LINEAR, sizes, device, overrides.kernel, format=form).plan is None:
            return _fallback(_why_no_plan(layer, device, Pass.LINEAR, form))
    if decision.takes_kernel:
        return Explanation("dual_gemm", plan.kernel, copies=tuple(misfits))
    return _not_worth_it(_why_not_worth_it(decision.verdict, extents[2] + extents[3], half_sums), misfits)


def route_experts_on(
    layer: Layer, dtype: torch.dtype, device: "native.Device", only_if_faster: bool, rows: int
) -> Explanation:
    """As `route_on`. Both GEMMs must take a kernel, and the first one's is named."""
    if is_empty(layer, rows):
        return Explanation("dual_gemm")
    (purposes, misfits), kernels = expert_passes(layer, dtype), []
    gemms = [(layer.n(), layer.x.shape[-1], ("w", "v")), (layer.output_shape()[-1], layer.n(), ("down",))]
    for purpose, (n, k, weights) in zip(purposes, gemms, strict=False):
        copied = {name: misfits[name] for name in weights if name in misfits}
        options = overrides.kernel, only_if_faster, _copy_microseconds(copied, device)
        form, feeds_float8 = (
            _format(layer, weights[0], dtype),
            "w" in weights and layer.down_scale is not None,
        )
        decision = native.decide(
            purpose,
            (rows, n, k, 0),
            device,
            *options,
            experts=layer.w.shape[0],
            format=form,
            feeds_float8=feeds_float8,
        )
        if decision.plan is None:
            return _fallback(_why_no_plan(layer, device, purpose, form))
        if not decision.takes_kernel:
            return _not_worth_it(_why_not_worth_it(decision.verdict, k, half_sums=False), copied)
        kernels.append(decision.plan.kernel)
    return Explanation("dual_gemm", kernels[0], copies=tuple(misfits))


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
    if expert_rows is not None:
        return route_experts_on(layer, dtype, gpu, backend == "auto", expert_rows)
    return route_on(layer, dtype, gpu, backend == "auto", purpose)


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
        copy = dict.fromkeys(SCALES.values(), Tensor.float)
        copies = {name: copy.get(name, aligned_copy)(getattr(layer, name)) for name in explanation.copies}
        return layer._replace(**copies) if explanation.kernel else None
    if backend == "dual_gemm":
        raise refusal(*explanation.reasons)
    return None
