"""Turns PEFT's LoRA on a set of experts into the op's factors. peft itself is never imported.

Each adapted weight has a `ParamWrapper` around the set, or around the wrapper of another weight. On each call
that would add a full-size delta to its weight. A patched one stands in for all that lies inside it.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._engine.padding import ALIGNMENT
from .._reading.values import Bound, Held
from .._torch import CHILDREN
from . import float8, lora
from .expert_reader import WEIGHTS, Adapter, ExpertsPlan, ExpertsReader
from .linears import HOOKED, child_at, why_hooked
from .weights import NotPlainError

_HOME, _INNER, _SWAPPED = "peft.tuners.lora.layer", "base_layer", "_did_swap_in_out_features"
# What a wrapper's forward goes through. Some releases lack some of these.
_METHODS = (
    *("_check_forward_args", "_activate_lora", "_remove_parametrizations"),
    *("get_delta_weight", "get_delta_factors", "get_param", "get_base_layer"),
)
_PROXIES = "_LoraParameterProxy", "_LoraFactorsProxy"
_HOOKED = "has a hook, or a forward of its own; remove that, or move it to the outermost ParamWrapper"
_UNKNOWN_LAYOUT = "lays out its adapters in a way that is not known; use a peft from 0.17 to 0.22"


def is_wrapper(kind: type) -> bool:
    return any(base.__name__ == "ParamWrapper" and base.__module__ == _HOME for base in kind.__mro__)


def innermost(module: nn.Module) -> nn.Module:
    return innermost(child_at(module, (_INNER,))) if is_wrapper(type(module)) else module


def _by_expert(first: Tensor, second: Tensor, count: int, is_flipped: bool) -> tuple[Tensor, Tensor]:
    """Views, for a delta of `b @ a`. Expert e owns a block of A's rows, and B's columns `e::count`."""
    a, b = first.unflatten(0, (count, -1)), second.unflatten(1, (-1, count)).permute(2, 0, 1)
    return (b.mT, a.mT) if is_flipped else (a, b)


def _gives_our_delta(kind: Any, is_swapped: bool) -> bool:
    """Tries PEFT's methods on a tiny adapter, since no shape tells how a release orders the experts."""
    first, second = torch.arange(48, dtype=torch.float64).square().view(2, 6, 4)
    a, b = _by_expert(first, second.T, 3, not is_swapped)
    expected = 2 * b @ a
    wrapper = SimpleNamespace(
        lora_A={"": SimpleNamespace(weight=first)},
        lora_B={"": SimpleNamespace(weight=second.T)},
        scaling={"": 2},
        num_experts=3,
        get_param=lambda: expected,
        get_base_layer=lambda: None,
        **{_SWAPPED: is_swapped},
    )
    try:
        deltas = [kind.get_delta_weight(wrapper, "")]
        if hasattr(kind, "get_delta_factors"):
            left, right, scaling = kind.get_delta_factors(wrapper, "")
            deltas.append(scaling * left @ right)
        return all(torch.equal(delta, expected) for delta in deltas)
    except Exception:  # Such as for a setting that a later release reads.
        return False


def unwrap(reader: ExpertsReader) -> list[Held]:
    """The wrappers from the outermost on, and last the set, which the reader then reads."""
    layers = [reader.block]
    while is_wrapper(reader.type_of(layers[-1])):
        children = reader.table(layers[-1], CHILDREN)
        layers.append(reader.entry(children, _INNER, f"{layers[-1].label}.{_INNER}"))
        reader.turn_to(layers[-1])
    return layers


def _check_inner(reader: ExpertsReader, layer: Held, forward: Any) -> None:
    """It will not be called, so its call must do no more than `forward`."""
    called = reader.member(reader.type_of(layer), "forward")
    is_ours = reader.is_written_in(called, f"{__package__}.fusion")
    if reader.is_hooked(layer) or not (is_ours or (called and called.variable == forward.function.variable)):
        raise NotPlainError(why_hooked(reader, layer).replace(HOOKED, _HOOKED))


def _check_methods(reader: ExpertsReader, wrapper: Held, forward: Any) -> None:
    if not (isinstance(forward, Bound) and reader.is_written_in(forward.function, _HOME)):
        raise NotPlainError("has a forward that is not PEFT's; restore it")
    kind, attributes = reader.type_of(wrapper), reader.dict_of(wrapper)
    functions = {name: reader.member(kind, name) for name in _METHODS}
    for name in {*_PROXIES} & {*forward.function.value.__globals__}:
        proxy = reader.guard.same(reader.global_variable(forward.function, name).variable)
        functions[f"{name}.forward"] = reader.member(proxy, "forward")
    for name, function in functions.items():
        if function and reader.is_written_in(function, "contextlib"):
            function = reader.read(f"{function.variable}.__wrapped__", name)
        is_stock = function is None or reader.is_written_in(function, "peft")
        if not is_stock or reader.truth(reader.is_in(name, attributes)):
            raise NotPlainError(f"has a {name} that is not PEFT's; restore it")


def _flips(reader: ExpertsReader, wrapper: Held, plan: ExpertsPlan) -> bool:
    """Whether `B @ A` is the transpose of what the op adds. Before peft 0.19.1, it is for most models."""
    is_swapped = reader.truth(reader.setting(_SWAPPED, False, wrapper))
    with ThreadPoolExecutor(1) as pool:  # A new thread has no tracer, no mode and no autocast.
        if not pool.submit(_gives_our_delta, reader.type_of(wrapper), is_swapped).result():
            raise NotPlainError(_UNKNOWN_LAYOUT)
    return is_swapped == plan.is_transposed


def _adapters(
    reader: ExpertsReader, wrapper: Held, depth: int, plan: ExpertsPlan, dtype: torch.dtype
) -> list[Adapter]:
    if not (names := lora.active_adapters(reader, wrapper)):
        return []
    if plan.storages:
        raise NotPlainError(float8.ADAPTED)
    if (target := reader.attribute(wrapper, "parameter_name")) not in WEIGHTS:
        raise NotPlainError(f"adapts {target}; leave that out of target_parameters")
    stack, is_flipped = reader.stacks[WEIGHTS.index(target)], _flips(reader, wrapper, plan)
    count, *sizes = reader.shape_of(stack)
    rows, columns = sizes if is_flipped == plan.is_transposed else sizes[::-1]
    if count == 1:  # PEFT takes that for a Linear.
        raise NotPlainError("adapts a set of one expert; merge the adapter, or make that an ordinary block")
    for name in names:
        first, second = lora.plain_factors(reader, wrapper, name, reader.is_gathered)
        ranks = reader.shape_of(first)[0]
        shapes = reader.attribute(wrapper, "num_experts"), reader.shape_of(first), reader.shape_of(second)
        if shapes != (count, (ranks, columns), (rows, ranks)) or ranks % count:
            raise NotPlainError(_UNKNOWN_LAYOUT)
        for factor in first, second:
            if not reader.guard.test(f"{factor.variable}.device == {stack.variable}.device"):
                raise NotPlainError("has an adapter on another device than its experts; move it there")
            lora.check_range(factor.value.dtype, dtype, None if plan.leaves_autocast else reader.autocast)
    return [(target, depth, name, is_flipped) for name in names]


def with_adapters(
    reader: ExpertsReader, layers: list[Held], forwards: list[Any], plan: ExpertsPlan, dtype: torch.dtype
) -> ExpertsPlan:
    """`plan` is the set's, which computes in `dtype`. `forwards` are the layers' own methods."""
    if len(layers) > 1 and len(reader.keyword.split()) == 3:
        raise reader.refusal("it is given x by a keyword; pass that by position")
    adapters: list[Adapter] = []
    for depth in reversed(range(len(layers))):  # A hook on the set may explain what else is amiss.
        layer, forward = layers[depth], forwards[depth]
        try:
            if depth:
                _check_inner(reader, layer, forward)
            if layer is not reader.experts:
                _check_methods(reader, layer, forward)
                adapters += _adapters(reader, layer, depth, plan, dtype)
        except NotPlainError as error:
            reader.awaits_autocast = isinstance(error, lora.NeedsAutocastError) and not plan.leaves_autocast
            raise reader.refusal(f"{'.'.join([_INNER] * depth) or 'it'} {error}") from None
    return plan._replace(path=(_INNER,) * (len(layers) - 1), adapters=(*adapters,))


def factors(block: nn.Module, adapters: Sequence[Adapter], dtype: torch.dtype) -> list[Tensor | None]:
    """The op's up_a, up_b, down_a and down_b. The ranks lie side by side, padded with zeros."""
    found: list[Tensor | None] = []
    for weight in WEIGHTS:
        firsts, seconds = [], []
        for target, depth, name, is_flipped in adapters:
            if target == weight:
                wrapper = child_at(block, (_INNER,) * depth)
                first, second = (child_at(wrapper, (table, name)).weight for table in ("lora_A", "lora_B"))
                a, b = _by_expert(first, second, wrapper.num_experts, is_flipped)
                firsts.append(a.to(dtype))
                seconds.append((b * wrapper.scaling[name]).to(dtype))  # Scaling a could overflow x @ a.T.
        if not firsts:
            found += [None, None]
            continue
        a, b = lora.joined(firsts, 1), lora.joined(seconds, 2)
        gap = -a.shape[1] % ALIGNMENT
        found += [F.pad(a, (0, 0, 0, gap)), F.pad(b, (0, gap))] if gap else [a, b]
    return found
