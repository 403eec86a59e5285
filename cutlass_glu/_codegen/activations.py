"""The built-in activations, each defined once.

The generator parses these functions into C++ visitors and their derivatives, and the plain fallback calls
them on tensors. A body may use local variables, numbers, `+ - * /` and the functions of `Ops`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

Value: TypeAlias = Any  # A tensor in Python, a scalar in C++.


class Ops(Protocol):
    """Implemented in cpp/src/kernels/math.cuh, for tensors in _plain.py, and for slopes in derivatives.py."""

    def relu(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def sigmoid(self, x: Value) -> Value: ...
    def normal_cdf(self, x: Value) -> Value: ...

    def saturated(self, x: Value, limit: float) -> Value:
        """Marks a value past which the result no longer changes. Only a gradient needs x clamped to it."""


Definition: TypeAlias = Callable[[Value, Ops], Value]


@dataclass(frozen=True)
class Activation:
    name: str
    aliases: tuple[str, ...]
    definition: Definition


ACTIVATIONS: list[Activation] = []


def activation(*aliases: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        ACTIVATIONS.append(Activation(definition.__name__, aliases, definition))
        return definition

    return register


@activation("identity")
def none(gate: Value, ops: Ops) -> Value:
    return gate


@activation()
def sigmoid(gate: Value, ops: Ops) -> Value:
    return ops.sigmoid(gate)


@activation()
def relu(gate: Value, ops: Ops) -> Value:
    return ops.relu(gate)


@activation()
def gelu(gate: Value, ops: Ops) -> Value:
    return gate * ops.normal_cdf(gate)


@activation("gelu_tanh", "gelu_new", "gelu_pytorch_tanh")
def fast_gelu(gate: Value, ops: Ops) -> Value:
    half = 0.5 * gate
    square = ops.saturated(half * half, 25.0)
    return half + half * ops.tanh(half * (1.5957691216057308 + 0.285419265090401 * square))


@activation("swish")
def silu(gate: Value, ops: Ops) -> Value:
    return gate * ops.sigmoid(gate)
