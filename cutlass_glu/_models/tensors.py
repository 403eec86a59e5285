"""Stand-ins for the tensors of a block, from its input to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from .._reading.values import Symbol, UnreadableError
from .formulas import Columns, Form, Formula, identify

Path: TypeAlias = tuple[str, ...]  # Of children, from the block.
# What follows the GLU: ("call", path), ("cast", dtype), ("dropout", p) or ("contiguous", None).
Step: TypeAlias = tuple[str, Any]


COUNTS_TOKENS = "depends on the number of tokens"


@dataclass(frozen=True)
class Tokens(Symbol):
    """A size that counts tokens. It can be handed to `view`, but not branched on."""

    identity: Any


class Surroundings(NamedTuple):
    """These are functions, since asking for a fact makes a guard depend on it."""

    leading: Callable[[], tuple[Tokens | int, ...]]  # Every size but the last.
    device: Callable[[], torch.device]
    has_autocast: bool


@dataclass(eq=False, kw_only=True)
class Traced(Symbol):
    surroundings: Surroundings
    dtype: torch.dtype | None  # None after a module that is called without being read.

    def known_dtype(self) -> torch.dtype:
        if self.dtype is None:
            raise UnreadableError("needs the dtype of what a child returns")
        return self.dtype

    def shape(self) -> tuple[Tokens | int, ...]:
        raise UnreadableError("needs the shape of what follows the GLU")


@dataclass(eq=False, kw_only=True)
class Input(Traced):
    width: Callable[[], int]

    def shape(self) -> tuple[Tokens | int, ...]:
        return (*self.surroundings.leading(), self.width())


@dataclass(eq=False, kw_only=True)
class Branch(Traced):
    """An element-wise function of the projections."""

    formula: Formula
    trailing: tuple[int, ...]  # The sizes after those that count tokens.
    layer_dtype: torch.dtype  # Of the projections, and so of the op's result.
    is_wider: bool = False  # Whether it holds more than would fit in that.
    # Shared by all views of one memory: the columns that each write in place went to, or None for all.
    writes: list[range | None] = field(default_factory=list)
    writes_seen: int = 0
    place: range | None = None  # Its own columns in that memory.

    @staticmethod
    def projected(index: int, width: int, dtype: torch.dtype, surroundings: Surroundings) -> "Branch":
        formula, every = Formula.of(Columns(index, range(width))), range(width)
        return Branch(
            surroundings=surroundings,
            dtype=dtype,
            formula=formula,
            trailing=(width,),
            layer_dtype=dtype,
            place=every,
        )

    @property
    def sources(self) -> frozenset[Any]:  # type: ignore[override]
        return self.formula.columns()

    def shape(self) -> tuple[Tokens | int, ...]:
        return (*self.surroundings.leading(), *self.trailing)

    def current(self) -> Formula:
        for written in self.writes[self.writes_seen :]:
            if written is None or self.place is None or not set(written).isdisjoint(self.place):
                raise UnreadableError("uses a tensor that has been changed through another")
        return self.formula

    def form(self, widths: Sequence[int]) -> Form | None:
        return identify(self.current(), tuple(widths)) if len(self.trailing) == 1 else None

    def as_glu(self, widths: Sequence[int]) -> "Result":
        if (form := self.form(widths)) is None:
            raise UnreadableError("is no GLU with a known activation")
        self.writes.append(None)  # What takes it next may change it.
        return Result(
            surroundings=self.surroundings,
            dtype=self.dtype,
            form=form,
            layer_dtype=self.layer_dtype,
            steps=() if self.dtype == self.layer_dtype else (("cast", self.dtype),),
            is_wider=self.is_wider,
        )


@dataclass(eq=False, kw_only=True)
class Result(Traced):
    """The GLU, after the steps so far."""

    form: Form
    layer_dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    is_wider: bool = False  # As for a Branch. Until that ends, the op's rounded y cannot stand in.
