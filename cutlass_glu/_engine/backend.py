"""The backend setting: the environment's, unless the current thread overrides it."""

import os
import threading
from contextlib import AbstractContextManager, ContextDecorator

import torch

from .library import native

BACKENDS = ("auto", "dual_gemm", "fallback")
PLANNER_CHOICE = -1

_FLAG = "CUTLASS_GLU_BACKEND"
_ONEFLOW_FLAG = "ONEFLOW_KERNEL_GLU_ENABLE_DUAL_GEMM_IMPL"


class _Overrides(threading.local):
    def __init__(self) -> None:
        # No defaults on the class, which torch.compile 2.11 would read in place of the thread's values.
        self.backend: str | None = None
        self.kernel = PLANNER_CHOICE
        self.blocks: list[_Override] = []  # Those that are open, from the outermost on.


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
    if _ONEFLOW_KEY in _VARIABLES and os.environ[_ONEFLOW_FLAG].lower() in ("false", "0", "off", "no"):
        return "fallback"
    return "auto"


class _Override(ContextDecorator):
    """May be entered again, and from several threads."""

    def __init__(self, name: str, kernel: int) -> None:
        self._setting = name, kernel

    def __enter__(self) -> None:
        overrides.blocks.append(self)
        overrides.backend, overrides.kernel = self._setting

    def __exit__(self, *_: object) -> None:
        blocks = overrides.blocks
        if self in blocks:  # A generator may end on another thread, or out of turn.
            del blocks[-1 - blocks[::-1].index(self)]
            overrides.backend, overrides.kernel = blocks[-1]._setting if blocks else (None, PLANNER_CHOICE)


def backend(name: str) -> AbstractContextManager[None]:
    """Overrides `CUTLASS_GLU_BACKEND` for the current thread, within a `with` block. Blocks nest.

    `auto` takes the dual-GEMM kernel where it applies and wins, `dual_gemm` takes it or raises, and
    `fallback` takes torch's GEMMs.
    """
    if torch.compiler.is_compiling():
        # A trace would drop the setting. This makes torch.compile run the function eagerly, if it may.
        raise RuntimeError("cutlass_glu.backend() cannot be compiled; put it around the compiled call")
    return _Override(_checked(name, "backend"), PLANNER_CHOICE)


def forced_kernel(name: str) -> AbstractContextManager[None]:
    """`dual_gemm` with the named kernel in place of the planner's choice for its pass."""
    return _Override("dual_gemm", native.KERNELS.index(name))
