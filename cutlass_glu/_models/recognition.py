"""Reads a block's forward, to find whether it is a GLU with a chain of steps before and after it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .._engine.jit.toolchain import find_toolchain
from .._reading.guard import Guard
from .._reading.values import (
    Held,
    MissingError,
    Symbol,
    Unknown,
    UnreadableError,
    label_of,
    leaves,
    sources_of,
)
from .._reading.with_torch import TorchReader
from .._spec.layer import autocast_dtype
from .._torch import BUFFERS, CHILDREN, PARAMETERS
from . import float8, linears, lora, steps, tensor_parallel
from .float8 import Storage
from .linears import Linear, is_lora, linears_in, looks_linear, wraps_one_linear
from .steps import Path, Step
from .tensors import COUNTS_TOKENS, Branch, Input, Result, Tokens, Traced
from .terms import Columns, Form
from .tiling import Tiling
from .tiling_reader import RESHAPES_TOKENS, Flat, Tile, TilingReader
from .weights import NotPlainError, is_ordinary

Script: TypeAlias = Callable[["BlockReader", Held, Input], Any]  # Reads a block's code, to its result.

WRITE_IT_OUT = "to fuse it, change that, or call cutlass_glu.glu in its forward"


class Plan(NamedTuple):
    """What a block computes, in plain data. Children go by name, so that like blocks can share it."""

    projections: tuple[Path, ...]  # In the order of their calls.
    adapters: tuple[tuple[str, ...] | None, ...]  # For each of those, as in `Linear`.
    joins_adapters: bool  # Whether one GEMM can serve every lora_A.
    is_column_parallel: bool
    activation: str
    layout: str | None
    gate: int  # Which of the projections is activated.
    compiles: bool  # Whether the gate's kernels are compiled at first use.
    before: tuple[Step, ...]
    after: tuple[Step, ...]
    recomputes: bool
    has_down: bool  # Whether the first step after the GLU calls a Linear that the op can take.
    tiling: Tiling | None = None  # Where it applies, all of the above is done to each tile in place of x.
    storages: tuple[Storage | None, ...] = ()  # Of w, v and down, if they are float8.


@dataclass(frozen=True, eq=False)
class Reading:
    """What a call does wherever both guards hold. It keeps no module and no tensor alive."""

    holds_for: Callable[[nn.Module], Any]  # With a plan, it gives the weights in place of True.
    suits: Callable[[Any, str | None], bool]  # Takes x, and the keyword by which it came.
    plan: Any  # A `Plan`, an `ExpertsPlan` or None.
    reason: str = ""  # Why there is no plan.
    has_gate: bool = False  # Whether it was seen to multiply two projections.
    fits_x: bool = True
    awaits_autocast: bool = False  # Under which there may be a plan.
    wraps_a_block: bool = False  # Whether the GLU is a patched child's.
    assumes_gathering: bool = False  # That FSDP will gather the weights. Such a reading is only for a report.


class Projection(NamedTuple):
    path: Path
    width: int
    linear: Linear
    style: tensor_parallel.Style | None


def _paths(module: nn.Module, wanted: object, path: Path = ()) -> Iterator[Path]:
    """To a module, a parameter or a buffer."""
    for table in (CHILDREN, PARAMETERS, BUFFERS):
        yield from ((*path, name) for name, item in getattr(module, table).items() if item is wanted)
    for name, child in getattr(module, CHILDREN).items() if len(path) < 4 else ():
        yield from () if child is None else _paths(child, wanted, (*path, name))


def _has_parameters(module: nn.Module) -> bool:
    return bool(getattr(module, PARAMETERS)) or any(
        child is not None and _has_parameters(child) for child in getattr(module, CHILDREN).values()
    )


def _moves_back(y: Any, like: Any) -> bool:
    return isinstance(y, Result) and not y.knows_device and isinstance(like, Input)


def _kind(linear: Linear) -> bool | None:
    """One kernel takes weights of one kind: not float8, or float8 with or without blocks."""
    return linear.scaled.has_blocks if linear.scaled else None


def _narrow(result: Result) -> Result:
    if result.is_wider:
        raise UnreadableError(f"keeps the product wider than the {result.layer_dtype} that the op gives")
    return result


class BlockReader(TilingReader):
    advice = WRITE_IT_OUT

    def __init__(self, block: nn.Module, x: Any, keyword: str | None, is_gathered: bool) -> None:
        super().__init__(Guard(self=block), Guard(x=x, keyword=keyword))
        self.block, self.is_gathered = self.guard.root("self", "self"), is_gathered
        self.fits_x, self.awaits_autocast, self.wraps_a_block = True, False, False

    def begin(self, is_past: bool) -> None:
        super().begin(is_past)
        self.projections: list[Projection] = []
        self.before: tuple[Step, ...] | None = None  # What the projections take.
        self.effects: list[Step] = []  # The steps that may not be left out, even if their result is.
        self.unread: list[Held] = []  # Children that have been called, and may have changed anything.
        self.down: Linear | None = None
        self.needs_a_built_in, self.recomputes = False, False
        self.takes_all_of_x = False  # Rather than a tile, in a projection or as a step's argument.

    def object_to(self, action: str) -> None:
        is_first = self.objection is None
        super().object_to(action)
        self.objection = f"{self.objection}; {self.advice}" if is_first else self.objection

    def refuse(self, reason: str) -> None:
        self.objection = self.objection or reason

    def observe(self, label: str) -> None:
        """The guard sees a setting before the call, so no child that has run since may have changed it."""
        unread, self.unread = self.unread, []
        for child in unread:
            reader = TorchReader(self.guard)
            reader.names, reader.is_idle = self.names, self.is_idle
            if not (is_lora(self.type_of(child)) and self._computes_in(self._plain(child, True))):
                reader.call(child, (Symbol(),), {})
            if reader.objection:
                raise UnreadableError(f"reads {label} after it calls {child.label}, which could change that")

    def apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "dropout":
            return self._dropout(*args, **kwargs)
        operands = [*args, *kwargs.values()]
        # The op computes in float32, and has erfc only as 1 - erf. Neither harms the built-in gates.
        self.needs_a_built_in |= name == "erfc" or any(
            isinstance(item, Branch) and item.dtype == torch.float64 != item.layer_dtype for item in operands
        )
        if name in ("to", "type_as") and not (len(args) == 2 and _moves_back(*args)):
            return super().apply(name, *args, **kwargs)
        if name not in steps.FUNCTIONS or any(isinstance(leaf, Unknown) for leaf in leaves(operands)):
            return super().apply(name, *args, **kwargs)
        branches = [item for item in operands if isinstance(item, Branch)]
        is_in_the_gate = name not in steps.REARRANGING and not any(
            isinstance(item, Held | Input | Result) for item in operands
        )
        if branches and (is_in_the_gate or not self._form(branches[0])):
            return super().apply(name, *args, **kwargs)
        return self._repeated(name, args, kwargs)

    def _repeated(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As a step, which each call will run on the real tensors."""
        tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, Traced)]
        if not (tensors and steps.can_repeat(name, len(args), kwargs)):
            raise UnreadableError(f"gives {name} arguments that are not supported")
        if name in steps.WRITING and isinstance(args[0], Input):  # The op may have saved that.
            raise UnreadableError("writes to its input")
        current = max(tensors, key=lambda one: (not isinstance(one, Input), len(getattr(one, "steps", ()))))

        def argument(item: Any) -> tuple[str, Any]:
            if item is current:
                return "given", steps.CURRENT
            if isinstance(item, Input) and item.steps in ((), self.before):
                self.takes_all_of_x |= not isinstance(item, Tile)
                return "given", steps.SOURCE if item.steps else steps.X
            if isinstance(item, Held) and is_ordinary(self, item):
                return "tensor", self._path(item)
            parts = [*item] if type(item) in (tuple, list) else [item]
            if not all(type(part) in (int, float, bool, str, type(None)) for part in parts):
                raise UnreadableError(f"gives {name} {label_of(item)} that cannot be given again")
            return "constant", tuple(item) if type(item) is list else item

        keyed = [*((None, item) for item in args), *kwargs.items()]
        y = self._then(current, (name, tuple((key, *argument(item)) for key, item in keyed)))
        return y if isinstance(y, Input) else _narrow(y).unknown()

    def _dropout(self, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
        if not (self.is_constant(p) and 0 <= p <= 1):
            raise ValueError
        if p == 0 or not self.truth(training):
            return input
        if self.truth(inplace):  # On a GPU that draws another mask.
            raise UnreadableError("applies dropout in place")
        return self._then(input, ("dropout", float(p)))

    # Children.

    def _path(self, held: Held) -> Path:
        path, owner = next(_paths(self.block.value, held.value), None), self.block
        if path is None:
            raise UnreadableError(f"uses {held.label}, which is not among its children or their tensors")
        for name in path:
            if name in getattr(owner.value, CHILDREN):
                owner = self.entry(self.table(owner, CHILDREN), name, held.label)
            else:
                self.observe(held.label)
                owner = self.attribute(owner, name)
        if owner.variable != held.variable:
            self.guard.test(f"{owner.variable} is {held.variable}")
        return path

    def _dtype_of(self, dtype: torch.dtype) -> torch.dtype:
        """As a Linear computes."""
        return autocast_dtype(dtype, self.autocast)

    def _examine(self, module: Held) -> tuple[Linear, tensor_parallel.Style | None]:
        if is_lora(self.type_of(module)):
            return lora.examine(self, module, self.autocast, self.is_gathered), None
        if self.type_of(module) is nn.Linear and self.has_hooks(module):
            style = self.guard.equal(f"{self.guard.constant(tensor_parallel.style_of)}({module.variable})")
            if style:
                return linears.examine_unhooked(self, module, takes_dtensors=True), style
        return linears.examine(self, module, self.is_gathered), None

    def _given(self, linear: Linear, dtype: torch.dtype | None) -> Linear:
        """A float8 Linear computes in x's `dtype`, whatever autocast says. Raises NotPlainError."""
        if not linear.scaled:
            return linear
        float8.check_input(linear.scaled, dtype, self.device())
        assert dtype is not None
        if self._dtype_of(dtype) != dtype:
            raise NotPlainError(
                f"has float8 weights, which ignore autocast; turn that off, or set it to {dtype}"
            )
        return linear._replace(dtypes=linear.dtypes | {dtype})

    def project(self, module: Held, x: Input) -> Branch:
        try:
            self.observe(module.label)
        except UnreadableError as error:  # The gate is still to be found, for the report.
            self.object_to(str(error))
        path, surroundings, before = self._path(module), x.surroundings, x.steps
        while before[-1:] == (("contiguous", None),):  # The op takes any strides.
            before = before[:-1]
        if self.before not in (None, before):
            self.refuse(f"it gives {'.'.join(path)} another input than the projection before; {WRITE_IT_OUT}")
        self.before = before
        self.takes_all_of_x |= not isinstance(x, Tile)
        try:
            linear, style = self._examine(module)
            linear = self._given(linear, x.dtype)
        except NotPlainError as error:
            self.awaits_autocast |= isinstance(error, lora.NeedsAutocastError) and not self.objection
            self.refuse(f"{'.'.join(path)} {error}")
            linear, style = Linear(vars(module.value).get("out_features", 2), frozenset()), None
        width, is_adapted = linear.out_features, linear.adapters is not None
        # If a child gives x another dtype than the weight's, the op raises as the Linear would.
        dtype = self._dtype_of(x.dtype or next(iter(linear.dtypes), torch.float32))
        if not self.objection and {*map(self._dtype_of, linear.dtypes)} != {dtype}:
            self.fits_x = False
            self.refuse(
                f"{'.'.join(path)} is given an x of another dtype than its own; cast x, or use autocast"
            )
        is_taken = {"dense": True, "distributed": style and not before, "jagged": not (is_adapted or before)}
        if not is_taken[self.kind_of_x] or (linear.scaled and (style or self.kind_of_x != "dense")):
            self.refuse(f"it is given no ordinary tensor; {WRITE_IT_OUT}")
        if style:  # Its hooks may gather tokens, or leave this process some of the columns.
            rank = len(surroundings.leading()) + 1
            width = style.local_rows if style.gives_shards(rank) else width
            surroundings = surroundings._replace(
                leading=lambda: tuple(Tokens((axis,)) for axis in range(rank - 1))
            )
        self.projections.append(Projection(path, width, linear, style))
        return Branch.projected(len(self.projections) - 1, width, dtype, surroundings)

    def _form(self, branch: Branch) -> Form | None:
        """Any element-wise function of both branches will do, once they have been multiplied."""
        may_compile = self.has_gate and not self.needs_a_built_in
        return branch.form([projection.width for projection in self.projections], may_compile)

    def _result(self, y: Any) -> Result:
        if isinstance(y, Branch) and (form := self._form(y)):
            return y.as_glu(form)
        if not isinstance(y, Result):
            raise UnreadableError("hands on what is no element-wise function of both its branches")
        return y

    def _then(self, y: Any, step: Step) -> Any:
        self.effects.append(step)
        if isinstance(y, Input) and not self.projections:
            return y.after(step)
        result = self._result(y)
        return replace(result, steps=(*result.steps, step))

    def _is_quiet(self, module: Held) -> bool:
        """Whether calling it can change nothing that the block reads."""
        is_torchs = self.type_of(module).__module__.startswith("torch.nn.modules.")
        is_leaf = is_torchs and not self.guard.test(self.table(module, CHILDREN).variable)
        return is_leaf and not self.is_hooked(module) and self.has_stock_forward(module)

    def _plain(self, module: Held, counts_adapted: bool) -> Linear | None:
        """None unless it is a Linear that nothing has changed."""
        try:
            is_adapted = counts_adapted and is_lora(self.type_of(module))
            return self._examine(module)[0] if is_adapted else linears.examine(self, module, self.is_gathered)
        except NotPlainError:
            return None

    def _computes_in(self, linear: Linear | None, given: torch.dtype | None = None) -> torch.dtype | None:
        """None if that is not known. For a float8 Linear it takes the dtype that it is `given`."""
        try:
            dtypes = {*map(self._dtype_of, self._given(linear, given).dtypes)} if linear else set()
        except NotPlainError:
            return None
        return dtypes.pop() if len(dtypes) == 1 else None

    def follow(self, module: Held, y: Any) -> Any:
        """The module will be called as it is, unless the op can take it as its down projection."""
        result = self._then(y, ("call", self._path(module)))
        is_quiet = not self.unread and self._is_quiet(module)
        if isinstance(result, Input):
            self.unread += [] if is_quiet else [module]
            return result
        linear = None if self.unread else self._plain(module, result.is_wider)
        is_quiet |= linear is not None and linear.adapters is None
        dtype, first = self._computes_in(linear, result.dtype), self.projections[0]
        if dtype == result.layer_dtype and self.autocast:  # That rounds a wider y as the op does.
            is_undone = is_quiet and result.steps[:-1] == (("cast", torch.float32),)
            result = replace(result, steps=result.steps[is_undone:], is_wider=False)
        is_next = is_quiet and dtype == result.layer_dtype and len(result.steps) == 1 and not first.style
        if is_next and linear and _kind(linear) == _kind(first.linear):
            self.down = linear
        self.unread += [] if is_quiet else [module]
        return replace(_narrow(result), dtype=dtype) if dtype else _narrow(result).unknown()

    def call_module(self, module: Held, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if len(args) == 1 and not kwargs else None
        kind = self.type_of(module)
        if isinstance(given, Input) and looks_linear(module.value):
            return self.project(module, given)
        is_patched = self.is_written_in(self.member(kind, "forward"), f"{__package__}.fusion")
        had_gate = self.has_gate  # One inside a child is that child's own.
        if isinstance(given, Input) and not given.steps and is_patched and not self.is_hooked(module):
            self.wraps_a_block = True
            y, self.has_gate = self.script(self, module, given), had_gate
            return y
        if isinstance(given, Input) and not is_patched and wraps_one_linear(module.value):
            y = super().call_module(module, args, kwargs)
            if self.has_gate > had_gate:
                self.object_to(f"has its gate in {module.label}, which is not fused")
            self.has_gate = had_gate
            return y
        is_transparent = kind in (nn.Dropout, nn.Identity) and not self.unread and self._is_quiet(module)
        if is_transparent and not self.truth(
            self.attribute(module, "inplace") if kind is nn.Dropout else False
        ):
            return super().call_module(module, args, kwargs)
        try:
            is_before = isinstance(given, Input) and not self.projections and not [*linears_in(module.value)]
            if is_before or isinstance(given, Result) or (isinstance(given, Branch) and self._form(given)):
                return self.follow(module, given)
            if not _has_parameters(module.value):
                return super().call_module(module, args, kwargs)
            self.guard.test(f"{self.guard.constant(_has_parameters)}({module.variable})")
            if isinstance(given, Branch):
                raise UnreadableError(f"gives {module.label} one branch alone")
            if isinstance(given, Flat):
                raise UnreadableError(RESHAPES_TOKENS)
            raise UnreadableError(f"calls {module.label} on more than one tensor, or beside the GLU")
        except UnreadableError as error:
            self.object_to(str(error))
        if not looks_linear(module.value):
            return Unknown(sources_of(args))
        # There is no plan now. This only shows whether a gate comes later.
        return Unknown(frozenset({Columns(id(module.value), range(0))}))

    # The whole.

    def require_compiler(self, form: Form) -> None:
        may_lack_a_compiler = form.compiles and self.call_guard.equal("x.is_cuda")
        if may_lack_a_compiler and isinstance(problem := find_toolchain(), str):
            self.refuse(f"its gate is not built in, and {problem}")

    def _plan(self, out: Any) -> Plan:
        out, tiling = self.untiled(out)
        result, before = self._result(out), self.before or ()
        if tiling and (self.takes_all_of_x or self.projections[0].style):
            raise UnreadableError("computes a tile from more than that tile")
        effects = [step for step in (*before, *result.steps) if step[0] not in steps.HARMLESS]
        if effects != self.effects or len(self.projections) != (1 if result.form.layout else 2):
            raise UnreadableError("computes something that it does not return, or uses it twice")
        _narrow(result)
        self.require_compiler(result.form)
        first, last = self.projections[0], self.projections[-1]
        if first.style != last.style:
            raise UnreadableError("has projections that are sharded in different ways")
        # Our own modules name no activation here. They split nothing, so the op can gather for them.
        splits = result.form.activation and result.form.layout in ("gate_first", "gate_last")
        if splits and first.style and first.style.gives_shards(len(result.surroundings.leading()) + 1):
            self.refuse(tensor_parallel.MISPAIRED)
        paths, adapters = zip(*((one.path, one.linear.adapters) for one in self.projections), strict=True)
        joinable = first.linear.joinable | last.linear.joinable
        # Under autocast torch keeps the cast of each lora_A, and would not keep that of their join.
        joins = len(joinable) == 1 and None not in joinable and not self.autocast
        is_parallel, has_down = first.style is not None, self.down is not None
        return Plan(
            paths, adapters, joins, is_parallel, *result.form, before, result.steps, self.recomputes, has_down
        )._replace(tiling=tiling, storages=self._storages(result.form))

    def _linears(self, gate: int, layout: str | None) -> tuple[Linear | None, ...]:
        """Those that hold w, v and down."""
        return self.projections[gate].linear, None if layout else self.projections[1 - gate].linear, self.down

    def _storages(self, form: Form) -> tuple[Storage | None, ...]:
        first, last = self.projections[0], self.projections[-1]
        if _kind(first.linear) != _kind(last.linear):
            self.refuse("its two projections are quantised in different ways; quantise both alike")
        if not first.linear.scaled:
            return ()
        try:
            float8.check_layout(first.linear.scaled, form.layout)
        except NotPlainError as error:
            self.refuse(f"{'.'.join(first.path)} {error}")
        found = self._linears(form.gate, form.layout)
        return tuple(one.scaled.storage if one and one.scaled else None for one in found)

    def _weights(self, plan: Plan) -> str:
        (w, b), (v, c), down = (
            one.variables if one else ("None", "None") for one in self._linears(plan.gate, plan.layout)
        )
        return ", ".join((w, v, b, c, *down))

    def _read_side(self, is_past: bool) -> Plan | None:
        self.begin(is_past)
        try:
            out = self.script(self, self.block, self.read_input())
            return None if self.objection else self._plan(out)
        except UnreadableError as error:
            self.object_to(str(error))
        except MissingError as error:
            self.object_to(f"reads {error}, which is absent")
        except Exception as error:  # Some object is not as any rule expects, which is no reason to fail.
            self.object_to(f"cannot be read ({type(error).__name__})")
        return None

    def run(self, script: Script) -> Reading:
        self.script = script
        plan = self._read_side(is_past=True)
        # One plan serves both sides, so that no guard counts tokens and the report holds for any number.
        if self.threshold and (short := self._read_side(is_past=False)) != plan:
            if plan and plan.tiling and short == plan._replace(tiling=None):
                plan = plan._replace(tiling=(self.threshold, *plan.tiling[1:]))
            else:
                self.object_to(f"{COUNTS_TOKENS} for more than whether to take them in tiles")
        plan = None if self.objection else plan
        return Reading(
            self.guard.compile(self._weights(plan) if plan else "True"),
            self.call_guard.compile(),
            plan,
            self.objection or "",
            self.has_gate,
            self.fits_x,
            self.awaits_autocast,
            self.wraps_a_block,
            self.is_gathered,
        )
