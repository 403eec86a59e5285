"""Loads the compiled libraries, where the package has them. Loading does not initialise CUDA."""

import importlib
import importlib.util
import sys
import threading
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .._codegen.activations import SPELLINGS, Activation
from .._codegen.programs import Program
from .._gates.limits import limits_of
from .._spec.layer import LAYOUTS

_NAME = "cutlass_glu._native"
_INTERFACE = 6  # As in native.cpp.


def _load() -> tuple[Any, str | None]:
    spec = importlib.util.find_spec(_NAME)
    if spec is None:
        others = [
            path
            for folder in sys.modules["cutlass_glu"].__path__
            for path in Path(folder).glob("_native.*.so")
        ]
        if not others:
            return None, "this is a fallback-only package, built without nvcc"
        problem = f"{others[0]} was built for another Python"
    else:
        try:
            module = importlib.import_module(_NAME)
            if getattr(module, "INTERFACE", None) == _INTERFACE:
                torch.ops.load_library(str(Path(str(spec.origin)).with_name("libcutlass_glu_torch.so")))
                return module, None
            problem = f"{spec.origin} was built from other sources than these"
        except (ImportError, OSError) as error:
            cause = error.__cause__ or error
            problem = f"the compiled library does not load under torch {torch.__version__} ({cause})"
    problem += "; install the package again"
    warnings.warn(f"cutlass_glu has only its fallback, since {problem}", RuntimeWarning, stacklevel=1)
    return None, problem


# MISSING says why there are no kernels, or is None. `native` must not be used while it is set.
_module, MISSING = _load()
if TYPE_CHECKING:
    from .. import _native

    native = _native
else:
    native = _module

# By every spelling. Users' gates are added at their first use. AMD's GPUs also call themselves cuda.
GATE_INDICES = {} if MISSING or torch.version.hip else {name: i for i, name in enumerate(native.GATES)}
BUILT_IN_GATES = len(GATE_INDICES)
GATE_INDICES |= {
    spelling: GATE_INDICES[known.name] for spelling, known in SPELLINGS.items() if known.name in GATE_INDICES
}
LAYOUT_INDICES = {layout: index for index, layout in enumerate((None, *LAYOUTS))}
TO_COMPILE: dict[int, Program] = {}  # The gates that the library was not built with, by their index.
_lock = threading.Lock()

_NAMES = (
    "_dual_gemm _saving_dual_gemm _gemm_pass _small_product _backward _gate_pass _gate_backward _cast "
    "_run_experts _experts_backward"
)
OPS = {} if MISSING else {name: getattr(torch.ops.cutlass_glu, name).default for name in _NAMES.split()}
_registrations = torch.library.Library("cutlass_glu", "IMPL")
for _name in OPS:
    _registrations.impl(_name, torch.library.fallthrough_kernel, "Autograd")  # _ops handles autograd.


def _new_index(program: Program) -> int:
    if limits := limits_of(program):
        return native.add_limits(limits)
    TO_COMPILE[index := BUILT_IN_GATES + len(TO_COMPILE)] = program
    return index


def gate_index(activation: Activation) -> int | None:
    """None if no kernel can have it."""
    if isinstance(activation, Program) and BUILT_IN_GATES:
        with _lock:
            if activation.name not in GATE_INDICES:
                GATE_INDICES[activation.name] = _new_index(activation)
    return GATE_INDICES.get(activation.name)


@cache
def describe_gpu(index: int) -> "native.Device | str":
    """The GPU as the planner sees it, or why the library cannot use it."""
    if MISSING or torch.version.hip:
        return MISSING or "this is not an NVIDIA GPU"
    try:
        return native.describe_device(index)
    except RuntimeError as error:  # The library's CUDA may need a newer driver than torch's does.
        return f"the library ({native.BUILD}) cannot use this GPU: {error}"
