"""transformers' experts interface. transformers itself is never imported.

A decorator gives a set of experts some flags, and a forward that looks its implementation up by name.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._ops.imports import after_import
from .._reading.values import Bound, Captured, Held
from .._reading.with_torch import home_of, name_in_torch
from . import float8_transformers, fusion
from .expert_reader import BIASES, WEIGHTS, ExpertsPlan, ExpertsReader
from .tensors import Branch, Input

NAME = "cutlass_glu"  # Of our implementation.
_HOME = "transformers.integrations.moe"
_FLOAT8_HOME = float8_transformers.HOME
_TABLES = {_HOME: "ALL_EXPERTS_FUNCTIONS", _FLOAT8_HOME: "ALL_FP8_EXPERTS_FUNCTIONS"}
# Those that the flags and `_apply_gate` define: whether each casts x to the weights, and follows autocast.
_IMPLEMENTATIONS = {
    "grouped_mm_experts_forward": (True, False),
    "auto_experts_forward": (True, False),  # It picks one of the others. This is the one that rounds least.
    "batched_mm_experts_forward": (False, True),
}
# Of the arguments, by each name that a forward or an implementation has for them.
PLACES = {
    "hidden_states": 0,
    "top_k_index": 1,
    "router_indices": 1,
    "top_k_weights": 2,
    "routing_weights": 2,
}
_KNOWN_FLAGS = "experts_interface", "is_concatenated", "is_transposed", "has_bias"
_OWN_WAY = "it runs as before, and needs nothing from you"
_OTHER_FLAGS = {
    "has_gate": f"its experts have no gate; {_OWN_WAY}",
    "has_post_expert_norm": f"it has a norm after each expert's down projection; {_OWN_WAY}",
}
_SWITCH = 'to fuse it, call model.set_experts_implementation("grouped_mm")'
# All that transformers' usual loop over the experts names.
_USUAL_LOOP = {
    *("torch", "nn", "functional", "F", "no_grad", "one_hot", "permute", "greater", "sum", "nonzero"),
    *("where", "zeros_like", "float32", "dtype", "device", "to", "index_add_", "linear", "chunk"),
    *("num_experts", "act_fn", "_apply_gate", *WEIGHTS, *BIASES),
}


def uses_interface(kind: type) -> bool:
    """Also if a subclass has a forward of its own. `FP8Experts` is decorated only once a model is loaded."""
    is_decorated = any(home_of(vars(base).get("forward")) == _HOME for base in kind.__mro__)
    return is_decorated or float8_transformers.is_experts(kind)


def _read_flags(reader: ExpertsReader) -> None:
    """A flag that we do not know must be as it is by default."""
    decorator = sys.modules[_HOME].use_experts_implementation
    for flag, default in (getattr(decorator, "__kwdefaults__", None) or {}).items():
        if flag not in _KNOWN_FLAGS and reader.setting(flag, default) != default:
            raise reader.refusal(_OTHER_FLAGS.get(flag, f"it sets {flag}, which the op lacks; {_OWN_WAY}"))
    reader.find_stacks(reader.truth(reader.setting("has_bias", False)))


def _gate_of(reader: ExpertsReader, merged: Branch) -> Any:
    return reader.call(reader.attribute(reader.experts, "_apply_gate"), (merged,), {})


def _usual_gate(reader: ExpertsReader, merged: Branch) -> Any:
    gate, value = reader.apply("chunk", merged, 2, -1)
    return reader.operate("mul", reader.call(reader.attribute(reader.experts, "act_fn"), (gate,), {}), value)


def _plan(reader: ExpertsReader, x: Input, casts: bool, autocasts: bool) -> ExpertsPlan:
    is_transposed = reader.truth(reader.setting("is_transposed", False))
    return reader.plan(x, partial(_gate_of, reader), is_transposed, casts, autocasts)


def _helpers(function: Any) -> Iterator[str]:
    """The names of the functions of its own file that it calls, and that those call."""
    for name in function.__code__.co_names:
        if name.startswith("_") or name in _IMPLEMENTATIONS:
            helper = function.__globals__.get(name)
            yield from (name,) if helper is not None else ()
            yield from _helpers(helper) if home_of(helper) == _HOME and helper is not function else ()


def _require_stock(reader: ExpertsReader, function: Held) -> None:
    """That nobody has replaced the GEMMs, or anything on the way to them."""
    guard, ours = reader.guard, function.value.__globals__
    parts = [(vars(F), "linear"), (vars(F), "grouped_mm"), (vars(torch), "bmm")]
    for table, name in (*parts, *((ours, name) for name in _helpers(function.value))):
        found = guard.same(f"{guard.constant(table)}[{name!r}]")
        if not (home_of(found) == _HOME if table is ours else name_in_torch(found) == name):
            raise reader.refusal(f"{name} has been replaced, in torch or in transformers; restore it")


def _read_loop(reader: ExpertsReader, x: Input, loop: Held) -> ExpertsPlan:
    """The class's own forward. It takes no notice of the flags, and may take none of `_apply_gate`."""
    is_theirs = reader.is_written_in(loop, "transformers.models")
    if not (is_theirs and (names := {*loop.value.__code__.co_names}) <= _USUAL_LOOP):
        raise reader.refusal(f"it runs an eager loop of its own, which cannot be read; {_SWITCH}")
    _require_stock(reader, loop)
    reader.find_stacks(BIASES[0] in names)
    gate = partial(_gate_of if "_apply_gate" in names else _usual_gate, reader)
    return reader.plan(x, gate, is_transposed="linear" not in names, casts=False, autocasts=True)


def _read_float8(reader: ExpertsReader, x: Input, name: str) -> ExpertsPlan:
    """`FP8Experts`' own loop, or an implementation of its table's."""
    if name == "eager":
        linear = reader.attribute(reader.experts, "linear")
        if not (isinstance(linear, Bound) and reader.is_written_in(linear.function, _FLOAT8_HOME)):
            raise reader.refusal("its method linear has been replaced; restore it")
    if not float8_transformers.is_experts(reader.type_of(reader.experts)):
        raise reader.refusal(f"it is no FP8Experts, yet runs an implementation of theirs; {_SWITCH}")
    return _plan(reader, x, casts=False, autocasts=False)


def _undecorated(reader: ExpertsReader, forward: Any) -> Any:
    """Loading a model decorates `FP8Experts` once more for each of its layers."""
    if not (isinstance(forward, Held) and home_of(forward.value) == _HOME):
        return forward
    inner = inspect.unwrap(reader.guard.same(forward.variable), stop=lambda one: home_of(one) != _HOME)
    return reader.held(inner, forward.label)


def _implementation(reader: ExpertsReader, forward: Any) -> tuple[Any, Any]:
    """What the decorator's forward would call, and its name."""
    function = forward.function if isinstance(forward, Bound) else None
    if isinstance(function, Held) and reader.is_written_in(function, _FLOAT8_HOME):
        return function, "eager"
    if not (isinstance(function, Held) and reader.is_written_in(function, _HOME)):
        raise reader.refusal(f"its class has a forward of its own, which cannot be read; {reader.advice}")
    code = function.value.__code__

    def captured(name: str) -> Any:
        return reader.captured_variable(Captured(function, code.co_freevars.index(name)), name)

    if "experts_interface" in code.co_freevars:
        interface = captured("experts_interface")
    else:  # The first releases of transformers 5 have one table for all.
        interface = reader.global_variable(function, _TABLES[_HOME])
    if "get_interface" in code.co_names:
        lookup = reader.attribute(interface, "get_interface")
        if not (isinstance(lookup, Bound) and reader.is_written_in(lookup.function, _HOME)):
            raise reader.refusal("get_interface has been replaced in transformers; restore it")
    name = reader.attribute(reader.attribute(reader.experts, "config"), "_experts_implementation")
    if name is None or (name == "eager" and not _is_registered(reader, interface, name)):
        return _undecorated(reader, captured("original_forward")), "eager"
    return reader.operate("getitem", interface, name), name


def _is_registered(reader: ExpertsReader, interface: Held, name: str) -> bool:
    tables = (reader.attribute(interface, table) for table in ("_local_mapping", "_global_mapping"))
    return any(reader.truth(reader.is_in(name, table)) for table in tables)


def read_experts(reader: ExpertsReader, forward: Any, x: Input) -> ExpertsPlan:
    """`forward` is the set's own method."""
    _read_flags(reader)
    function, name = _implementation(reader, forward)
    if type(getattr(function, "value", None)) is FunctionType:
        reader.pin(function)
        code, home, keywords = function.value.__code__, home_of(function.value), reader.keyword.split()
        if [*code.co_varnames[4 - len(keywords) : 4]] != keywords:
            raise reader.refusal("it is given keywords that its implementation lacks; pass those by position")
        if home == __name__:
            return _plan(reader, x, casts=True, autocasts=True)
        if home == _FLOAT8_HOME and code.co_name in ("forward", *float8_transformers.IMPLEMENTATIONS):
            return _read_float8(reader, x, name)
        # Only the implementations above know the scales of an `FP8Experts`.
        has_scales_apart = float8_transformers.is_experts(reader.type_of(reader.experts))
        if home == _HOME and code.co_name in _IMPLEMENTATIONS and not has_scales_apart:
            _require_stock(reader, function)
            return _plan(reader, x, *_IMPLEMENTATIONS[code.co_name])
        if name == "eager" and not has_scales_apart:
            return _read_loop(reader, x, function)
    raise reader.refusal(f"its experts_implementation is {name!r}, which may compute otherwise; {_SWITCH}")


@ExpertsReader.runs
def _read_registered(reader: Any, block: Held, x: Input) -> ExpertsPlan:
    _read_flags(reader)
    return _plan(reader, x, casts=True, autocasts=True)


def _implementation_for(table: Any) -> Callable[..., Any]:
    default = "auto" if "auto" in table else "grouped_mm"  # As transformers chooses.

    def experts_forward(
        self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        # A patched forward never passes None as its keywords, so their readings stay apart.
        out = fusion.call_experts(self, hidden_states, top_k_index, top_k_weights, None, _read_registered)
        return table[default](self, hidden_states, top_k_index, top_k_weights) if out is None else out

    return experts_forward


def _register(module: Any) -> None:
    if (table := getattr(module, _TABLES[module.__name__], None)) is not None:
        table.register(NAME, _implementation_for(table))


for _module in _TABLES:
    after_import(_module, _register)
