"""Show the build, its kernels and the GPUs."""

import argparse
import textwrap

import torch

from .. import __version__
from .._codegen.activations import ACTIVATIONS
from .._engine.backend import current_backend
from .._engine.library import MISSING, describe_gpu, native


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    text = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} SMs"
    device = describe_gpu(index)
    if isinstance(device, str):
        return f"{text}; fallback only, since {device}"
    usable = sum(
        native.decide(purpose, (4096, 4096, 4096, 0), device, kernel).takes_kernel
        for kernel, purpose in enumerate(native.KERNEL_PASSES)
    )
    return f"{text}; runs {usable} of the kernels"


def run(arguments: argparse.Namespace) -> int:
    rows = {
        "cutlass_glu": __version__,
        "torch": torch.__version__,
        "build": MISSING or native.BUILD,
        "backend": current_backend(),
        "activations": ", ".join(activation.name for activation in ACTIVATIONS),
        "kernels": "none" if MISSING else " ".join(native.KERNELS),
    }
    rows |= {f"GPU {index}": _describe_gpu(index) for index in range(torch.cuda.device_count())} or {
        "GPU": "none that torch can use; calls run as plain torch ops"
    }
    for label, text in rows.items():
        print(textwrap.fill(text, 110, initial_indent=f"{label:13}", subsequent_indent=" " * 13))
    return 0
