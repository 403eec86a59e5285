"""Scalars that record what is done to them, as the statements of a C++ function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from .activations import Value


def _functor(name: str, reflected: bool = False) -> Callable[["Expression", Value], "Expression"]:
    def apply(self: "Expression", other: Value) -> "Expression":
        operands = (other, self) if reflected else (self, other)
        return self.body.call(f"cutlass::{name}<T>{{}}", *operands)

    return apply


@dataclass(frozen=True)
class Expression:
    """A variable of type T."""

    name: str
    body: "FunctionBody" = field(repr=False)

    __add__, __radd__ = _functor("plus"), _functor("plus", reflected=True)
    __sub__, __rsub__ = _functor("minus"), _functor("minus", reflected=True)
    __mul__, __rmul__ = _functor("multiplies"), _functor("multiplies", reflected=True)
    __truediv__, __rtruediv__ = _functor("divides"), _functor("divides", reflected=True)


def _spelled(value: Value) -> str:
    return value.name if isinstance(value, Expression) else f"T({float(value)!r})"


class FunctionBody:
    """Each distinct call, once. Any other attribute is the function of that name in math.cuh."""

    def __init__(self) -> None:
        self._variables: dict[tuple[str, ...], str] = {}  # By callee and arguments.

    def call(self, callee: str, *arguments: Value) -> Expression:
        key = (callee, *map(_spelled, arguments))
        return Expression(self._variables.setdefault(key, f"t{len(self._variables)}"), self)

    def __getattr__(self, function: str) -> Callable[..., Expression]:
        return partial(self.call, f"Math::{function}")

    def returning(self, *results: Value) -> str:
        """The statements that `results` depend on, and their return."""
        spelled = [*map(_spelled, results)]
        needed, lines = set(spelled), [f"    return {{{', '.join(spelled)}}};\n"]
        for (callee, *arguments), variable in reversed(self._variables.items()):
            if variable in needed:
                needed.update(arguments)
                lines.append(f"    const T {variable} = {callee}({', '.join(arguments)});\n")
        return "".join(reversed(lines))
