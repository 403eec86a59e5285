"""Loads the compiled libraries, where the package has them. Loading does not initialise CUDA."""

import importlib
import importlib.util
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

__all__ = ["GATE_INDICES", "MISSING", "native"]

_NAME = f"{__package__}._native"

# Why there are no kernels, or None if there are. `native` must not be used while this is set.
MISSING: str | None = None
GATE_INDICES: dict[str, int] = {}

if TYPE_CHECKING:
    from . import _native as native
else:
    native = None

if importlib.util.find_spec(_NAME) is None:
    MISSING = "this is a fallback-only package, built without nvcc"
else:
    try:
        native = importlib.import_module(_NAME)
        torch.ops.load_library(str(Path(native.__file__).with_name("libcutlass_glu_torch.so")))
    except (ImportError, OSError) as error:
        MISSING = (
            f"the compiled library does not load under torch {torch.__version__}: {error.__cause__ or error}"
        )
        warnings.warn(f"cutlass_glu has only its fallback, since {MISSING}", RuntimeWarning, stacklevel=1)
    else:
        GATE_INDICES = {name: index for index, name in enumerate(native.GATES)}
