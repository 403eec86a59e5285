"""Finds NVRTC and the headers that it needs, and compiles with them."""

import hashlib
import importlib
import os
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..library import MISSING, native

GENERATOR = Path(__file__).parents[2] / "_codegen"
_CCCL_VERSION = "cuda/std/__cccl/version.h"
_REMEDY = 'run pip install ".[gates]" in the checkout'
# nvrtc_prelude.cuh covers the first four. CuTe includes the rest, which take seconds and are not used.
_EMPTY_HEADERS = (
    *("algorithm", "cstddef", "cstdint", "type_traits"),
    *("cute/arch/mma_sm90.hpp", "cute/algorithm/cooperative_copy.hpp", "cute/algorithm/cooperative_gemm.hpp"),
    *(f"cute/atom/mma_traits_sm{arch}.hpp" for arch in (61, 70, 75, 80, 89, 90, 100, 120, "120_sparse")),
    *(f"cute/atom/copy_traits_{name}.hpp" for name in ("sm100", "sm100_tma")),
)


class NoKernelError(RuntimeError):
    """Why a gate's kernel cannot be had."""


@dataclass(frozen=True)
class Toolchain:
    nvrtc: Any
    includes: tuple[Path, ...]
    fingerprint: str  # Of all that decides what a request compiles to.

    def compile(self, source: str, kernel: str, architecture: str) -> bytes:
        """A cubin in which `kernel` is instantiated."""
        nvrtc, names = self.nvrtc, [name.encode() for name in _EMPTY_HEADERS]
        options = [
            *(f"-arch={architecture}", "-std=c++17", "-default-device", "-w", "-DNDEBUG"),
            f"-DCUTLASS_GLU_TENSOR_MAP_ALIGNMENT={native.TENSOR_MAP_ALIGNMENT}",
            *(f"-I{folder}" for folder in self.includes),
        ]
        _, program = nvrtc.nvrtcCreateProgram(
            source.encode(), b"gate.cu", len(names), [b""] * len(names), names
        )

        def fetch(part: str) -> bytes:
            buffer = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
            return bytes(buffer)

        try:
            nvrtc.nvrtcAddNameExpression(program, kernel.encode())
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
                raise NoKernelError(f"NVRTC failed with {status.name}:\n{log[:2000]}")
            return fetch("CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> tuple[Any, int, int]:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise NoKernelError("NVRTC, which comes with torch's CUDA wheels, was not found") from error
    return nvrtc, major, minor


def _headers(package: str, version: str, folder: str) -> Path:
    """From the wheel of that version. With a later CCCL, for one, the pinned CUTLASS does not compile."""
    try:
        wheel = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        raise NoKernelError(f"{package} {version} is not installed; {_REMEDY}") from None
    if not f"{wheel.version}.".startswith(f"{version}."):
        raise NoKernelError(f"{package} {version} is needed, and {wheel.version} is installed; {_REMEDY}")
    return Path(str(wheel.locate_file(folder)))


def _includes() -> tuple[Path, ...]:
    from cuda.pathfinder import find_nvidia_header_directory  # It comes with NVRTC's bindings.

    cutlass = _headers("nvidia-cutlass", native.CUTLASS_VERSION, "cutlass_library/source/include")
    cccl = _headers("nvidia-cuda-cccl", "13.0", "nvidia/cu13/include/cccl")
    if (runtime := find_nvidia_header_directory("cudart")) is None:
        raise NoKernelError("CUDA's headers, which come with torch's CUDA wheels, were not found")
    # CUTLASS spells CCCL's headers both with their folder and without.
    return Path(native.__file__).with_name("include"), cutlass, cccl, cccl.parent, Path(runtime)


@cache
def find_toolchain() -> Toolchain | str:
    """Or why there is none."""
    if MISSING:
        return MISSING
    try:
        nvrtc, major, minor = _nvrtc()
        includes = _includes()
    except NoKernelError as error:
        return f"a user's gate cannot be compiled: {error}"
    fingerprint = hashlib.sha256(f"{major}.{minor} {native.CUTLASS_VERSION} {native.BUILD}".encode())
    versions = [folder / name for folder in includes for name in ("cuda_bf16.h", _CCCL_VERSION)]
    for path in (
        *filter(Path.is_file, versions),
        *sorted(includes[0].rglob("*.*")),
        *sorted(GENERATOR.glob("*.py")),
        Path(__file__),
    ):
        fingerprint.update(path.read_bytes())
    return Toolchain(nvrtc, includes, fingerprint.hexdigest())
