"""Differentiation by dual numbers. These rules serve both the generated visitors and the plain fallback.

Slopes are carried forwards, so one that has saturated to zero meets a large gate before that can overflow.
"""

from dataclasses import dataclass
from typing import Protocol

from .activations import Ops, Value


class SlopeOps(Ops, Protocol):
    """`Ops`, and what their derivatives need."""

    def step(self, x: Value) -> Value:
        """1 above zero, and otherwise 0."""

    def normal_pdf(self, x: Value) -> Value: ...
    def at_most(self, x: Value, limit: Value) -> Value: ...


def _is_number(value: Value, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _sum(a: Value, b: Value) -> Value:
    return b if _is_number(a, 0) else a if _is_number(b, 0) else a + b


def _scaled(slope: Value, factor: Value) -> Value:
    """A slope that is zero by construction stays zero, even beside an infinite factor."""
    return 0 if _is_number(slope, 0) else factor if _is_number(slope, 1) else slope * factor


@dataclass(frozen=True)
class Dual:
    """A value and its slope. Either is a number, a tensor or a C++ expression."""

    value: Value
    slope: Value = 0

    @staticmethod
    def of(value: Value) -> "Dual":
        return value if isinstance(value, Dual) else Dual(value)

    def __add__(self, other: Value) -> "Dual":
        other = Dual.of(other)
        return Dual(self.value + other.value, _sum(self.slope, other.slope))

    def __mul__(self, other: Value) -> "Dual":
        other = Dual.of(other)
        slope = _sum(_scaled(self.slope, other.value), _scaled(other.slope, self.value))
        return Dual(self.value * other.value, slope)

    def __truediv__(self, other: Value) -> "Dual":
        other = Dual.of(other)
        quotient = self.value / other.value
        rise = _sum(self.slope, _scaled(other.slope, -1.0 * quotient))
        return Dual(quotient, _scaled(rise, 1.0 / other.value))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dual":
        return self * -1.0

    def __sub__(self, other: Value) -> "Dual":
        return self + -Dual.of(other)

    def __rsub__(self, other: Value) -> "Dual":
        return Dual.of(other) - self

    def __rtruediv__(self, other: Value) -> "Dual":
        return Dual.of(other) / self


@dataclass(frozen=True)
class DualOps:
    """`Ops` on dual numbers."""

    ops: SlopeOps

    def relu(self, x: Dual) -> Dual:
        return Dual(self.ops.relu(x.value), _scaled(x.slope, self.ops.step(x.value)))

    def tanh(self, x: Dual) -> Dual:
        y = self.ops.tanh(x.value)
        return Dual(y, _scaled(x.slope, 1.0 - y * y))

    def sigmoid(self, x: Dual) -> Dual:
        y = self.ops.sigmoid(x.value)
        return Dual(y, _scaled(x.slope, y - y * y))

    def normal_cdf(self, x: Dual) -> Dual:
        return Dual(self.ops.normal_cdf(x.value), _scaled(x.slope, self.ops.normal_pdf(x.value)))

    def saturated(self, x: Dual, limit: Value) -> Dual:
        limit = Dual.of(limit).value
        return Dual(self.ops.at_most(x.value, limit), _scaled(x.slope, self.ops.step(limit - x.value)))
