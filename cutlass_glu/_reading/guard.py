"""Asks questions about real objects, and writes the function that tells whether the answers still stand.

Each question is an expression, which is evaluated to get the answer and then becomes a line of that function.
So nothing can be read without being guarded. Users' text enters an expression only as a quoted `str`.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

from .values import Held


@lru_cache(maxsize=4096)
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<cutlass_glu guard>", mode)


class Guard:
    """`roots` are the arguments of the function that `compile` gives. That function keeps none of them."""

    def __init__(self, /, **roots: Any) -> None:
        self._roots = [*roots]
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[int, str] = {}
        self._variables = roots
        self._fetched: dict[str, str] = {}
        self._lines: dict[str, None] = {}
        self._absent: dict[type, dict[str, None]] = {}
        self._members: dict[type, str] = {}

    def root(self, name: str, label: str) -> Held:
        return Held(self._variables[name], name, label)

    def is_root(self, held: Held) -> bool:
        return any(held.value is self._variables[name] for name in self._roots)

    def objects(self) -> Iterable[Any]:
        return self._variables.values()

    def constant(self, value: Any) -> str:
        """An expression for `value`, which the guard then keeps alive."""
        if type(value) in (str, int, bool, type(None)):
            return repr(value)
        name = self._constant_names.setdefault(id(value), f"k{len(self._constants)}")
        self._constants[name] = value
        return name

    def _evaluate(self, expression: str) -> Any:
        return eval(_compiled(expression, "eval"), self._constants, self._variables)

    def fetch(self, expression: str, label: str) -> Held:
        if expression not in self._fetched:
            variable = f"v{len(self._fetched)}"
            self._variables[variable] = self._evaluate(expression)
            self._fetched[expression] = variable
            self._lines[f"{variable} = {expression}"] = None
        return self.root(self._fetched[expression], label)

    def test(self, expression: str) -> bool:
        answer = bool(self._evaluate(expression))
        self._lines[f"if {'not ' * answer}({expression}): return False"] = None
        return answer

    def same(self, expression: str) -> Any:
        """Its value, which must stay the same object."""
        value = self._evaluate(expression)
        if expression != (known := self.constant(value)):
            self.test(f"{expression} is {known}")
        return value

    def equal(self, expression: str) -> Any:
        """Its value, which must stay equal. Comparing it must run none of the user's code."""
        value = self._evaluate(expression)
        self.test(f"{expression} == {self.constant(value) if value == value else expression}")  # Or NaN.
        return value

    def member(self, kind: type, name: str, label: str) -> Held | None:
        """From the class's own dict. Most are absent, and those share one line."""
        if name not in vars(kind):
            self._absent.setdefault(kind, {})[name] = None
            return None
        if kind not in self._members:
            self._members[kind] = self.constant(vars(kind))  # A live view.
        return self.fetch(f"{self._members[kind]}[{name!r}]", label)

    def compile(self, result: str = "True") -> Callable[..., Any]:
        """The function gives False, or else `result`, which is an expression in the guard's variables."""
        absent = [
            f"if not {self.constant(vars(kind).keys())}.isdisjoint({(*names,)!r}): return False"
            for kind, names in self._absent.items()
        ]
        body = "".join(f"  {line}\n" for line in (*absent, *self._lines, f"return {result}"))
        source = (
            f"def holds({', '.join(self._roots)}):\n try:\n{body}"
            " except (LookupError, AttributeError, ValueError):\n  return False\n"  # What was read is gone.
        )
        defined: dict[str, Callable[..., Any]] = {}
        exec(_compiled(source, "exec"), dict(self._constants), defined)
        return defined["holds"]
