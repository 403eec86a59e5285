"""`@gate`, and the gates that this process has defined."""

import re
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._codegen.programs import Program, digest
from .._library import BUILT_IN_GATES, GATE_INDICES
from .language import UnsupportedError, torch_functions
from .tracing import trace

Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]

DEFINED: dict[str, "Gate"] = {}  # By name.
# Those that the library was not built with, by the index that it is given.
TO_COMPILE: dict[int, Program] = {}
_lock = threading.Lock()


def replay(program: Program, gate: Tensor, value: Tensor) -> Tensor:
    """The function's own torch calls, with the constants that it had when it was defined."""
    y: Tensor = program.run(torch_functions(gate), gate, value)
    return y.clone() if y is gate or y is value else y


class Gate:
    """What `gate` returns. Calling it calls the function."""

    def __init__(self, program: Program, function: Function | None = None) -> None:
        self._program, self._function = program, function or partial(replay, program)
        update_wrapper(self, self._function, updated=())
        with _lock:
            DEFINED.setdefault(program.name, self)
            if program.name not in GATE_INDICES:
                index = BUILT_IN_GATES + len(TO_COMPILE)
                TO_COMPILE[index], GATE_INDICES[program.name] = program, index

    @property
    def name(self) -> str:
        """For `torch.ops.cutlass_glu.forward`: the function's name, and a hash of what it computes."""
        return self._program.name

    def __call__(self, /, *branches: Tensor, **named: Tensor) -> Tensor:
        return self._function(*branches, **named)

    def __deepcopy__(self, _: object) -> "Gate":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self._program,)  # The function may have no module to be found in.

    def __repr__(self) -> str:
        return f"<gate {self.name}>"


def _check_on_numbers(function: Function, program: Program) -> None:
    """A trace cannot see all that Python does, such as drawing a random number."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, 256, generator=generator, dtype=torch.float64, device="cpu")
    gate, value = (draw() * draw().exp() for _ in range(2))
    slack = max(1e-4, 8 * torch.finfo().eps)  # `where` rounds two numbers to the default dtype.
    try:
        found, expected = replay(program, gate, value), function(gate.clone(), value.clone())
        agrees = torch.allclose(found, expected.double(), rtol=slack, atol=slack, equal_nan=True)
    except Exception as error:
        raise UnsupportedError(f"on real tensors it raises {type(error).__name__}: {error}") from error
    if not agrees:
        raise UnsupportedError("a second call gives another result; it must depend on its arguments alone")


def gate(function: Function) -> Gate:
    """Makes an activation of an element-wise function of the two branches, `(gate, value) -> y`.

    It is traced here, once, and a `ValueError` names anything in it that is not supported. On a GPU, each
    kernel that it needs is compiled at first use, and cached.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; expected a function of (gate, value)")
    if torch.compiler.is_compiling():
        raise RuntimeError("cutlass_glu.gate cannot be compiled; define the gate outside the compiled call")
    title = str(getattr(function, "__name__", type(function).__name__))
    try:
        with _disable_current_modes():
            steps, result = trace(function)
            label = "_".join(re.findall("[a-z0-9]+", title.lower()))[:48] or "gate"
            program = Program(f"{label}_{digest(steps, result)[:16]}", (), steps, result)
            _check_on_numbers(function, program)
    except UnsupportedError as error:
        raise ValueError(f"{title} cannot be a gate: {error}") from None
    return Gate(program, function)
