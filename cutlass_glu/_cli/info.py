"""Say whether a kernel will run here, and show the build, its kernels and the GPUs."""

import argparse
import os
import textwrap

import torch

from .. import __version__
from .._codegen.activations import ACTIVATIONS
from .._engine.backend import current_backend
from .._engine.library import MISSING, describe_gpu, native


def _usable_kernels(index: int) -> int:
    device = describe_gpu(index)
    if isinstance(device, str):
        return 0
    return sum(
        native.decide(purpose, (4096, 4096, 4096, 0), device, kernel, experts=8, format=form).takes_kernel
        for kernel, (purpose, form) in enumerate(
            zip(native.KERNEL_PASSES, native.KERNEL_FORMATS, strict=True)
        )
    )


def _describe_gpu(index: int) -> str:
    gpu, count = torch.cuda.get_device_properties(index), _usable_kernels(index)
    text = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs"
    return f"{text}; runs {count} of the kernels" if count else f"{text}; fallback only"


def _why_unusable(index: int) -> str:
    device = describe_gpu(index)
    if isinstance(device, str):
        return f"On GPU {index}, {device}. Update the driver, or install again with an older CUDA toolkit."
    if device.capability < native.MIN_CAPABILITY:
        return f"GPU {index} is too old. Use one of compute capability {native.MIN_CAPABILITY / 10} or more."
    return (
        f"The build has no kernel for GPU {index}. "
        f"Install the package again with CUTLASS_GLU_ARCHITECTURES={device.capability}."
    )


def _obstacles(gpus: range, usable: list[int], backend: str) -> list[str]:
    """Each with its remedy."""
    found = []
    if not torch.version.cuda:
        found.append("This torch was built without CUDA. Install one with CUDA, beside an NVIDIA GPU.")
    elif not gpus:
        found.append("torch finds no GPU. If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    elif not usable and not MISSING:
        found += map(_why_unusable, gpus)
    if MISSING:
        found.append(
            f"There are no kernels: {MISSING}. To build them, install the package where nvcc is on the PATH."
        )
    if backend == "fallback":
        flag = "CUTLASS_GLU_BACKEND"
        cause = flag if os.environ.get(flag) else "ONEFLOW_KERNEL_GLU_ENABLE_DUAL_GEMM_IMPL"
        found.append(f"{cause} selects the fallback. Unset it.")
    return found


def _verdict(gpus: range) -> tuple[str, str]:
    """Whether a kernel will run, and the backend setting."""
    try:
        backend = current_backend()
    except ValueError as error:
        return f"no. Every call fails, since {error}.", "none"
    usable = [index for index in gpus if _usable_kernels(index)]
    if obstacles := _obstacles(gpus, usable, backend):
        return f"no. {' '.join(obstacles)}", backend
    where = f"on GPU {', '.join(map(str, usable))}, in float16 and bfloat16"
    when = ", for each shape where it is expected to beat the fallback" * (backend == "auto")
    return f"yes, {where}{when}. To see what a model gains, run cutlass-glu bench --model NAME.", backend


def run(arguments: argparse.Namespace) -> int:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    verdict, backend = _verdict(gpus)
    rows = {
        "kernel runs": verdict,
        "cutlass_glu": __version__,
        "torch": torch.__version__,
        "build": MISSING or native.BUILD,
        "backend": backend,
        "activations": ", ".join(activation.name for activation in ACTIVATIONS),
        "kernels": "none" if MISSING else " ".join(native.KERNELS),
    }
    rows |= {f"GPU {index}": _describe_gpu(index) for index in gpus} or {
        "GPU": "none that torch can use; calls run as plain torch ops"
    }
    for label, text in rows.items():
        print(textwrap.fill(f"{label:13}{text}", 110, subsequent_indent=" " * 13, break_on_hyphens=False))
    return 0
