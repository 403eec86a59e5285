"""Teaches the reader torch's functions, modules and tensors."""

import itertools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .objects import NATIVE_FUNCTIONS
from .reader import Reader
from .values import Bound, Cursor, Held, MissingError, Rule, Super, Symbol, UnreadableError, leaves

_NUMPY_SCALARS = (np.bool_, np.int32, np.int64, np.float16, np.float32, np.float64)
_READABLE = (torch.is_tensor, torch.jit.is_scripting)  # type: ignore[attr-defined]
_TENSOR_FACTS = ("dtype", "device", "requires_grad", "is_cuda", "ndim")


def home_of(function: object) -> str:
    """The module in which it was written. A wrapper copies `__module__`, but not this."""
    return str(function.__globals__.get("__name__")) if type(function) is FunctionType else ""


def name_in_torch(function: Any) -> str | None:
    """`mul` for `torch.mul` and for `Tensor.mul`, and None for what is no function of tensors in torch."""
    if type(function) is FunctionType:
        return function.__code__.co_name if home_of(function) in _torch.PYTHON_HOMES else None
    is_function = type(function) is BuiltinFunctionType and function.__module__ in _torch.NATIVE_HOMES
    is_method = type(function) is MethodDescriptorType and function.__objclass__ is _torch.TensorBase
    return function.__name__.removeprefix("special_") if is_function or is_method else None


def _first_parameter(module: nn.Module) -> Tensor | None:
    children = (child for child in vars(module)[_torch.CHILDREN].values() if child is not None)
    candidates = itertools.chain(vars(module)[_torch.PARAMETERS].values(), map(_first_parameter, children))
    return next((parameter for parameter in candidates if parameter is not None), None)


class TorchReader(Reader):
    """As it is, it lets tensors go through any of torch's functions, and learns nothing about them."""

    constant_types = (*Reader.constant_types, torch.dtype, torch.device, *_NUMPY_SCALARS)
    weight_methods: tuple[str, ...] = ("float", "to", "type_as")  # As norms call them.
    # Of a module that has a `forward` of its own: whether that does no more than its class's.
    is_idle: Callable[[Held], bool] | None = None

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A function of torch's, or a method of a tensor, that is given a symbol."""
        for held in (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Held)):
            if self.type_of(held) not in (Tensor, nn.Parameter):
                raise UnreadableError(f"computes with {held.label}")
        return Symbol()

    def operate_on_symbols(self, name: str, *operands: Any) -> Any:
        return self.apply(name, *operands)

    def symbol_attribute(self, symbol: Symbol, name: str) -> Any:
        return Symbol() if name in ("dtype", "device", "shape") else self.method(symbol, name)

    def _leading_parameters(self, module: Held) -> Iterator[Any]:
        """Code asks for the first, to learn its dtype or its device."""
        yield self.read(f"{self.guard.constant(_first_parameter)}({module.variable})", "a parameter")
        raise UnreadableError(f"goes through the parameters of {module.label}")

    def pin(self, function: Held) -> None:
        """Most functions go by their code, so that the guard keeps none of their captures alive."""
        value = function.value
        if type(value) in NATIVE_FUNCTIONS or (home_of(value).startswith("torch.") and not value.__closure__):
            self.guard.same(function.variable)
        elif self.type_of(function) is FunctionType:
            self.guard.same(f"{function.variable}.__code__")

    def is_written_in(self, function: Held | None, home: str) -> bool:
        if function is not None:
            self.pin(function)
        return function is not None and f"{home_of(function.value)}.".startswith(f"{home}.")

    def require_stock(self, name: str) -> None:
        """That `Tensor.<name>` is still torch's."""
        if method := self.member(Tensor, name):
            self.pin(method)
            is_native = type(method.value) in NATIVE_FUNCTIONS and method.value.__name__ in (
                name,
                name.strip("_"),
            )
            if not (is_native or self.is_written_in(method, "torch")):
                raise UnreadableError(f"uses Tensor.{name}, which is not torch's own method")

    def method(self, symbol: Symbol | Held, name: str) -> Bound:
        if not callable(getattr(self.member(Tensor, name), "value", None)):
            raise UnreadableError(f"reads .{name} of a tensor")
        self.require_stock(name)
        return Bound(Rule(lambda *args, **kwargs: self.apply(name, *args, **kwargs), f".{name}"), symbol)

    def fall_back(self, owner: Held, name: str, lookup: Held) -> Any:
        if not (issubclass(type(owner.value), nn.Module) and self._is_modules_own(lookup)):
            return super().fall_back(owner, name, lookup)
        for table in (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN):
            try:
                return self.entry(self.table(owner, table), name, f"{owner.label}.{name}")
            except MissingError:
                continue
        raise MissingError(f"{owner.label}.{name}")

    def _is_modules_own(self, method: Held | None) -> bool:
        """torch.export puts torch.fx's wrappers in place while it traces."""
        return any(self.is_written_in(method, home) for home in ("torch.nn.modules.module", "torch.fx"))

    def table(self, module: Held, name: str) -> Held:
        attributes = self.dict_of(module)
        assert attributes is not None
        return self.guard.fetch(f"{attributes.variable}[{name!r}]", module.label)

    def has_plain_facts(self, tensor: Held) -> bool:
        """Whether asking for its dtype or its shape runs none of the user's code."""
        kind = self.type_of(tensor)
        return kind is Tensor or (
            getattr(self.member(kind, "__torch_function__"), "value", None) is _torch.NO_TORCH_FUNCTION
        )

    def real_attribute(self, owner: Held | Super, name: str) -> Any:
        if isinstance(owner, Super) or not issubclass(self.type_of(owner), Tensor):
            return super().real_attribute(owner, name)
        if self.has_plain_facts(owner):
            if name in _TENSOR_FACTS:
                return self.read(f"{owner.variable}.{name}", f"{owner.label}.{name}")
            if name == "shape":
                return self.shape_of(owner)
            if name in self.weight_methods:
                return self.method(owner, name)
        raise UnreadableError(f"uses {owner.label}.{name}")

    def shape_of(self, tensor: Held) -> tuple[int, ...]:
        shape = tuple(map(int, tensor.value.shape))  # Under torch.jit.trace they are tensors.
        self.guard.test(f"{tensor.variable}.shape == {shape!r}")
        return shape

    def has_hooks(self, module: Held) -> bool:
        return self.guard.test(" or ".join(self.table(module, name).variable for name in _torch.HOOKS))

    def is_rerouted(self, module: Held) -> bool:
        """Whether calling it runs anything but its hooks and its class's forward."""
        attributes = self.dict_of(module)
        self.names.add("forward")
        return (
            attributes is None
            or (
                self.guard.test(f"'forward' in {attributes.variable}")
                and not (self.is_idle and self.is_idle(module))
            )
            or not self.has_stock_call(module)
        )

    def has_stock_call(self, module: Held) -> bool:
        kind = self.type_of(module)
        return all(self._is_modules_own(self.member(kind, name)) for name in ("__call__", _torch.CALL))

    def is_hooked(self, module: Held) -> bool:
        return self.has_hooks(module) or self.is_rerouted(module)

    def has_stock_forward(self, module: Held) -> bool:
        kind = self.type_of(module)
        return self.is_written_in(self.member(kind, "forward"), kind.__module__)

    def call_module(self, module: Held, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_hooked(module):
            self.object_to(f"calls {module.label}, which has a hook, or a forward of its own")
        return self.call(self.member(self.type_of(module), "forward"), (module, *args), kwargs)

    def call_real(self, callee: Held, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind, function = self.type_of(callee), callee.value
        if issubclass(kind, nn.Module):
            return self.call_module(callee, args, kwargs)
        if kind is np.ufunc and not kwargs:
            return self.compute(self.guard.same(callee.variable), *args)
        if function is nn.Module.parameters and len(args) == 1 and not kwargs:
            self.pin(callee)
            if self._is_modules_own(self.member(self.type_of(args[0]), "named_parameters")):
                return Cursor(self._leading_parameters(args[0]))
        name, home = name_in_torch(function), home_of(function)
        is_inside_torch = f"{home}.".startswith("torch.") and not home.startswith("torch.nn.modules.")
        if not (name or is_inside_torch) or (home_of(function) and function in _READABLE):
            return super().call_real(callee, args, kwargs)
        # The rest of torch answers by modes of its own, such as whether it is compiling, which no guard sees.
        self.pin(callee)
        if not (name and any(isinstance(leaf, Symbol) for leaf in leaves((args, kwargs)))):
            raise UnreadableError(f"calls {callee.label}")
        return self.call(Rule(lambda *args, **kwargs: self.apply(name, *args, **kwargs), name), args, kwargs)
