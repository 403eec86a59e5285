"""Notices code that decides anything by how many tokens it is given."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CARRIED = (
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
    "floordiv",
    "rfloordiv",
    "mod",
    "rmod",
    "neg",
    "rshift",
    "lshift",
    "and",
    "abs",
)
_DECIDING = (
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "bool",
    "truediv",
    "rtruediv",
    "float",
    "int",
    "divmod",
    "pow",
    "hash",
)


class TokenCounts(TorchFunctionMode):
    """Hands out leading sizes as ints that tell when they are compared. They may still go into a `view`."""

    def __init__(self, token_dims: int) -> None:
        super().__init__()
        self.token_dims, self.decided = token_dims, False
        self.is_watching = True

        def carried(name: str) -> Callable[..., Any]:
            def apply(*operands: Any) -> Any:
                result = getattr(int, name)(*operands)
                return self._count(result) if isinstance(result, int) else deciding(name)(*operands)

            return apply

        def deciding(name: str) -> Callable[..., Any]:
            def apply(*operands: Any) -> Any:
                self.decided |= self.is_watching
                return getattr(int, name)(*operands)

            return apply

        members = {
            f"__{name}__": wrap(f"__{name}__")
            for names, wrap in ((_CARRIED, carried), (_DECIDING, deciding))
            for name in names
        }
        self._count = type("TokenCount", (int,), members)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        if not self.is_watching:
            return result
        if isinstance(result, torch.Size):
            return torch.Size([*map(self._count, result[: self.token_dims]), *result[self.token_dims :]])
        if name == "size":
            dim = args[1] if len(args) > 1 else kwargs["dim"]
            return self._count(result) if dim % args[0].dim() < self.token_dims else result
        self.decided |= name == "__len__"
        return self._count(result) if name in ("numel", "nelement") else result
