"""accelerate's hooks, which it installs as a module's own `forward`. accelerate itself is never imported.

It keeps what it wraps as `_old_forward`. When it removes a hook, it leaves that behind as `forward`.
"""

import sys
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from .._reading.with_torch import home_of

_HOME = "accelerate.hooks"


def innermost_name(module: nn.Module) -> str:
    """Of the attribute that a call reaches once accelerate's hook, if there is one, has run."""
    forward = vars(module).get("forward")
    is_hook = type(forward) is partial and home_of(forward.func) == _HOME and not forward.keywords
    return "_old_forward" if is_hook and [*map(id, forward.args)] == [id(module)] else "forward"  # type: ignore[union-attr]


def is_bound(method: object, module: nn.Module, function: object) -> bool:
    return type(method) is MethodType and method.__self__ is module and method.__func__ is function


def _device_hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return hook if type(hook) is getattr(sys.modules.get(_HOME), "AlignDevicesHook", None) else None


def is_offloaded(module: nn.Module) -> bool:
    return (hook := _device_hook(module)) is not None and bool(hook.offload)


def is_there(target: Any, device: torch.device) -> bool:
    if target == "cuda" or target == torch.device("cuda"):
        target = torch.cuda.current_device() if device.type == "cuda" else -1
    if type(target) is int:
        return (device.type, device.index) == ("cuda", target)
    return target is None or torch.device(target) == device


def has_idle_hook(module: nn.Module, device: torch.device) -> bool:
    """Whether its `forward` is a hook that only calls `_old_forward`, for tensors on `device`."""
    return (
        innermost_name(module) != "forward"
        and (hook := _device_hook(module)) is not None
        and not (hook.offload or hook.no_grad or hook.io_same_device)
        and all(
            home_of(getattr(one, "__func__", None)) == _HOME for one in (hook.pre_forward, hook.post_forward)
        )
        and is_there(hook.execution_device, device)
    )


def is_idle(module: nn.Module, device: torch.device) -> bool:
    """Whether the module's own `forward` does just what its class's does, to tensors on `device`."""
    name = innermost_name(module)
    return is_bound(vars(module).get(name), module, type(module).forward) and (
        name == "forward" or has_idle_hook(module, device)
    )
