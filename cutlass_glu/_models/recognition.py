"""Reads a block's forward, to find whether it is a GLU that only casts, dropout and its children follow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nested._internal.nested_tensor import NestedTensor

from .._arguments import autocast_target
from .._differentiation import ORDINARY_TYPES
from .._reading.guard import Guard
from .._reading.values import Held, MissingError, Symbol, Unknown, UnreadableError, leaves, sources_of
from .._reading.with_torch import TorchReader
from . import linears, lora, tensor_parallel, tensor_rules
from .formulas import Columns
from .fusion import Plan
from .linears import Linear, NotPlainError, looks_linear
from .tensors import Branch, Input, Path, Result, Step, Surroundings, Tokens, Traced

Script: TypeAlias = Callable[
    ["BlockReader", Held, Input], Any
]  # Reads the block's code, and gives its result.


@dataclass(frozen=True, eq=False)
class Reading:
    """What a call does wherever both guards hold. It keeps no module and no tensor alive."""

    holds_for: Callable[[nn.Module], bool]
    suits: Callable[[Any, str | None], bool]  # Takes x, and the keyword by which it came.
    plan: Plan | None
    reason: str = ""  # Why there is no plan.
    has_gate: bool = False  # Whether it was seen to multiply two projections.
    fits_x: bool = True
    assumes_gathering: bool = False  # That FSDP will gather the weights. Such a reading is only for a report.


class _Projection(NamedTuple):
    path: Path
    width: int
    adapters: tuple[str, ...] | None
    style: tensor_parallel.Style | None


def _paths(module: nn.Module, wanted: object, path: Path = ()) -> Iterator[Path]:
    children = [(name, child) for name, child in module._modules.items() if child is not None]
    yield from ((*path, name) for name, child in children if child is wanted)
    for name, child in children if len(path) < 4 else ():
        yield from _paths(child, wanted, (*path, name))


def _has_parameters(module: nn.Module) -> bool:
    return bool(module._parameters) or any(
        child is not None and _has_parameters(child) for child in module._modules.values()
    )


class BlockReader(TorchReader):
    """`guard` covers the block, and `call_guard` covers x and autocast."""

    def __init__(self, block: nn.Module, x: Any, keyword: str | None, is_gathered: bool) -> None:
        super().__init__(Guard(self=block))
        self.block, self.call_guard = self.guard.root("self", "self"), Guard(x=x, keyword=keyword)
        self.is_gathered = is_gathered
        self.projections: list[_Projection] = []
        self.effects: list[Step] = []  # The steps that may not be left out, even if their result is.
        self.unread_child: str | None = None  # The first that is called without being read.
        self.has_gate, self.has_down, self.fits_x = False, False, True
        self.autocast: torch.dtype | None = None
        self.kind_of_x = "dense"

    def refuse(self, reason: str) -> None:
        self.objection = self.objection or reason

    def read(self, expression: str, label: str) -> Any:
        value = super().read(expression, label)
        if self.unread_child and self.is_constant(value) and not isinstance(value, torch.dtype):
            raise UnreadableError(
                f"reads {label} after it calls {self.unread_child}, which could change that"
            )
        return value

    # Tensors.

    def _input(self) -> Input:
        guard = self.call_guard
        kind = guard.same("type(x)")
        if kind is NestedTensor:
            self.kind_of_x = "jagged"
        elif issubclass(kind, Tensor) and kind.__module__.startswith("torch.distributed."):
            self.kind_of_x = "distributed"
        elif (
            kind not in ORDINARY_TYPES
            or not issubclass(kind, Tensor)
            or guard.test(f"x.layout is not {guard.constant(torch.strided)} or x.is_nested")
        ):
            raise UnreadableError("is given no ordinary tensor")
        self.autocast = guard.same(f"{guard.constant(autocast_target)}(x)")
        surroundings = Surroundings(
            lambda: tuple(Tokens(axis) for axis in range(guard.equal("x.dim()") - 1)),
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
        if name in ("device", "is_cuda") and symbol.dtype:
            device = symbol.surroundings.device()
            return device if name == "device" else device.type == "cuda"
        return self.method(symbol, name)

    def symbol_truth(self, symbol: Symbol) -> bool:
        if isinstance(symbol, Tokens):
            raise UnreadableError("depends on the number of tokens")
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
        if tokens := next((operand for operand in operands if isinstance(operand, Tokens)), None):
            self.symbol_truth(tokens)
        is_reflected = not isinstance(operands[0], Symbol)
        self.require_stock(f"__r{name.removeprefix('i')}__" if is_reflected else f"__{name}__")
        return self.apply(name, *operands)

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "glu" or name.removesuffix("_") in ("mul", "imul", "multiply"):
            self._note_product(
                args if name != "glu" else (args[0], Unknown(frozenset({Columns(-1, range(0))})))
            )
        if name == "dropout":
            return self._dropout(*args, **kwargs)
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

    def _dropout(self, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
        if not (self.is_constant(p) and 0 <= p <= 1):
            raise ValueError
        if p == 0 or not self.truth(training):
            return input
        if self.truth(inplace):  # On a GPU that draws another mask.
            raise UnreadableError("applies dropout in place")
        return self._then(input, ("dropout", float(p)))

    # Children.

    def _path(self, module: Held) -> Path:
        path, owner = next(_paths(self.block.value, module.value), None), self.block
        if path is None:
            raise UnreadableError(f"calls {module.label}, which is not among its children")
        for name in path:
            owner = self.entry(self.table(owner, "_modules"), name, module.label)
        if owner.variable != module.variable:
            self.guard.test(f"{owner.variable} is {module.variable}")
        return path

    def _dtype_of(self, dtype: torch.dtype) -> torch.dtype:
        """As a Linear computes."""
        return self.autocast if self.autocast and dtype.is_floating_point and dtype.itemsize < 8 else dtype

    def _examine(self, module: Held) -> tuple[Linear, tensor_parallel.Style | None]:
        if lora.is_lora(self.type_of(module)):
            return lora.examine(self, module, self.autocast, self.is_gathered), None
        if self.type_of(module) is nn.Linear and self.has_hooks(module):
            style = self.guard.equal(f"{self.guard.constant(tensor_parallel.style_of)}({module.variable})")
            if style:
                return linears.examine_unhooked(self, module, takes_dtensors=True), style
        return linears.examine(self, module, self.is_gathered), None

    def project(self, module: Held, x: Input) -> Branch:
        path, dtype, surroundings = self._path(module), self._dtype_of(x.known_dtype()), x.surroundings
        try:
            linear, style = self._examine(module)
        except NotPlainError as error:
            self.refuse(f"{'.'.join(path)} {error}")
            linear, style = Linear(vars(module.value).get("out_features", 2), frozenset(), False), None
        width, is_adapted = linear.out_features, linear.adapters is not None
        if not self.objection and {*map(self._dtype_of, linear.dtypes)} != {dtype}:
            self.fits_x = False
            self.refuse(f"{'.'.join(path)} is given an x of another dtype than its own")
        if (self.kind_of_x == "distributed" and not style) or (self.kind_of_x == "jagged" and is_adapted):
            self.refuse("it is given no ordinary tensor")
        if style:  # Its hooks may gather tokens, or leave this process some of the columns.
            rank = len(surroundings.leading()) + 1
            width = style.local_rows if style.gives_shards(rank) else width
            surroundings = surroundings._replace(
                leading=lambda: tuple(Tokens((axis,)) for axis in range(rank - 1))
            )
        self.projections.append(_Projection(path, width, linear.adapters, style))
        return Branch.projected(len(self.projections) - 1, width, dtype, surroundings)

    def _result(self, y: Any) -> Result:
        if isinstance(y, Branch):
            return y.as_glu([projection.width for projection in self.projections])
        if not isinstance(y, Result):
            raise UnreadableError("does more than call its children on a GLU of its input")
        return y

    def _then(self, y: Any, step: Step) -> Result:
        result = self._result(y)
        self.effects.append(step)
        return replace(result, steps=(*result.steps, step))

    def _is_quiet(self, module: Held) -> bool:
        """Whether calling it can change nothing that the block reads."""
        is_torchs = self.type_of(module).__module__.startswith("torch.nn.modules.")
        is_leaf = is_torchs and not self.guard.test(self.table(module, "_modules").variable)
        return is_leaf and not self.is_hooked(module) and self.has_stock_forward(module)

    def _computes_in(self, module: Held, counts_adapted: bool) -> torch.dtype | None:
        """The dtype of a Linear that nothing has changed, and None for any other module."""
        try:
            is_adapted = counts_adapted and lora.is_lora(self.type_of(module))
            linear = (
                self._examine(module)[0] if is_adapted else linears.examine(self, module, self.is_gathered)
            )
        except NotPlainError:
            return None
        dtypes = {*map(self._dtype_of, linear.dtypes)}
        return dtypes.pop() if len(dtypes) == 1 else None

    def follow(self, module: Held, y: Any) -> Result:
        """The module will be called as it is, unless the op can take it as its down projection."""
        path = self._path(module)
        result = self._then(y, ("call", path))
        if self.unread_child:
            return replace(result, dtype=None)
        dtype, is_quiet = self._computes_in(module, result.is_wider), self._is_quiet(module)
        if dtype == result.layer_dtype and self.autocast:  # That rounds a wider y as the op does.
            is_undone = is_quiet and result.steps[:-1] == (("cast", torch.float32),)
            result = replace(result, steps=result.steps[is_undone:], is_wider=False)
        self.has_down |= is_quiet and dtype == result.layer_dtype and len(result.steps) == 1
        self.unread_child = None if is_quiet else module.label
        return replace(result, dtype=dtype)

    def call_module(self, module: Held, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if len(args) == 1 and not kwargs else None
        kind = self.type_of(module)
        if isinstance(given, Input) and looks_linear(module.value):
            return self.project(module, given)
        is_transparent = (
            kind in (nn.Dropout, nn.Identity) and not self.unread_child and self._is_quiet(module)
        )
        if is_transparent and not self.truth(
            self.attribute(module, "inplace") if kind is nn.Dropout else False
        ):
            return super().call_module(module, args, kwargs)
        try:
            if isinstance(given, Result) or (isinstance(given, Branch) and self._is_glu(given)):
                return self.follow(module, given)
            if not _has_parameters(module.value):
                return super().call_module(module, args, kwargs)
            self.guard.test(f"{self.guard.constant(_has_parameters)}({module.variable})")
            if isinstance(given, Branch):
                raise UnreadableError(f"gives {module.label} what is no GLU with a known activation")
            raise UnreadableError(f"calls {module.label} on more than the GLU, or before it")
        except UnreadableError as error:
            self.object_to(str(error))
        if not looks_linear(module.value):
            return Unknown(sources_of(args))
        # There is no plan now. This only shows whether a gate comes later.
        return Unknown(frozenset({Columns(id(module.value), range(0))}))

    def _is_glu(self, branch: Branch) -> bool:
        return branch.form([projection.width for projection in self.projections]) is not None

    # The whole.

    def _plan(self, out: Any) -> Plan:
        result = self._result(out)
        effects = [step for step in result.steps if step[0] in ("call", "dropout")]
        if effects != self.effects or len(self.projections) != (1 if result.form.layout else 2):
            raise UnreadableError("calls a child whose result it does not return")
        if result.is_wider:
            raise UnreadableError(f"keeps the product wider than the {result.layer_dtype} that the op gives")
        first, last = self.projections[0], self.projections[-1]
        if first.style != last.style:
            raise UnreadableError("has projections that are sharded in different ways")
        # Our own modules name no activation here. They split nothing, so the op can gather for them.
        splits = result.form.activation and result.form.layout in ("gate_first", "gate_last")
        if splits and first.style and first.style.gives_shards(len(result.surroundings.leading()) + 1):
            self.refuse(tensor_parallel.MISPAIRED)
        paths, _, adapters, _ = zip(*self.projections, strict=True)
        return Plan(paths, adapters, first.style is not None, *result.form, result.steps, self.has_down)

    def run(self, script: Script) -> Reading:
        plan = None
        try:
            out = script(self, self.block, self._input())
            plan = None if self.objection else self._plan(out)
        except UnreadableError as error:
            self.object_to(str(error))
        except MissingError as error:
            self.object_to(f"reads {error}, which is absent")
        return Reading(
            self.guard.compile(),
            self.call_guard.compile(),
            None if self.objection else plan,
            self.objection or "",
            self.has_gate,
            self.fits_x,
            self.is_gathered,
        )
