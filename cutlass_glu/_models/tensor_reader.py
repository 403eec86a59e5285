"""The reader's side of `tensors.py`: a block's x, and what code may ask of the stand-ins or do with them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._reading.guard import Guard
from .._reading.values import Held, Symbol, Unknown, UnreadableError, leaves, sources_of
from .._reading.with_torch import TorchReader
from .._spec.layer import ORDINARY_TYPES, autocast_target
from .._torch import JaggedTensor, is_any_autocast_on
from . import accelerate, float8_torchao, tensor_rules
from .tensors import COUNTS_TOKENS, Count, Input, Result, Surroundings, Tokens, Traced
from .terms import Columns

MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def _is_idle(guard: Guard, call_guard: Guard, module: Held) -> bool:
    function, device = map(guard.constant, (accelerate.is_idle, call_guard.equal("x.device")))
    return guard.test(f"{function}({module.variable}, {device})")


class TensorReader(TorchReader):
    """`call_guard` covers x and autocast."""

    weight_methods = ()

    def __init__(self, guard: Guard, call_guard: Guard) -> None:
        super().__init__(guard)
        self.call_guard = call_guard
        self.autocast: torch.dtype | None = None
        self.kind_of_x = "dense"
        self.has_gate = False  # Whether two projections were multiplied.
        self.is_idle = partial(_is_idle, guard, call_guard)

    def device(self) -> torch.device:
        """x's."""
        device: torch.device = self.call_guard.equal("x.device")
        return device

    def has_plain_facts(self, tensor: Held) -> bool:
        return float8_torchao.is_float8(self, tensor) or super().has_plain_facts(tensor)

    def read_input(self) -> Input:
        guard = self.call_guard
        kind = guard.same("type(x)")
        if kind is JaggedTensor:
            self.kind_of_x = "jagged"
        elif issubclass(kind, Tensor) and kind.__module__.startswith("torch.distributed."):
            self.kind_of_x = "distributed"
        elif (
            kind not in ORDINARY_TYPES
            or not issubclass(kind, Tensor)
            or guard.test(f"x.layout is not {guard.constant(torch.strided)} or x.is_nested")
        ):
            raise UnreadableError("is given no ordinary tensor")
        self.autocast = guard.same(
            f"({guard.constant(autocast_target)}(x) if {guard.constant(is_any_autocast_on)}() else None)"
        )
        surroundings = Surroundings(
            lambda: tuple(Count((axis,)) for axis in range(guard.equal("x.dim()") - 1)),
            lambda: guard.equal("x.device"),
            self.autocast is not None,
        )
        dtype = guard.same("x.dtype")
        return Input(surroundings=surroundings, dtype=dtype, width=lambda: guard.equal("int(x.shape[-1])"))

    def symbol_attribute(self, symbol: Symbol, name: str) -> Any:
        if not isinstance(symbol, Traced):
            return Unknown(symbol.sources) if isinstance(symbol, Unknown) else self.symbol_truth(symbol)
        if name == "dtype":
            return symbol.known_dtype()
        if name in ("shape", "ndim"):
            return symbol.shape() if name == "shape" else len(symbol.shape())
        if name in ("device", "is_cuda") and symbol.knows_device:
            device = symbol.surroundings.device()
            return device if name == "device" else device.type == "cuda"
        return self.method(symbol, name)

    def symbol_truth(self, symbol: Symbol) -> bool:
        if isinstance(symbol, Tokens):
            raise UnreadableError(COUNTS_TOKENS)
        return super().symbol_truth(symbol)

    def symbol_is_instance(self, symbol: Symbol, kind: type) -> bool:
        is_tensor = isinstance(symbol, Traced) and symbol.dtype is not None
        if is_tensor and kind in (Tensor, tuple, list, dict):
            return kind is Tensor
        return super().symbol_is_instance(symbol, kind)

    def is_same(self, left: Any, right: Any) -> Any:
        if any(isinstance(item, Result) and item.dtype is None for item in (left, right)):
            self.object_to("tests what a child returns")
        return super().is_same(left, right)

    def operate_on_symbols(self, name: str, *operands: Any) -> Any:
        if all(isinstance(operand, Tokens | int) for operand in operands):
            return Tokens(object())
        is_reflected = not isinstance(operands[0], Symbol)
        reflected = MIRRORED.get(name, f"r{name.removeprefix('i')}")
        self.require_stock(f"__{reflected if is_reflected else name}__")
        return self.apply(name, *operands)

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "glu" or name.removesuffix("_") in ("mul", "imul", "multiply"):
            self._note_product(
                args if name != "glu" else (args[0], Unknown(frozenset({Columns(-1, range(0))})))
            )
        if any(isinstance(leaf, Unknown) for leaf in leaves((args, kwargs))):
            part = {repr(args[1])} if name == "getitem" and self.is_constant(args[1:]) else set()
            return Unknown(sources_of((args, kwargs)) | part)
        if name in ("to", "type_as") and isinstance(args[-1], Held):
            facts = ("device", "dtype")
            name, args = "to", (*args[:-1], *(self.attribute(args[-1], fact) for fact in facts))
        return tensor_rules.apply(name, *args, **kwargs)

    def _note_product(self, factors: tuple[Any, ...]) -> None:
        left, right = (sources_of(factor) for factor in (*factors, None, None)[:2])
        are_projected = all(any(isinstance(item, Columns) for item in side) for side in (left, right))
        self.has_gate |= are_projected and not (left <= right or right <= left)
