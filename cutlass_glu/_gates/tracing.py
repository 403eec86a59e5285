"""Runs a user's function on stand-ins for the two branches, and records each torch call or refuses it."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._codegen.programs import Step
from .language import RULES, Recorder, Symbol, UnsupportedError

_MAX_CALLS = 256
_NOT_THE_USERS = (
    *(f"{Path(file).parent}/" for file in (torch.__file__, __file__)),
    f"{sysconfig.get_path('stdlib')}/contextlib.py",
)
_BRANCHES = "branches on a tensor's values, or turns one into a number; use torch.where and torch's functions"
_READS = ("__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy")


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Of the innermost frame that is the user's. They come from the outside in."""
    own = [
        frame
        for frame in traceback.StackSummary.extract(frames)
        if not frame.filename.startswith(_NOT_THE_USERS)
    ]
    if not own:
        return ""
    return f'\n  File "{own[-1].filename}", line {own[-1].lineno}' + (
        f"\n    {own[-1].line}" if own[-1].line else ""
    )


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):  # Of an attribute, such as shape.
        return "." + getattr(function.__self__, "__name__", "attribute")
    return "a change of grad mode" if name == "_set_grad_enabled" else name


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.recorder, self.calls = Recorder(), 0
        self.refusal: str | None = None  # The first. It stands even if the function catches the error.
        self._tensors: dict[int, tuple[Tensor, Symbol]] = {}  # Kept alive, so that no id is used again.

    def holding(self, symbol: Symbol, tensor: Tensor | None = None) -> Tensor:
        tensor = torch.empty(0, device="meta") if tensor is None else tensor
        self._tensors[id(tensor)] = tensor, symbol
        return tensor

    def symbol(self, given: object) -> Any:
        if not isinstance(given, Tensor):
            return given
        if id(given) not in self._tensors:
            raise UnsupportedError("uses a tensor from outside the gate; constants must be Python numbers")
        return self._tensors[id(given)][1]

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if function not in RULES:
            raise UnsupportedError(
                _BRANCHES
                if _name(function) in _READS
                else "is not one of the element-wise functions that a gate may use"
            )
        if not torch.is_grad_enabled():
            raise UnsupportedError(
                "runs without gradients, as in an autograd.Function, whose backward would be lost"
            )
        self.calls += 1
        if self.calls > _MAX_CALLS:
            raise UnsupportedError(f"comes after {_MAX_CALLS} operations, the most that a gate may have")
        rule, writes = RULES[function]
        writes = kwargs.pop("inplace", False) or writes
        parameters = [*inspect.signature(rule).parameters][1:]
        if unknown := [keyword for keyword in kwargs if keyword not in parameters]:
            raise UnsupportedError(f"is given the keyword {unknown[0]}, which a gate may not use")
        if len(args) > len(parameters):
            raise UnsupportedError(f"is given {len(args)} arguments, where a gate may give {len(parameters)}")
        result = rule(
            self.recorder, *map(self.symbol, args), **{key: self.symbol(item) for key, item in kwargs.items()}
        )
        target = (args[0] if args else kwargs["input"]) if writes else None
        if target is not None and result.is_condition != self.symbol(target).is_condition:
            raise UnsupportedError("stores a comparison in place of a number")
        return self.holding(result, target)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(function, args, dict(kwargs or {}))
        except (UnsupportedError, TypeError) as error:
            problem = (
                error if isinstance(error, UnsupportedError) else "is not given the arguments that it needs"
            )
            frames = reversed([*traceback.walk_stack(inspect.currentframe())])
            self.refusal = self.refusal or f"`{_name(function)}` {problem}{_place(frames)}"
            raise UnsupportedError(self.refusal) from None


def trace(function: Callable[..., Any]) -> tuple[tuple[Step, ...], str]:
    """The steps and the result. Raises UnsupportedError."""
    tracer = _Tracer()
    branches = [tracer.holding(Symbol(name)) for name in ("gate", "value")]
    try:
        with torch.enable_grad(), tracer:
            result = function(*branches)
    except Exception as error:
        place = _place(traceback.walk_tb(error.__traceback__))
        problem = f"calling it with two tensors raises {type(error).__name__}: {error}{place}"
        raise UnsupportedError(tracer.refusal or problem) from error
    if tracer.refusal:
        raise UnsupportedError(tracer.refusal)
    if not isinstance(result, Tensor):
        raise UnsupportedError(f"it returns a {type(result).__name__}; expected one tensor")
    try:
        symbol = tracer.symbol(result)
    except UnsupportedError as error:
        raise UnsupportedError(f"its result {error}") from None
    if symbol.is_condition:
        raise UnsupportedError("it returns a comparison, which may only be the condition of where")
    return tuple(tracer.recorder.steps), symbol.name
