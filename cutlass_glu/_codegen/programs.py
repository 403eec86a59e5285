"""A user's gate as a list of steps, and the meaning of each step in terms of `Ops`."""

import hashlib
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from .activations import Activation, Ops, Value

Operand: TypeAlias = str | float  # "gate", "value", the index of an earlier step as text, or a constant.


class Step(NamedTuple):
    function: str  # A key of LOWERINGS.
    operands: tuple[Operand, ...]


def _power(ops: Ops, x: Value, exponent: float) -> Value:
    if exponent < 0:
        return _power(ops, ops.divide(1.0, x), -exponent)
    if exponent < 2:
        return x if exponent else ops.constant(x, 1.0)
    root = _power(ops, x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _softplus(ops: Ops, x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    return ops.where(ops.less(threshold, scaled), x, ops.log1p(ops.exp(scaled)) * (1 / beta))


def _fast_gelu(ops: Ops, x: Value) -> Value:
    square = ops.saturated(x * x, 400.0)
    return x * ops.logistic(x * (1.5957691216057308 + 0.07135481627260025 * square))


def _negation(ops: Ops, condition: Value) -> Value:
    return ops.where(condition, 0.0, 1.0)


def _primitive(name: str) -> Callable[..., Value]:
    return lambda ops, *operands: getattr(ops, name)(*operands)


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    return lambda _, a, b: function(a, b)


# Gates' names hash these keys, and exported programs store those names, so a key never changes.
LOWERINGS: dict[str, Callable[..., Value]] = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **{name: _primitive(name) for name in ("abs", "exp", "log", "sqrt", "erf", "relu")},
    **{name: _primitive(name) for name in ("minimum", "maximum", "where")},
    "div": _primitive("divide"),
    "neg": lambda _, x: -1.0 * x,
    "pow": _power,
    "full_like": _primitive("constant"),
    "tanh": _primitive("any_tanh"),
    "sigmoid": _primitive("logistic"),
    "silu": lambda ops, x: x * ops.logistic(x),
    "gelu": lambda ops, x: 0.5 * x * (1.0 + ops.erf(x * math.sqrt(0.5))),
    "fast_gelu": _fast_gelu,
    "leaky_relu": lambda ops, x, slope: ops.where(ops.less(0.0, x), x, x * slope),
    "softplus": _softplus,
    "lt": _primitive("less"),
    "le": _primitive("less_equal"),
    "eq": _primitive("equal"),
    "not": _negation,
    "and": lambda ops, a, b: ops.where(a, b, 0.0),
    "or": lambda ops, a, b: ops.where(a, 1.0, b),
}


def digest(steps: Sequence[Step], result: str) -> str:
    return hashlib.sha256(json.dumps([steps, result]).encode()).hexdigest()


@dataclass(frozen=True)
class Program(Activation):
    steps: tuple[Step, ...]
    result: str

    def run(self, functions: Mapping[str, Callable[..., Value]], gate: Value, value: Value) -> Value:
        """Each result is dropped after its last use, since it may be a large tensor."""
        last_uses = {operand: index for index, step in enumerate(self.steps) for operand in step.operands}
        last_uses[self.result] = len(self.steps)
        values = {"gate": gate, "value": value}
        for index, (function, operands) in enumerate(self.steps):
            given = [values[operand] if isinstance(operand, str) else operand for operand in operands]
            values[str(index)] = functions[function](*given)
            values = {name: item for name, item in values.items() if last_uses.get(name, 0) > index}
        return values[self.result]

    def product(self, gate: Value, value: Value, ops: Ops) -> Value:
        return self.run({name: partial(lowering, ops) for name, lowering in LOWERINGS.items()}, gate, value)

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Program":
        """From what `dataclasses.asdict` and `json` made of one."""
        steps = tuple(Step(function, tuple(operands)) for function, operands in fields["steps"])
        return Program(fields["name"], tuple(fields["aliases"]), steps, fields["result"])
