"""Notices when a gate's function no longer computes what was traced, as when a captured number changes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._codegen.programs import Program
from .._reading.guard import Guard
from .._reading.values import MissingError, Symbol
from .._reading.with_torch import TorchReader
from .._torch import with_function_modes, without_dispatch_modes
from .language import UnsupportedError
from .tracing import trace


def _read(function: Callable[..., Any]) -> tuple[Callable[[Any], bool] | None, dict[str, Any]]:
    """A guard, unless it might miss something, and each constant that was seen."""
    reader, y = TorchReader(Guard(function=function)), None
    with suppress(MissingError):
        y = reader.call(reader.read("function", "self"), (Symbol(), Symbol()), {})
    return None if reader.objection or y is None else reader.guard.compile(), reader.settings


class Captures:
    def __init__(self, function: Callable[..., Any], program: Program) -> None:
        self._function, self._program = function, program
        self._holds, self._settings = _read(function)

    def change(self) -> str | None:
        """What has changed, if the function now computes something else."""
        if self._holds is not None and self._holds(self._function):
            return None
        steps = None
        with suppress(UnsupportedError), without_dispatch_modes(), with_function_modes():
            steps, result = trace(self._function)
            if (steps, result) == (self._program.steps, self._program.result):
                self._holds = self._holds and _read(self._function)[0]
                return None

        now = _read(self._function)[1]
        changes = [
            f"{label} was {value!r} and is now {now[label]!r}"
            for label, value in self._settings.items()
            if now.get(label, value) != value
        ] or [
            f"a number in its `{before.function}` was {old} and is now {new}"
            for before, after in zip(self._program.steps, steps or (), strict=False)
            for old, new in zip(before.operands, after.operands, strict=False)
            if isinstance(old, float) and old != new
        ]
        return ", ".join(changes) or "something that it reads has changed"
