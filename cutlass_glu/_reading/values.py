"""What a variable can hold while a function is read.

Besides the classes here, it holds constants, and tuples, lists and dicts that the function itself has built.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any


class UnreadableError(Exception):
    """The code does something outside the closed set. The text goes on from "it", as in "calls print"."""


class MissingError(Exception):
    """Stands for the AttributeError that the code would raise."""


@dataclass(frozen=True, eq=False)
class Held:
    """A real object. Only the guard's own expressions ever touch it."""

    value: Any
    variable: str  # In the guard.
    label: str  # As the code spells it, for messages.


class Symbol:
    """A value that is not known until the call, such as a tensor."""

    sources: frozenset[Any] = frozenset()  # What it is made from, in the terms of the reader's subclass.


@dataclass(eq=False)
class Unknown(Symbol):
    """The result of a step that could not be read."""

    sources: frozenset[Any] = frozenset()


@dataclass(frozen=True, eq=False)
class Bound:
    function: Any
    owner: Any


@dataclass(frozen=True, eq=False)
class Rule:
    """A function of ours, which stands for one that the code calls."""

    function: Callable[..., Any]
    label: str


@dataclass(eq=False)
class Cell:
    content: Any


@dataclass(frozen=True, eq=False)
class Captured:
    """A real function's cell."""

    function: Held
    index: int


@dataclass(eq=False)
class Function:
    """`home` is the real function whose globals it has: itself, or the one that it was defined in."""

    code: CodeType
    home: Held
    cells: tuple[Cell | Captured, ...] = ()
    defaults: Any = ()
    keyword_defaults: Any = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Super:
    after: type | None  # None for the owner's whole class.
    owner: Held


@dataclass(frozen=True, eq=False)
class Cursor:
    items: Iterator[Any]


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from leaves(item)
    elif type(value) is slice:
        yield from leaves((value.start, value.stop, value.step))
    elif type(value) is Bound:
        yield from leaves(value.owner)
    else:
        yield value


def sources_of(value: Any) -> frozenset[Any]:
    return frozenset().union(*(leaf.sources for leaf in leaves(value) if isinstance(leaf, Symbol)))


def label_of(value: Any) -> str:
    if isinstance(value, Bound):
        return label_of(value.function)
    if isinstance(value, Held | Rule):
        return value.label
    return "a tensor" if isinstance(value, Symbol) else f"a {type(value).__name__.lower()}"
