"""Loads the compiled libraries, where the package has them. Loading does not initialise CUDA."""

import importlib
import importlib.util
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ._codegen.activations import ACTIVATIONS

__all__ = ["BUILT_IN_GATES", "GATE_INDICES", "MISSING", "describe_gpu", "native"]

_NAME = f"{__package__}._native"

# Why there are no kernels, or None if there are. `native` must not be used while this is set.
MISSING: str | None = None
GATE_INDICES: dict[str, int] = {}  # By every spelling. Users' gates are added as they are defined.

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
BUILT_IN_GATES = len(GATE_INDICES)
GATE_INDICES |= {
    alias: GATE_INDICES[known.name]
    for known in ACTIVATIONS
    if known.name in GATE_INDICES
    for alias in known.aliases
}


@cache
def describe_gpu(index: int) -> "native.Device | str":
    """The GPU as the planner sees it, or why the library cannot use it."""
    if MISSING or torch.version.hip:
        return MISSING or "this is not an NVIDIA GPU"
    try:
        return native.describe_device(index)
    except RuntimeError as error:  # The library's CUDA may need a newer driver than torch's does.
        return f"the library ({native.BUILD}) cannot use this GPU: {error}"
