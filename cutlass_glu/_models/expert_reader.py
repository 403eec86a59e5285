"""Reads a set of experts: two stacks of weights, with a gate between them.

Its forward loops over data, so it cannot be read. A script knows what that does, and has only the gate read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import nn

from .._reading.values import Held, MissingError, UnreadableError
from .._spec.layer import DTYPES, autocast_dtype, is_dtensor
from .._torch import CHILDREN, PARAMETERS
from . import float8, float8_torchao, float8_transformers, linears, steps
from .float8 import LibraryWeight, Storage
from .recognition import BlockReader, Projection
from .tensors import Branch, Input, Tokens
from .weights import NotPlainError, is_ordinary

WEIGHTS, BIASES = ("gate_up_proj", "down_proj"), ("gate_up_proj_bias", "down_proj_bias")
QUANTISED = "its weights are quantised or otherwise special; load the model unquantised to fuse it"
_SHARDED = (
    "its weights are DTensors; under transformers' own tensor or expert parallelism, "
    'loading with experts_implementation="cutlass_glu" fuses each rank\'s share'
)
_LISTS = "parametrizations"  # The child in which torch keeps a module's.

Function = TypeVar("Function", bound=Callable[..., Any])
# The weight, how many wrappers lie around its own, the adapter's name, and whether its product is transposed.
Adapter: TypeAlias = tuple[str, int, str, bool]


class ExpertsPlan(NamedTuple):
    activation: str
    layout: str | None
    compiles: bool  # Whether the gate's kernels are compiled at first use.
    recomputes: bool
    is_transposed: bool  # Whether the weights are stored [E, K, N].
    has_biases: bool
    dtype: torch.dtype | None  # To which x is cast, if it has another. The result gets x's again.
    leaves_autocast: bool
    path: steps.Path = ()  # To the set, from a wrapper of PEFT's.
    adapters: tuple[Adapter, ...] = ()
    storages: tuple[Storage, ...] = ()  # Of both weights, if they are float8.


def _adapted_weights(module: nn.Module) -> tuple[str, ...]:
    """Those that are parametrised, if all of that is PEFT's LoRA, which gives the same on every read."""
    kind, lists = type(module), getattr(getattr(module, CHILDREN)[_LISTS], CHILDREN)
    homes = {type(one).__module__ for each in lists.values() for one in getattr(each, CHILDREN).values()}
    is_torchs_class = kind.__name__ == f"Parametrized{kind.__bases__[0].__name__}"
    return (*lists,) if is_torchs_class and homes == {"peft.tuners.lora.layer"} else ()


class ExpertsReader(BlockReader):
    advice = "to fuse it, change that, or call cutlass_glu.moe in its forward"

    def __init__(self, block: nn.Module, x: Any, keyword: str | None, is_gathered: bool) -> None:
        super().__init__(block, x, keyword, is_gathered)
        self.has_gate, self.keyword = True, self.call_guard.equal("keyword")
        self.turn_to(self.block)
        self.adapted: tuple[str, ...] = ()
        self.stacks: list[Held] = []  # As in WEIGHTS and BIASES.
        self.scaled: dict[str, LibraryWeight] = {}  # Those of the weights that are float8.

    def turn_to(self, experts: Held) -> None:
        """The set is the block itself, unless PEFT has wrapped it."""
        self.experts = experts
        self.is_parametrised = self.guard.test(f"{_LISTS!r} in {experts.variable}.__dict__[{CHILDREN!r}]")

    @classmethod
    def runs(cls, function: Function) -> Function:
        """Marks a script as one that needs this reader."""
        vars(function)["reader"] = cls
        return function

    def type_of(self, held: Held) -> type:
        """PEFT parametrises a weight for one call at a time, so the class that torch adds is always new."""
        if not (self.is_parametrised and held.value is self.experts.value):
            return super().type_of(held)
        kind: type = self.guard.same(f"type({held.variable}).__bases__[0]")
        return kind

    def stored_attribute(self, owner: Held, name: str) -> Any:
        if owner.value is self.experts.value and name in self.adapted:
            raise UnreadableError(f"reads {owner.label}.{name}, which is parametrised")
        return super().stored_attribute(owner, name)

    def refusal(self, reason: str) -> UnreadableError:
        """To raise. `reason` is whole, with its next step."""
        self.refuse(reason)
        return UnreadableError()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except NotPlainError as error:
            raise self.refusal(f"it {error}") from None

    def setting(self, name: str, default: Any, owner: Held | None = None) -> Any:
        try:
            return self.attribute(owner or self.experts, name)
        except MissingError:
            return default

    def _stack(self, name: str) -> Held:
        """For an adapted one, the tensor under the adapter, which has the same dtype and shape."""
        if name in self.adapted:
            stored = f"{CHILDREN}[{_LISTS!r}].{CHILDREN}[{name!r}].{PARAMETERS}['original']"
            found = self.guard.fetch(f"{self.experts.variable}.{stored}", f"{self.experts.label}.{name}")
        else:
            found = self.attribute(self.experts, name)
        if not isinstance(found, Held):
            raise self.refusal(QUANTISED)
        if name in WEIGHTS and (scaled := self._as_float8(name, found)):
            self.scaled[name] = scaled
        elif not is_ordinary(self, found, self.is_gathered):
            raise self.refusal(_SHARDED if is_dtensor(found.value) else QUANTISED)
        elif self.guard.same(f"{found.variable}.dtype") not in DTYPES:
            raise self.refusal(QUANTISED)
        return found

    def _as_float8(self, name: str, stack: Held) -> LibraryWeight | None:
        with self._refusing():
            if not self.adapted and float8_torchao.is_float8(self, stack):
                return float8_torchao.examine(self, stack, name)
            if float8_transformers.is_experts(self.type_of(self.experts)):
                return float8_transformers.examine_stack(self, self.experts, name, stack, self.is_gathered)
        return None

    def find_stacks(self, has_biases: bool) -> None:
        if self.is_parametrised:
            self.adapted = self.guard.equal(
                f"{self.guard.constant(_adapted_weights)}({self.experts.variable})"
            )
            if not self.adapted:
                raise self.refusal("it has parametrizations other than PEFT's LoRA; remove them first")
        self.scaled = {}
        self.stacks = [*map(self._stack, (*WEIGHTS, *BIASES * has_biases))]

    def _unscaled(self) -> list[Held]:
        return self.stacks[len(self.scaled) :]

    def _check_float8(self, x: Input, is_transposed: bool) -> None:
        if len(self.scaled) != len(WEIGHTS) or len({one.has_blocks for one in self.scaled.values()}) != 1:
            raise self.refusal("its two weights are quantised in different ways; quantise both alike")
        if is_transposed:
            raise self.refusal(
                "its float8 weights are stored transposed; load the model unquantised to fuse it"
            )
        with self._refusing():
            for weight in self.scaled.values():
                float8.check_input(weight, x.dtype, self.device())

    def _merged_width(self, is_transposed: bool) -> int:
        scaled = [one.shape for one in self.scaled.values()]
        up, down, *biases = *scaled, *map(self.shape_of, self._unscaled())
        if len(up) == len(down) == 3:
            up, down = ((e, n, k) if is_transposed else (e, k, n) for e, k, n in (up, down))
            count = self.setting("num_experts", up[0])
            expected = (count, 2 * down[2], down[1]), count, [up[:2], down[:2]][: len(biases)]
            if (up, down[0], biases) == expected:
                return up[1]
        raise self.refusal(f"its weights' shapes are not those of num_experts gated MLPs; {self.advice}")

    def plan(
        self, x: Input, gate: Callable[[Branch], Any], is_transposed: bool, casts: bool, autocasts: bool
    ) -> ExpertsPlan:
        """The set's own GEMMs may cast their input to the weight's dtype, and may follow autocast."""
        if self.kind_of_x != "dense" or len(x.surroundings.leading()) != 1:
            raise self.refusal("it is given no ordinary matrix of tokens; pass it x as [tokens, width]")
        if self.scaled:  # Such GEMMs compute in x's dtype.
            self._check_float8(x, is_transposed)
            casts = autocasts = False
        width, target = self._merged_width(is_transposed), self.autocast if autocasts else None
        given = [x.known_dtype()] * bool(self.scaled) + [stack.value.dtype for stack in self._unscaled()]
        dtype, *others = {autocast_dtype(one, target) for one in given}
        if others:
            raise self.refusal("its weights and biases differ in dtype; cast them to one")
        if not casts and autocast_dtype(x.known_dtype(), target) != dtype:
            raise self.refusal("it is given an x of another dtype than its own; cast x, or use autocast")

        self.projections.append(Projection((), width, linears.Linear(width, frozenset({dtype})), None))
        pairs = x.surroundings._replace(leading=lambda: (Tokens("that chose an expert"),))
        result = self._result(gate(Branch.projected(0, width, dtype, pairs)))
        if self.effects or any(name not in steps.HARMLESS for name, _ in result.steps):
            raise UnreadableError("does more between its projections than an element-wise gate")
        dtypes = [detail for name, detail in result.steps if name == "cast"]
        if any(torch.promote_types(one, dtype) != one for one in dtypes):
            raise UnreadableError(f"rounds its gate's result to less than {dtype}")
        if not casts and autocast_dtype(result.known_dtype(), target) != dtype:
            raise UnreadableError(f"keeps the product wider than the {dtype} that the op gives")
        self.require_compiler(form := result.form)
        if self.scaled:
            with self._refusing():
                float8.check_layout(self.scaled[WEIGHTS[0]], form.layout)
        return ExpertsPlan(
            form.activation,
            form.layout,
            form.compiles,
            self.recomputes,
            is_transposed,
            has_biases=len(self.stacks) > len(WEIGHTS),
            dtype=None if x.dtype == dtype else dtype,
            leaves_autocast=autocast_dtype(dtype, self.autocast) != dtype,
            storages=tuple(one.storage for one in self.scaled.values()),
        )

    # A script gives the plan itself.

    def _plan(self, out: Any) -> Any:
        return out

    def _weights(self, plan: Any) -> str:
        variables = [one.expression for one in self.scaled.values()]
        variables += [*(stack.variable for stack in self._unscaled()), "None", "None"]
        return "True" if self.adapted else ", ".join(variables[:4])
