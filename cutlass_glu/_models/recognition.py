"""Finds out whether a module's forward is a GLU, followed by nothing but calls of its own children.

The forward runs on a shadow of the module, whose children only record their calls. So no weight is read, no
hook fires, and the module may be on any device.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arguments import AUTOCAST_DEVICES, DTYPES
from .probe import Form, Probe
from .recipe import Recipe  # Pickles also look for it under this module.
from .shadows import Path, comparable, noting_settings, shadow_of, stand_in

_RANKS = (3, 2, 4)


class NoGluError(Exception):
    """With a reason if the block at least resembles one."""


class _Conditions(NamedTuple):
    width: int
    rank: int = _RANKS[0]
    training: bool = False  # Then x needs a gradient too.
    has_gradients: bool = True
    dtype: torch.dtype = torch.float64  # Of x and the weights.
    autocast: torch.dtype | None = None
    watches_children: bool = False  # That changes their types, which the forward may test.


def _is_linear(module: nn.Module | None) -> bool:
    return all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def _modes() -> list[Any]:
    autocasts = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in AUTOCAST_DEVICES
    ]
    return [torch.is_grad_enabled(), *autocasts]


@contextmanager
def _autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """torch.autocast would decline a device that is absent."""

    def put(kind: str, is_enabled: bool, target: torch.dtype) -> None:
        torch.set_autocast_enabled(kind, is_enabled)
        torch.set_autocast_dtype(kind, target)

    before = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES
    ]
    for kind, _, target in before:
        put(kind, dtype is not None, dtype or target)
    try:
        yield
    finally:
        for state in before:
            put(*state)


class _Trace:
    """With a recipe that is `known`, numbers in less than float64 are not judged; only the ops are."""

    def __init__(
        self,
        block: nn.Module,
        conditions: _Conditions,
        settings: dict[Path, Any],
        known: Recipe | None = None,
    ) -> None:
        self.block, self.conditions, self.settings, self.known = block, conditions, settings, known
        width = min(int(child.out_features) for child in block.children() if _is_linear(child))  # type: ignore[arg-type]
        self.probe = Probe(
            conditions.rank, width, conditions.autocast or conditions.dtype, 2 + conditions.training
        )
        self.x = self.probe.draw(conditions.width).to(conditions.dtype).requires_grad_(conditions.training)
        self.projections: list[str] = []
        self.inlined: list[tuple[str, type[nn.Module]]] = []
        self.tail: list[str] = []
        self.form: Form | None = None
        self.latest: Any = None  # The output of the tail so far.

    def identify(self, y: Any, taker: str | None) -> Form | None:
        if self.known is None or self.probe.dtype == torch.float64:
            return self.probe.identify(y, self.known.form if self.known else None)
        # Under autocast, a Linear undoes a cast to its weight's dtype.
        is_undone = self.conditions.autocast and _is_linear(self.block._modules.get(taker or ""))
        is_y = (taker,) == (self.known.tail or (None,))[:1] and isinstance(y, Tensor)
        return self.known.form if is_y and (y.dtype == self.probe.dtype or is_undone) else None

    def call(self, name: str, shadow: Any, *args: Any, **kwargs: Any) -> Any:
        child: Any = self.block._modules[name]
        if kwargs or len(args) != 1:
            raise NoGluError(f"it gives {name} more than a tensor")
        if _modes() != self.modes:
            raise NoGluError(f"it changes autocast or grad mode for {name}")
        (given,) = args
        if given is self.x and _is_linear(child) and child.in_features == given.shape[-1] and not self.form:
            self.projections.append(name)
            return self.probe.project(child.out_features)
        if not self.form and (form := self.identify(given, name)):
            self.form, self.latest = form, given
        if given is self.latest or (
            self.conditions.autocast and _is_linear(child) and self.probe.is_cast_of(given, self.latest)
        ):
            self.tail.append(name)
            self.latest = self.probe.draw(child.out_features if _is_linear(child) else given.shape[-1])
            return self.latest
        if self.form:
            raise NoGluError(f"{name} does not take the result of the step before it")
        if _has_state(child) or child._modules:
            raise NoGluError(f"what reaches {name} is no GLU with a known activation")
        self.inlined.append((name, type(child)))
        self.settings[name, "forward"] = type(child).forward
        return type(child).forward(shadow, given)

    def _forward(self) -> bool:
        """Whether it returned the tail's result, and left the block as it was."""
        shadow = shadow_of(self.block, self.conditions.training, self.conditions.dtype)
        children = {name: child for name, child in shadow._modules.items() if child is not None}
        for name, child in children.items():
            stand_in(child, partial(self.call, name, child))
        before, contents = dict(vars(shadow)), comparable(vars(shadow))
        watched = {(name,): child for name, child in children.items() if self.conditions.watches_children}
        with self.probe.running(self.conditions.has_gradients), _autocast(self.conditions.autocast):
            self.modes = _modes()
            with ExitStack() as stack:
                for path, module in (*watched.items(), ((), shadow)):
                    stack.enter_context(noting_settings(module, path, self.settings))
                out = type(self.block).forward(shadow, self.x)
            if not self.form:
                self.form, self.latest = self.identify(out, None), out
        is_same = contents == comparable(vars(shadow)) and all(
            vars(shadow)[key] is before[key] for key in before
        )
        return is_same and out is self.latest

    def run(self) -> Recipe:
        try:
            is_all = self._forward()
        except Exception as error:
            problem = str(error) if isinstance(error, NoGluError) else f"it cannot be traced ({error})"
        else:
            if self.form and is_all and not self.probe.objection:
                return Recipe(tuple(self.projections), self.form, tuple(self.tail), tuple(self.inlined))
            problem = (
                "it does more than call its children on the GLU"
                if self.form
                else "it is no GLU with a known activation"
            )
        resembles = self.probe.multiplies or (
            len(self.projections) == 2 == len(set(self.projections)) and bool(self.inlined)
        )
        raise NoGluError((self.probe.objection or problem) if resembles else "")


def _recognise_at(block: nn.Module, width: int) -> Recipe:
    settings: dict[Path, Any] = {}
    first = _Trace(block, _Conditions(width), settings)
    recipe = first.run()

    def agrees(conditions: _Conditions) -> bool:
        trace = _Trace(block, conditions, settings, recipe)
        try:
            return trace.run() == recipe and trace.probe.arithmetic == first.probe.arithmetic
        except NoGluError:
            return False

    def holds(**changes: Any) -> bool:
        return all(agrees(_Conditions(width, watches_children=watch, **changes)) for watch in (False, True))

    if not agrees(_Conditions(width, watches_children=True)):
        raise NoGluError("it depends on the exact types of its children")
    if not holds(training=True):
        raise NoGluError("it computes something else in training, or for other sizes")
    if not holds(has_gradients=False):
        raise NoGluError("it computes something else without gradients")
    ranks = tuple(rank for rank in _RANKS if rank == _RANKS[0] or holds(rank=rank))
    dtypes = tuple(dtype for dtype in DTYPES if dtype == torch.float64 or holds(dtype=dtype))
    autocast_dtypes = tuple(
        half for half in DTYPES[:2] if half in dtypes and holds(dtype=torch.float32, autocast=half)
    )
    children = {(name,) for name in (*recipe.projections, *recipe.tail, *dict(recipe.inlined))}
    others = tuple((path, value) for path, value in settings.items() if path not in children)
    return replace(recipe, settings=others, ranks=ranks, dtypes=dtypes, autocast_dtypes=autocast_dtypes)


def recognise(block: nn.Module) -> Recipe:
    """Raises NoGluError."""
    widths: dict[Any, None] = {child.in_features: None for child in block.children() if _is_linear(child)}
    reasons = []
    for width in widths:
        try:
            return _recognise_at(block, width)
        except NoGluError as error:
            reasons.append(str(error))
    raise NoGluError(next(filter(None, reasons), ""))
