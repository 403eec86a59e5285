"""The backend setting: the environment's, unless the current thread overrides it."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from ._library import native

BACKENDS = ("auto", "dual_gemm", "fallback")
PLANNER_CHOICE = -1

_FLAG = "CUTLASS_GLU_BACKEND"
_ONEFLOW_FLAG = "ONEFLOW_KERNEL_GLU_ENABLE_DUAL_GEMM_IMPL"


class _Overrides(threading.local):
    backend: str | None = None
    kernel: int = PLANNER_CHOICE


overrides = _Overrides()


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(BACKENDS)}")
    return name


# os.environ takes a microsecond to miss a name, which is much of a small call. Its own table does not.
_VARIABLES = os.environ._data  # type: ignore[attr-defined]
_FLAG_KEY, _ONEFLOW_KEY = map(os.environ.encodekey, (_FLAG, _ONEFLOW_FLAG))


def current_backend() -> str:
    if overrides.backend:
        return overrides.backend
    if _VARIABLES.get(_FLAG_KEY):
        return _checked(os.environ[_FLAG], _FLAG)
    if _ONEFLOW_KEY in _VARIABLES and os.environ[_ONEFLOW_FLAG].lower() in ("false", "0"):
        return "fallback"
    return "auto"


@contextmanager
def _override(name: str, kernel: int) -> Iterator[None]:
    previous = overrides.backend, overrides.kernel
    overrides.backend, overrides.kernel = name, kernel
    try:
        yield
    finally:
        overrides.backend, overrides.kernel = previous


def backend(name: str) -> AbstractContextManager[None]:
    """Overrides `CUTLASS_GLU_BACKEND` for the current thread, within a `with` block. Blocks nest.

    `auto` takes the dual-GEMM kernel where it applies and wins, `dual_gemm` takes it or raises, and
    `fallback` takes torch's GEMMs.
    """
    if torch.compiler.is_compiling():
        # A trace would drop the setting. This makes torch.compile run the function eagerly, if it may.
        raise RuntimeError("cutlass_glu.backend() cannot be compiled; put it around the compiled call")
    return _override(_checked(name, "backend"), PLANNER_CHOICE)


def forced_kernel(name: str) -> AbstractContextManager[None]:
    """`dual_gemm` with the named kernel in place of the planner's choice for its pass. For tests."""
    return _override("dual_gemm", native.KERNELS.index(name))
