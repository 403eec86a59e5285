"""Copies of a module's structure, on which its forward can run without touching the module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Path: TypeAlias = tuple[str, ...]  # Of attributes, from a block.

_ABSENT = "(absent)"
_CALLS = ("_compiled_call_impl", "forward")  # The first stands for the whole call, hooks included.
_SCALARS = (int, float, str, type(None), Enum, torch.dtype, torch.device)


def comparable(setting: Any) -> Any:
    """In a form that is equal in a copy of the block, and that torch.compile can compare."""
    if isinstance(setting, MethodType):
        return setting.__func__
    if isinstance(setting, _SCALARS):
        return setting
    if isinstance(setting, nn.Module | Tensor):
        return "(a tensor)" if isinstance(setting, Tensor) else "(a module)"
    if isinstance(setting, partial):
        return setting.func, comparable(setting.args), comparable(setting.keywords)
    if isinstance(setting, dict):
        return tuple((key, comparable(item)) for key, item in setting.items())
    if isinstance(setting, list | tuple | set):
        return tuple(comparable(item) for item in setting)
    return setting if callable(setting) else type(setting)


def setting_at(owner: Any, path: Path) -> Any:
    for name in path:
        owner = getattr(owner, name, _ABSENT)
    return comparable(owner)


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("it calls or changes something inside one of its attributes")


def shadow_of(module: nn.Module, training: bool, dtype: torch.dtype, is_child: bool = False) -> Any:
    """Children's parameters are empty and of `dtype`. No child runs, unless it is given a `stand_in`."""
    if isinstance(module, torch.jit.ScriptModule):
        module = nn.ParameterList([nn.Parameter(torch.empty(0))])
    shadow = object.__new__(type(module))
    state = {
        key: value.copy() if isinstance(value, dict | list | set) else value
        for key, value in vars(module).items()
    }
    vars(shadow).update(state, training=training)
    for name, child in module._modules.items():
        shadow._modules[name] = None if child is None else shadow_of(child, training, dtype, True)
    if is_child:
        stand_in(shadow, _refuse)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                shape = (0,) if nn.parameter.is_lazy(parameter) else parameter.shape
                shadow._parameters[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
    return shadow


def stand_in(shadow: nn.Module, call: Callable[..., Any]) -> None:
    vars(shadow).update(dict.fromkeys(_CALLS, call))


def _noted(read: Callable[[], Any], path: Path, settings: dict[Path, Any]) -> Any:
    if path[-1].startswith("__") or path[-1] in ("training", *_CALLS):
        return read()
    settings.setdefault(path, _ABSENT)
    value = read()
    settings[path] = comparable(value)
    if isinstance(value, (*_SCALARS, list, tuple, dict, set, Tensor)) or callable(value):
        return value
    # Such as a config.
    members = {
        "__getattribute__": lambda _, name: _noted(lambda: getattr(value, name), (*path, name), settings),
        "__setattr__": _refuse,
    }
    return type("Watched", (), members)()


class _Unannounced(nn.Module):
    def __init_subclass__(cls) -> None:
        """Keeps the subclass out of any registry that its other base has."""


@contextmanager
def noting_settings(shadow: Any, path: Path, settings: dict[Path, Any]) -> Iterator[None]:
    """Adds to `settings` each attribute that is read meanwhile."""
    kind: Any = type(shadow)

    def read(self: Any, name: str) -> Any:
        try:
            return kind.__getattribute__(self, name)
        except AttributeError:
            return kind.__getattr__(self, name)

    members = {
        "__getattribute__": lambda self, name: _noted(lambda: read(self, name), (*path, name), settings)
    }
    object.__setattr__(shadow, "__class__", type(kind.__name__, (_Unannounced, kind), members))
    try:
        yield
    finally:
        object.__setattr__(shadow, "__class__", kind)
