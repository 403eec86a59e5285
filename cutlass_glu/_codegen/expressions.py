"""Scalars that record what is done to them, as the statements of a function."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from .activations import Value

_OPERATORS = {"plus": ast.Add, "minus": ast.Sub, "multiplies": ast.Mult, "divides": ast.Div}


def _functor(name: str, reflected: bool = False) -> Callable[["Expression", Value], "Expression"]:
    def apply(self: "Expression", other: Value) -> "Expression":
        return self.body.call(name, *((other, self) if reflected else (self, other)))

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


def _key(value: Value) -> str:
    """Numbers go by their text, which tells the two zeros apart."""
    return value.name if isinstance(value, Expression) else f"#{float(value)!r}"


def _in_cpp(key: str) -> str:
    if not key.startswith("#"):
        return key
    return f"T({key[1:]})".replace("nan", "0 * inf").replace("inf", "Math::infinity()")


def _in_python(key: str) -> ast.expr:
    return ast.Constant(float(key[1:])) if key.startswith("#") else ast.Name(key)


class FunctionBody:
    """Each distinct call, once. Any other attribute is the function of that name in math.cuh."""

    def __init__(self) -> None:
        self._variables: dict[tuple[str, ...], str] = {}  # By callee and arguments.

    def call(self, callee: str, *arguments: Value) -> Expression:
        key = (callee, *map(_key, arguments))
        return Expression(self._variables.setdefault(key, f"t{len(self._variables)}"), self)

    def __getattr__(self, function: str) -> Callable[..., Expression]:
        return partial(self.call, function)

    def _needed_by(self, *results: Value) -> Iterator[tuple[str, str, list[str]]]:
        needed, calls = {*map(_key, results)}, []
        for (callee, *arguments), variable in reversed(self._variables.items()):
            if variable in needed:
                needed.update(arguments)
                calls.append((variable, callee, arguments))
        return reversed(calls)

    def returning(self, *results: Value) -> str:
        """In C++, the statements that `results` depend on, and their return."""
        lines = []
        for variable, callee, arguments in self._needed_by(*results):
            function = f"cutlass::{callee}<T>{{}}" if callee in _OPERATORS else f"Math::{callee}"
            lines.append(f"    const T {variable} = {function}({', '.join(map(_in_cpp, arguments))});\n")
        return "".join(lines) + f"    return {{{', '.join(_in_cpp(_key(result)) for result in results)}}};\n"

    def as_python(self, name: str, result: Expression) -> list[ast.stmt]:
        """The statements that `result` depends on, and its assignment to `name`."""
        values: dict[str, ast.expr] = {}
        for variable, callee, arguments in self._needed_by(result):
            operands = [*map(_in_python, arguments)]
            if callee in _OPERATORS:
                values[variable] = ast.BinOp(operands[0], _OPERATORS[callee](), operands[1])
            else:
                values[variable] = ast.Call(ast.Name(callee), operands, [])
        values[name] = ast.Name(result.name)
        return [ast.Assign([ast.Name(target)], value, lineno=0) for target, value in values.items()]
