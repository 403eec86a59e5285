"""Decides between the dual GEMM and the fallback, and says why."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._arguments import Call, autocast_dtype
from ._backend import PLANNER_CHOICE, overrides
from ._codegen.tiles import Pass
from ._jit.toolchain import find_toolchain
from ._library import BUILT_IN_GATES, GATE_INDICES, MISSING, describe_gpu, native
from ._padding import ALIGNMENT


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


def refusal(reasons: tuple[str, ...]) -> RuntimeError:
    return RuntimeError(f"the backend is dual_gemm, which cannot run this call: {'; '.join(reasons)}")


def _extents(call: Call) -> tuple[int, int, int, int]:
    """M, N, K, and the rank of the low-rank term."""
    *leading, n = call.y_shape
    return math.prod(leading), n, call.tensors.x.shape[-1], call.low_rank.x.shape[-1] if call.low_rank else 0


def _unmet_conditions(call: Call, dtype: torch.dtype) -> list[str]:
    x = call.tensors.x
    reasons = []
    if not x.is_cuda:
        reasons.append(f"the device is {x.device}, and the kernel needs an NVIDIA GPU")
    if dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the dtype is {dtype}, and the kernel needs float16 or bfloat16")
    if MISSING:
        return [*reasons, MISSING]
    if call.activation.name not in GATE_INDICES:
        reasons.append(f"the library was built without {call.activation.name}")
    elif (
        x.is_cuda
        and GATE_INDICES[call.activation.name] >= BUILT_IN_GATES
        and isinstance(problem := find_toolchain(), str)
    ):
        reasons.append(problem)
    for name, extent in zip("MNK", _extents(call), strict=False):
        if extent > native.MAX_EXTENT:
            reasons.append(f"{name} is {extent}, past the kernel's limit of {native.MAX_EXTENT}")
    return reasons


def is_loadable(tensor: Tensor) -> bool:
    return native.is_loadable(tensor.data_ptr(), tensor.shape, tensor.stride())


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1


def _misfits(call: Call, dtype: torch.dtype) -> dict[str, Tensor]:
    misfits = {}
    for name, given in call.tensors.given().items():
        tensor = given if given.dtype == dtype else torch.empty_like(given, dtype=dtype, device="meta")
        if not (tensor.is_contiguous() if name in ("b", "c") else is_loadable(tensor)):
            misfits[name] = tensor
    return misfits


def _fallback_wins(
    call: Call, purpose: Pass, misfits: dict[str, Tensor], plan: "native.Plan", device: "native.Device"
) -> bool:
    ours = plan.microseconds + sum(
        native.copy_microseconds(tensor.numel(), _is_transposed(tensor), device)
        for tensor in misfits.values()
    )
    m, n, k, rank = _extents(call)
    # cuBLAS reads a transposed matrix at full speed, and torch copies for it what has no even rows.
    aligned = True
    for name in misfits.keys() & {"x", "w", "v"}:
        tensor = misfits[name].mT if _is_transposed(misfits[name]) else misfits[name]
        if tensor.dim() <= 2 or tensor.is_contiguous():
            aligned &= is_loadable(tensor) if tensor.stride(-1) == 1 else k % ALIGNMENT == 0
    return ours > native.fallback_microseconds(purpose, m, n, k, rank, device, aligned)


def route_on(
    call: Call,
    dtype: torch.dtype,
    device: "native.Device",
    only_if_faster: bool,
    purpose: Pass = Pass.FORWARD,
) -> Explanation:
    """The part of `route` that depends on the GPU."""
    plan = native.plan(purpose, *_extents(call), device, overrides.kernel)
    if plan is None:
        capability = f"compute capability {device.capability / 10}"
        if call.low_rank:
            return Explanation("fallback", reasons=(f"no kernel takes a low-rank term on {capability}",))
        if overrides.kernel != PLANNER_CHOICE:
            return Explanation(
                "fallback", reasons=(f"the forced kernel cannot run this shape on {capability}",)
            )
        return Explanation(
            "fallback", reasons=(f"the build has no kernel for {capability} ({native.BUILD})",)
        )
    misfits = _misfits(call, dtype)
    if only_if_faster and _fallback_wins(call, purpose, misfits, plan, device):
        reasons = ["the fallback is expected to be faster for this shape on this GPU"]
        if misfits:
            reasons.append(
                f"the kernel would need a copy of {', '.join(misfits)}, for their strides or alignment"
            )
        return Explanation("fallback", reasons=tuple(reasons))
    return Explanation("dual_gemm", plan.kernel, copies=tuple(misfits))


def route(
    call: Call,
    backend: str,
    purpose: Pass = Pass.FORWARD,
    autocast: torch.dtype | None = None,
    plain_because: str | None = None,
) -> Explanation:
    dtype = autocast_dtype(call.tensors.x, autocast)
    reasons = _unmet_conditions(call, dtype)
    if backend == "fallback":
        reasons.insert(0, "the backend is set to fallback")
    if plain_because:
        reasons.append(f"{plain_because}, and only plain torch ops give those")
    if reasons:
        return Explanation("fallback", reasons=tuple(reasons))
    gpu = describe_gpu(call.tensors.x.device.index)
    if isinstance(gpu, str):
        return Explanation("fallback", reasons=(gpu,))
    return route_on(call, dtype, gpu, backend == "auto", purpose)
