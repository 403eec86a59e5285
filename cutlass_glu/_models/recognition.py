"""Finds out whether a module's forward is a GLU, followed by nothing but calls of its own children.

The forward runs on a shadow of the module, whose children only record their calls. So no weight is read, no
hook fires, and the module may be on any device.
"""

from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from .probe import Form, Probe

_RANKS = (3, 2, 4)


@dataclass(frozen=True)
class Recipe:
    """What a block computes. Children go by name, so a copy of the block can use the same recipe."""

    projections: tuple[str, ...]  # In the order of their calls.
    form: Form
    tail: tuple[str, ...]  # Called in turn on y.
    inlined: tuple[tuple[str, type], ...] = ()  # Children that the op replaces, such as the activation.
    # (child or "", attribute, value): what the forward might have read, as it was then.
    settings: tuple[tuple[str, str, Any], ...] = ()
    ranks: tuple[int, ...] = ()  # Of x, for which all this was seen to hold.


class NoGluError(Exception):
    """With a reason if the block at least resembles one."""


def _is_linear(module: nn.Module | None) -> bool:
    return all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def _shadow(module: nn.Module, training: bool, is_child: bool = False) -> Any:
    """A copy of the structure. Children's parameters are the probe's dtype, so that no cast to them shows."""
    shadow = object.__new__(type(module))
    state = {
        key: value.copy() if isinstance(value, dict | list | set) else value
        for key, value in vars(module).items()
    }
    vars(shadow).update(state, training=training)
    shadow._modules.update(
        {name: _shadow(child, training, True) for name, child in module._modules.items() if child is not None}
    )
    for name, parameter in module._parameters.items() if is_child else ():
        if parameter is not None:
            shadow._parameters[name] = nn.Parameter(
                torch.empty(parameter.shape, dtype=torch.float64, device="meta")
            )
    return shadow


class _Trace:
    def __init__(
        self, block: nn.Module, width: int, rank: int, training: bool, expected: Form | None
    ) -> None:
        linears = [child for child in block.children() if _is_linear(child)]
        self.probe, self.expected = Probe(rank, min(child.out_features for child in linears)), expected  # type: ignore[type-var, arg-type]
        self.x = self.probe.draw(width)
        self.projections: list[str] = []
        self.inlined: list[tuple[str, type]] = []
        self.tail: list[str] = []
        self.form: Form | None = None
        self.latest: Any = None  # The output of the tail so far.
        self.shadow = _shadow(block, training)
        for name, child in self.shadow._modules.items():
            if child is not None:
                # The first takes the place of the whole call, hooks included.
                child._compiled_call_impl = child.forward = partial(self.call, name, child)

    def call(self, name: str, child: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            raise NoGluError(f"it gives {name} more than a tensor")
        (given,) = args
        if given is self.x and _is_linear(child) and child.in_features == given.shape[-1] and not self.form:
            self.projections.append(name)
            return self.probe.project(child.out_features)
        if not self.form and (form := self.probe.identify(given, self.expected)):
            self.form, self.latest = form, given
        if given is self.latest:
            self.tail.append(name)
            self.latest = self.probe.draw(child.out_features if _is_linear(child) else given.shape[-1])
            return self.latest
        if self.form:
            raise NoGluError(f"{name} does not take the result of the step before it")
        if _has_state(child) or child._modules:
            raise NoGluError(f"what reaches {name} is no GLU with a known activation")
        self.inlined.append((name, type(child)))
        return type(child).forward(child, given)

    def run(self) -> Recipe:
        before = dict(vars(self.shadow))
        try:
            with self.probe.running():
                out = type(self.shadow).forward(self.shadow, self.x)
                if not self.form:
                    self.form, self.latest = self.probe.identify(out, self.expected), out
        except Exception as error:
            problem = str(error) if isinstance(error, NoGluError) else f"it cannot be traced ({error})"
        else:
            is_same = before.keys() == vars(self.shadow).keys() and all(
                vars(self.shadow)[key] is before[key] for key in before
            )
            if self.form and out is self.latest and is_same and not self.probe.foreign_op:
                return Recipe(tuple(self.projections), self.form, tuple(self.tail), tuple(self.inlined))
            problem = (
                "it does more than call its children on the GLU"
                if self.form
                else "it is no GLU with a known activation"
            )
        if self.probe.foreign_op:
            problem = f"it applies {self.probe.foreign_op}, which is no part of a GLU"
        resembles = self.probe.multiplies or (
            len(self.projections) == 2 == len(set(self.projections)) and bool(self.inlined)
        )
        raise NoGluError(problem if resembles else "")


def comparable(setting: Any) -> Any:
    """In a form that is equal in a copy of the block, and that torch.compile can compare."""
    if isinstance(setting, partial):
        return setting.func, setting.args, tuple(setting.keywords.items())
    return setting.__func__ if isinstance(setting, MethodType) else setting


def _settings(block: nn.Module, recipe: Recipe) -> tuple[tuple[str, str, Any], ...]:
    return tuple(
        (owner, name, comparable(value))
        for owner in ("", *dict(recipe.inlined))
        for name, value in vars(block.get_submodule(owner)).items()
        if name != "training"
        and not name.startswith("_")
        and (isinstance(value, int | float | str | None) or callable(value))
    )


def recognise(block: nn.Module) -> Recipe:
    """Raises NoGluError."""
    widths: dict[Any, None] = {child.in_features: None for child in block.children() if _is_linear(child)}
    reasons = []
    for width in widths:
        try:
            recipe = _Trace(block, width, _RANKS[0], False, None).run()
        except NoGluError as error:
            reasons.append(str(error))
            continue

        def holds(rank: int, training: bool) -> bool:
            try:
                return _Trace(block, width, rank, training, recipe.form).run() == recipe  # noqa: B023
            except NoGluError:
                return False

        if not holds(_RANKS[0], training=True):
            raise NoGluError("it computes something else in training")
        ranks = (_RANKS[0], *(rank for rank in _RANKS[1:] if holds(rank, training=False)))
        return replace(recipe, settings=_settings(block, recipe), ranks=ranks)
    raise NoGluError(next(filter(None, reasons), ""))
