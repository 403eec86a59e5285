"""One call of a block: whether it is fused, and then running it. Our own modules and patched ones share this.

In a model this runs from cold caches, at several times its cost in a loop, so the usual way is kept short.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]

from .. import _torch
from .._engine.backend import current_backend
from .._engine.padding import gains_from_down
from .._engine.routing import refusal
from .._ops.autograd import run as run_layer
from .._ops.experts import run as run_experts
from .._ops.plain import is_for_onnx
from .._spec.layer import DTYPES, ORDINARY_TYPES, Layer
from .._spec.routed import INDICES, Routed
from . import checkpoints, expert_lora, float8, lora, readings, tensor_parallel, tiling
from .expert_reader import BIASES, WEIGHTS, ExpertsPlan
from .linears import child_at, is_shaped_like_a_glu
from .readings import MEMORY
from .recognition import Plan, Script
from .steps import replay


def why_watched() -> str | None:
    """What is active, for all blocks, that has to see each Linear."""
    if any(_torch.GLOBAL_HOOKS):
        return "a global module hook is registered; remove it, or register it on single modules"
    for mode in _torch.function_modes() if _torch.count_function_modes() else ():
        if not type(mode).__module__.startswith(_torch.HARMLESS_MODES):
            return f"a TorchFunctionMode is active ({type(mode).__name__}); call the model outside it"
    return None


@_torch.never_compiled
def _decide(block: nn.Module, x: Any, keyword: str | None, script: Script) -> tuple[Any, Any]:
    """The plan, and the weights that its guard has found on the way."""
    if (any(_torch.GLOBAL_HOOKS) or _torch.count_function_modes()) and why_watched():
        return None, None
    for reading in memory.readings if (memory := block.__dict__.get(MEMORY)) else ():
        if reading.suits(x, keyword) and (weights := reading.holds_for(block)):
            break
    else:
        reading, weights = readings.after_a_miss(block, x, keyword, script), None
    if reading.reason is tensor_parallel.MISPAIRED:
        raise RuntimeError(f"in this {type(block).__name__}, {reading.reason}")
    return reading.plan, weights


def _decide_while_tracing(context: Any) -> None:
    """torch.compile has guards of its own for x and for autocast."""
    frame = _torch.TracedFrame(context)
    block, x, keyword, script = map(frame.variable, ("block", "x", "keyword", "script"))
    example = x.as_proxy().node.meta["example_value"]
    if block.source is None or x.python_type() not in (*ORDINARY_TYPES, type(example)):
        return
    with _torch.without_function_modes():
        read = script.get_function()
        reader = readings.new_reader(block.value, example, keyword.as_python_constant(), read, False)
        reading = reader.run(read)
    # It cannot trace the way between ColwiseParallel's hooks.
    plan = reading.plan
    if (
        plan
        and not getattr(plan, "is_column_parallel", False)
        and not frame.has_written_to(reader.guard.objects(), reader.names)
    ):
        frame.guard(reading.holds_for, block.source)
        frame.assign("fields", tuple(plan))


def _traced_plan(block: nn.Module, x: Any, keyword: str | None, script: Script, kind: Any = Plan) -> Any:
    fields: Any = None
    if isinstance(x, Tensor) and not why_watched():
        _torch.while_tracing()(_decide_while_tracing)  # It reads this frame's arguments, and sets `fields`.
    return None if fields is None else kind(*fields)


@_torch.never_compiled
def _why_refused(block: nn.Module, x: Any, keyword: str | None, script: Script, misuse: str) -> str | None:
    """None for a block that has been unpatched, or that has no gate of its own."""
    if block.__dict__.get(MEMORY) is readings.UNPATCHED or isinstance(x, torch.fx.Proxy):
        return None
    reading = readings.reading_of(block, x, keyword, script)
    if not (reading.has_gate or is_shaped_like_a_glu(block)) or reading.wraps_a_block:
        return None
    return misuse or why_watched() or reading.reason or readings.UNSTEADY


def _ask_while_tracing(context: Any) -> None:
    frame, is_strict = _torch.TracedFrame(context), current_backend() == "dual_gemm"
    frame.guard(lambda: (current_backend() == "dual_gemm") == is_strict)
    if is_strict:  # torch.compile then runs the call eagerly if it may, and that decides.
        frame.assign("reason", "this call cannot be compiled with it fused")


def _decline(block: nn.Module, x: Any, keyword: str | None, script: Script, misuse: str = "") -> None:
    """Raises under `dual_gemm`. `misuse` is a reason that lies in the call's other arguments."""
    reason = None
    if is_dynamo_compiling():
        _torch.while_tracing()(_ask_while_tracing)
    elif current_backend() == "dual_gemm":
        reason = _why_refused(block, x, keyword, script, misuse)
    if reason is not None:
        raise refusal(f"this {type(block).__name__} would run unfused, since {reason}")


def _weights(block: nn.Module, plan: Plan) -> Sequence[Any]:
    """As the guard gives them: w, v, b, c, down and its bias."""
    pairs = zip(plan.projections, plan.adapters, strict=True)
    linears = [child_at(block, path if names is None else (*path, "base_layer")) for path, names in pairs]
    gate, value = linears[plan.gate], None if plan.layout else linears[1 - plan.gate]
    down = child_at(block, plan.after[0][1]) if plan.has_down else None
    (w, b), (v, c), last = (
        (float8.weight_in(one, storage) if storage else one.weight, one.bias) if one else (None, None)
        for one, storage in zip((gate, value, down), plan.storages or (None,) * 3, strict=True)
    )
    return w, v, b, c, *last


def call(
    block: nn.Module,
    x: Any,
    keyword: str | None,
    script: Script,
    activation: str = "",
    recompute: bool = False,
    decided: Plan | None = None,
) -> Tensor | None:
    """None, having run nothing, if the block is to run its own code. A tile comes with its plan `decided`."""
    plan, weights = decided, None
    if decided is not None:
        pass
    elif is_dynamo_compiling():
        plan = _traced_plan(block, x, keyword, script)
    elif (hooks := _torch.saved_tensor_hooks()) is None:
        plan, weights = _decide(block, x, keyword, script)
    else:
        plan = checkpoints.repeated(hooks[0], block, _decide, x, keyword, script)
    if plan is None:
        _decline(block, x, keyword, script)
        return None
    if plan.tiling and decided is None and tiling.applies(plan.tiling, x):
        return tiling.in_tiles(
            plan.tiling, x, partial(call, block, keyword=None, script=script, decided=plan)
        )

    source = replay(block, plan.before, x, x) if plan.before else x
    w, v, b, c, down, down_bias = weights or _weights(block, plan)
    if (
        down is not None
        and is_compiling()
        and not plan.storages  # The gate's kernel rounds y for a float8 down.
        and not gains_from_down(torch.is_grad_enabled(), source, down.shape[1])
    ):
        down = down_bias = None
    term = lora.low_rank_term(block, plan, source, w) if plan.adapters[0] or plan.adapters[-1] else ()
    activation, recompute = activation or plan.activation, recompute or plan.recomputes
    layer = Layer(source, w, v, b, c, down, down_bias, activation, plan.layout, recompute, None, *term)
    if plan.is_column_parallel:
        y = tensor_parallel.between_hooks(child_at(block, plan.projections[0]), layer, run_layer)
    else:
        y = run_layer(layer)

    after = plan.after if down is None else plan.after[1:]
    return replay(block, after, y, x, source) if after else y


def patched_forward(original: Any, patched: Any, script: Script) -> Callable[..., Any]:
    """For a class that has `patched` and then `original` as its bases."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, patched):  # Someone kept this method, and the block has since been unpatched.
            return original.forward(self, *args, **kwargs)
        keyword, x = (None, args[0]) if args else next(iter(kwargs.items()), (None, None))
        if len(args) + len(kwargs) != 1:
            _decline(self, x, keyword, script, "it is given more than one argument; pass it x alone")
        elif (out := call(self, x, keyword, script)) is not None:
            return out
        return super(patched, self).forward(*args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile limits the graphs of each code object.
    return forward


# Sets of experts.

_MISROUTED = (
    "it is not given x, ids and weights as ordinary [tokens, ...] matrices on one device; pass it those"
)
_ROUTING_TYPES = tuple(kind for kind in ORDINARY_TYPES if issubclass(kind, Tensor))


def _is_routed(x: Any, ids: Any, weights: Any) -> bool:
    """As the op wants it. transformers takes more, such as any shapes that flatten alike."""
    return (
        isinstance(x, Tensor)
        and type(ids) in _ROUTING_TYPES
        and type(weights) in _ROUTING_TYPES
        and ids.dtype in INDICES
        and weights.dtype in DTYPES
        and ids.dim() == x.dim() == 2
        and (shape := ids.shape) == weights.shape
        and shape[0] == x.shape[0]
        and ids.device == weights.device == x.device
    )


def call_experts(
    block: nn.Module, x: Any, ids: Any, weights: Any, keywords: str | None, script: Script
) -> Tensor | None:
    """As `call`."""
    stacks: Any = None
    # The op has no form in standard ops, and the set's own code may.
    if (is_compiling() or is_tracing()) and is_for_onnx():
        return None
    if not _is_routed(x, ids, weights):
        _decline(block, x, keywords, script, _MISROUTED)
        return None
    if is_dynamo_compiling():
        plan = _traced_plan(block, x, keywords, script, ExpertsPlan)
    elif (hooks := _torch.saved_tensor_hooks()) is None:
        plan, stacks = _decide(block, x, keywords, script)
    else:
        plan = checkpoints.repeated(hooks[0], block, _decide, x, keywords, script)
    if plan is None:
        _decline(block, x, keywords, script)
        return None

    if type(stacks) is not tuple:  # This also computes a parametrised weight.
        experts = child_at(block, plan.path)
        stacks = [float8.weight_in(experts, storage) for storage in plan.storages]
        stacks = stacks or [getattr(experts, name) for name in WEIGHTS]
        stacks += [getattr(experts, name) if plan.has_biases else None for name in BIASES]
    w, down, b, down_bias = stacks
    if plan.is_transposed:
        w, down = w.mT, down.mT
    source = x if plan.dtype is None else x.to(plan.dtype)
    layer = Layer(source, w, None, b, None, down, down_bias, plan.activation, plan.layout, plan.recomputes)
    factors = expert_lora.factors(block, plan.adapters, source.dtype) if plan.adapters else ()
    routed = Routed(layer, ids, weights, None, *factors)
    if plan.leaves_autocast:
        with torch.autocast(x.device.type, enabled=False):
            out = run_experts(routed)
    else:
        out = run_experts(routed)
    return out if plan.dtype is None else out.to(x.dtype)


def patched_experts_forward(
    original: Any, patched: Any, script: Script, places: dict[str, int]
) -> Callable[..., Any]:
    """As `patched_forward`. The script is given the names of any keywords, in the order of their `places`."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, patched):
            return original.forward(self, *args, **kwargs)
        given, keywords = args, ""
        if kwargs:
            names = sorted(kwargs, key=lambda name: places.get(name, 0))
            given, keywords = (*args, *[kwargs[name] for name in names]), " ".join(names)
        if len(given) != 3:
            _decline(self, given[0] if given else None, keywords, script, _MISROUTED)
        elif (out := call_experts(self, given[0], given[1], given[2], keywords, script)) is not None:
            return out
        return super(patched, self).forward(*args, **kwargs)

    forward.__code__ = forward.__code__.replace()
    return forward
