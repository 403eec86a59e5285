"""Tells which GLU an expression is, by algebra. No sample of numbers could rule out a bump between them.

A formula is multiplied out into a polynomial whose variables are columns of the projections, and tanh, erf,
exp or relu of other formulas. Every usual way of writing an activation then gives the same polynomial.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from .._reading.values import UnreadableError

_MAX_TERMS = 64
# Code spells sqrt(2 / pi) and the like with as few digits as float32 has. Other factors must be exact.
_DIGITS_INSIDE, _DIGITS = 8, 14


class Columns(NamedTuple):
    projection: int  # In the order of their calls.
    taken: range


class _Applied(NamedTuple):
    function: str
    argument: "Formula"


class Form(NamedTuple):
    activation: str
    layout: str | None
    gate: int  # Which of the projections is activated.


_Term: TypeAlias = frozenset[tuple[Columns | _Applied, int]]  # Each variable with its power.
_ONE: _Term = frozenset()


@dataclass(frozen=True)
class Formula:
    terms: frozenset[tuple[_Term, float]]  # Each with its factor.

    @staticmethod
    def of(value: "Formula | Columns | _Applied | float") -> "Formula":
        if isinstance(value, Formula):
            return value
        return _sum([(frozenset({(value, 1)}), 1.0) if isinstance(value, tuple) else (_ONE, float(value))])

    def __add__(self, other: "Formula | float") -> "Formula":
        return _sum([*self.terms, *Formula.of(other).terms])

    def __mul__(self, other: "Formula | float") -> "Formula":
        return _sum(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), a * b)
            for left, a in self.terms
            for right, b in Formula.of(other).terms
        )

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + Formula.of(other) * -1

    def __pow__(self, exponent: float) -> "Formula":
        if exponent not in (1, 2, 3, 4):
            raise UnreadableError(f"raises to the power {exponent}")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def lone_variable(self) -> Columns | _Applied | None:
        variables = [variable for term, _ in self.terms for variable, _ in term]
        return variables[0] if len(variables) == 1 and self == Formula.of(variables[0]) else None

    def columns(self) -> frozenset[Columns]:
        variables = [variable for term, _ in self.terms for variable, _ in term]
        return frozenset().union(
            *({item} if isinstance(item, Columns) else item.argument.columns() for item in variables)
        )

    def reciprocal(self) -> "Formula":
        """Of a number, or of a multiple of `1 + exp(...)`."""
        if constant := dict(self.terms).get(_ONE):
            if len(self.terms) == 1:
                return Formula.of(1 / constant)
            rest = (self * (1 / constant) - 1).lone_variable()
            if isinstance(rest, _Applied) and rest.function == "exp":
                return sigmoid(rest.argument * -1) * (1 / constant)
        raise UnreadableError("divides by a tensor")


def _sum(terms: Iterable[tuple[_Term, float]], digits: int = _DIGITS) -> Formula:
    factors: dict[_Term, float] = defaultdict(float)
    for term, factor in terms:
        factors[term] += factor
    if len(factors) > _MAX_TERMS or not all(map(math.isfinite, factors.values())):
        raise UnreadableError("computes no known activation")
    return Formula(frozenset((term, float(f"{f:.{digits}g}")) for term, f in factors.items() if f))


def _applied(function: str, argument: Formula) -> Formula:
    is_odd = function in ("tanh", "erf")
    sign = -1 if is_odd and sum(factor for _, factor in argument.terms) < 0 else 1
    return Formula.of(_Applied(function, _sum((argument * sign).terms, _DIGITS_INSIDE))) * sign


def sigmoid(x: Formula) -> Formula:
    return (_applied("tanh", x * 0.5) + 1) * 0.5


ACTIVATIONS: dict[str, Callable[[Formula], Formula]] = {
    "none": lambda x: x,
    "sigmoid": sigmoid,
    "relu": lambda x: _applied("relu", x),
    "gelu": lambda x: x * 0.5 * (_applied("erf", x * math.sqrt(0.5)) + 1),
    "fast_gelu": lambda x: x * 0.5 * (_applied("tanh", (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1),
    "silu": lambda x: x * sigmoid(x),
}

# By torch's names.
FUNCTIONS: dict[str, Callable[[Formula], Formula]] = {
    **{name: ACTIVATIONS[name] for name in ("sigmoid", "relu", "silu")},
    "expit": sigmoid,
    "tanh": lambda x: _applied("tanh", x),
    "erf": lambda x: _applied("erf", x),
    "erfc": lambda x: Formula.of(1) - _applied("erf", x),
    "exp": lambda x: _applied("exp", x),
    "neg": lambda x: x * -1,
    "square": lambda x: x * x,
    "reciprocal": Formula.reciprocal,
}


def _pairings(widths: Sequence[int]) -> list[tuple[str | None, Columns, Columns]]:
    """Each layout that these projections can have, with its gate and its value."""
    if len(widths) == 2 and widths[0] == widths[1]:
        first, second = (Columns(index, range(widths[0])) for index in range(2))
        return [(None, first, second), (None, second, first)]
    if len(widths) != 1 or widths[0] % 2:
        return []
    every, n = range(widths[0]), widths[0] // 2
    first, last, even, odd = (Columns(0, part) for part in (every[:n], every[n:], every[::2], every[1::2]))
    return [("gate_first", first, last), ("gate_last", last, first), ("interleaved", even, odd)]


@lru_cache(maxsize=256)
def identify(y: Formula, widths: tuple[int, ...]) -> Form | None:
    """The GLU that y is, of projections of these widths. It must use them all."""
    for layout, gate, value in _pairings(widths):
        for name, activation in ACTIVATIONS.items():
            if y == activation(Formula.of(gate)) * Formula.of(value):
                return Form(name, layout, gate.projection)
    return None
