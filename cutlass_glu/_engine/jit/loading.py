"""Gives the library any kernel for whose lack it has declined a call."""

import threading
import warnings

import torch

from ..library import TO_COMPILE, native
from .compiler import Request, cubin
from .toolchain import NoKernelError

_DTYPES = ("f16", "bf16", "f32", "f64")  # In the order of Scalar, in problem.h.

_failures: dict[Request, str] = {}  # Or each call would compile in vain again.
_warned: set[str] = set()
_warning_lock = threading.Lock()


def load_missing_kernel() -> bool:
    """After a call was declined. False if no kernel was missing. Raises NoKernelError."""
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


def warn_once(error: NoKernelError) -> None:
    with _warning_lock:
        is_new = str(error) not in _warned
        _warned.add(str(error))
    if is_new:
        warnings.warn(f"cutlass_glu uses its slower fallback, since {error}", RuntimeWarning, stacklevel=1)
