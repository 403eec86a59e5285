"""Calls the library, and gives it any kernel for whose lack it declines."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._gates.definition import TO_COMPILE
from .._library import native
from .compiler import Request, cubin
from .toolchain import NoKernelError

_DTYPES = ("f16", "bf16", "f32", "f64")  # In the order of Scalar, in problem.h.

_failures: dict[Request, str] = {}  # Or each call would compile in vain again.
_warned: set[str] = set()
_warning_lock = threading.Lock()


def _load_missing_kernel() -> bool:
    """False if no kernel was missing."""
    missing = native.take_missing_kernel()
    if missing is None:
        return False
    request = Request(
        TO_COMPILE[missing.gate],
        missing.name.partition("_cluster")[0],  # A cluster is chosen at launch.
        _DTYPES[missing.scalar],
        missing.params_bytes,
        missing.shared_bytes,
        native.describe_device(missing.device).capability,
    )
    if request in _failures:
        raise NoKernelError(_failures[request])
    with torch.cuda.device(missing.device):
        is_capturing = torch.cuda.is_current_stream_capturing()
        try:
            native.load_kernel(missing, cubin(request, is_capturing))
        except RuntimeError as error:
            if isinstance(error, NoKernelError) and not is_capturing:  # A load may succeed later.
                _failures[request] = str(error)
            raise NoKernelError(str(error)) from error
    return True


def launch(op: Callable[..., Any], *arguments: Any) -> Any:
    """The result of one of the library's ops: None or False if it declines. Raises NoKernelError."""
    result = op(*arguments)
    return op(*arguments) if (result is None or result is False) and _load_missing_kernel() else result


def warn_once(error: NoKernelError) -> None:
    with _warning_lock:
        is_new = str(error) not in _warned
        _warned.add(str(error))
    if is_new:
        warnings.warn(f"cutlass_glu uses its slower fallback, since {error}", RuntimeWarning, stacklevel=1)
