"""Every private name of torch's that we use, with the reason. `tests/test_torch.py` tests each."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import _C, _subclasses
from torch._subclasses import functional_tensor
from torch.autograd import forward_ad
from torch.nested._internal import nested_tensor
from torch.nn.modules import module
from torch.utils import _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

# Classes that have no public name. The first two stand for ordinary tensors while a compiler traces.
FakeTensor, FunctionalTensor = _subclasses.FakeTensor, functional_tensor.FunctionalTensor
JaggedTensor, TensorBase = nested_tensor.NestedTensor, _C.TensorBase
TorchDispatchMode = _python_dispatch.TorchDispatchMode
OPERATORS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket

# Whether anything watches this thread's ops, which a call must then go through. Nothing public tells.
thread_keys, has_function_mode = _C._dispatch_tls_local_include_set, _C._is_torch_function_mode_enabled
USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView).raw_repr()
function_modes, count_function_modes = (
    torch.overrides._get_current_function_mode_stack,
    _C._len_torch_function_stack,
)
is_profiling = _C._autograd._profiler_enabled
is_transforming, is_batched = _C._are_functorch_transforms_active, _C._functorch.is_legacy_batchedtensor
forward_mode_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)

# The public ways to ask these take a call for each tensor or device.
any_requires_grad, is_any_autocast_on = _C._any_requires_grad, _C._is_any_autocast_enabled

# The public ways to ask these go through Python. A CPU build of torch lacks the second.
allows_fp16_accumulation = _C._get_cublas_allow_fp16_accumulation
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

# The float8 GEMM that other libraries call, and so a peer of `bench`.
scaled_mm = torch._scaled_mm

# `needs_input_grad` ignores a backward's `inputs`. This is false if it, or one around it, was given any.
is_full_backward = torch.autograd.Variable._execution_engine.is_checkpoint_valid

# A FLOP formula is given only shapes. This is the node whose backward called the op, or None.
running_node = _C._current_autograd_node

# Kernels in Python need the dispatcher's keys. `torch.library.custom_op` hides them, at 50 µs a call.
DispatchKey, DispatchKeySet, keys_of = _C.DispatchKey, _C.DispatchKeySet, _C._dispatch_keys
BELOW_AUTOGRAD = _C._after_autograd_keyset
below_autograd, without_views = _C._AutoDispatchBelowAutograd, _C._AutoDispatchBelowADInplaceOrView

# Our own work must not reach a user's mode, or be cast. `torch.autocast` costs more, and clears its cache.
without_dispatch_modes, without_autocast = _python_dispatch._disable_current_modes, _C._DisableAutocast
without_dispatch, without_function_modes = _C._DisableTorchDispatch, _C.DisableTorchFunction
with_function_modes = _C._EnableTorchFunction

# What a Module keeps in its __dict__. The reader goes there, since its methods may be the user's.
PARAMETERS, BUFFERS, CHILDREN, CALL = "_parameters", "_buffers", "_modules", "_call_impl"
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_HOOKS = tuple(getattr(module, f"_global{name}") for name in HOOKS)

# How the reader knows torch's own functions from replacements.
NATIVE_HOMES = "torch", "torch._C._nn", "torch._C._special"
PYTHON_HOMES = "torch.nn.functional", "torch.functional", "torch._tensor"
LINEAR, NATIVE_GLU, NO_TORCH_FUNCTION = _C._nn.linear, _C._nn.glu, _C._disabled_torch_function_impl
# Their function modes change no result: `with torch.device(...)`, and those of export and compile.
HARMLESS_MODES = "torch.utils._device", "torch._export.", "torch.fx.", "torch._dynamo.", "torch.export."


def is_asked_for(node: Any) -> bool | None:
    """Whether the running backward needs the gradient for this node. None is a yes that took 20 µs."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for just those leaves that `autograd.grad` returns.
        return None


def inductor(mode: str | None, options: dict[str, Any] | None) -> Any:
    """The backend, with `mode` and `options` as `torch.compile` applies them."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def recomputes_custom_ops_freely() -> bool:
    """Whether the graph being traced has a memory budget, which takes a custom op to cost nothing."""
    from torch._functorch import config

    notes = torch.fx.traceback.get_current_meta().get("custom", {})
    budget = notes.get("_region_activation_memory_budget", config.activation_memory_budget)
    return budget < 1 and not config.is_non_builtin_to_include


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Marks what is traced here as a selective checkpoint would, unless a checkpoint has marked it."""
    notes = torch.fx.traceback.get_current_meta()
    is_marked = "recompute" in notes
    notes.setdefault("recompute", torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE)
    try:
        yield
    finally:
        if not is_marked:
            del notes["recompute"]


def strict_recompiles(limit: int) -> Any:
    """Past its limit of recompilations, torch.compile would quietly run eager."""
    return torch._dynamo.config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True)


def jagged_arguments(x: Any) -> tuple[Any, ...]:
    """With which `nested_tensor_from_jagged` gives x's structure again. The third is the ragged dimension."""
    return x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen


def is_pending(tensor: object) -> bool:
    """Whether it is the result of a collective that has not been waited for."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return isinstance(tensor, AsyncCollectiveTensor)


def column_parallel_hooks(styles: Any) -> tuple[Any, Any]:
    """The functions inside the hooks of `ColwiseParallel`, which leaves no other mark on a Linear."""
    return styles.ColwiseParallel._prepare_input_fn, styles.ColwiseParallel._prepare_output_fn


def checkpoint_pass(pack_hook: Any) -> tuple[Any, Any]:
    """What a non-reentrant checkpoint's passes share, or None; and which recomputation this is, or None."""
    owner = getattr(pack_hook, "__qualname__", "").partition(".")[0]
    if owner not in ("_checkpoint_hook", "_recomputation_hook"):
        return None, None
    hook = inspect.unwrap(pack_hook)
    held = {
        name: cell.cell_contents
        for name, cell in zip(hook.__code__.co_freevars, hook.__closure__, strict=True)
    }
    return (held["frame"], None) if owner == "_checkpoint_hook" else (held["target_frame_ref"](), held["gid"])


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which imports the compiler and costs each call a microsecond."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def while_tracing() -> Any:
    """It has Dynamo run a callback as it traces the caller. That gets the argument of `TracedFrame`."""
    from torch._dynamo.comptime import comptime

    return comptime


class TracedFrame:
    """Lets a guard of ours decide while Dynamo traces, and makes it one of the graph's guards."""

    def __init__(self, context: Any) -> None:
        self._translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def variable(self, name: str) -> Any:
        return self._translator.symbolic_locals[name].realize()

    def assign(self, name: str, constant: Any) -> None:
        self._translator.symbolic_locals[name] = torch._dynamo.variables.ConstantVariable.create(constant)

    def guard(self, holds: Callable[..., Any], source: Any = None) -> None:
        """`holds` takes the object at `source`, if there is one."""

        def cutlass_glu_guard(builder: Any, guard: Any) -> None:
            code = [f"cutlass_glu_guard({builder.arg_ref(guard) if source else ''})"]
            builder.add_python_lambda_leaf_guard_to_root(code, code, {"cutlass_glu_guard": holds})

        anchor = source or torch._dynamo.source.GlobalStateSource()
        torch._dynamo.guards.install_guard(anchor.make_guard(cutlass_glu_guard))

    def has_written_to(self, objects: Iterable[Any], names: set[Any]) -> bool:
        """To those containers, or to any attribute so named. Real objects show that only after the graph."""
        effects = self._translator.output.side_effects
        tracked = (
            effects.id_to_variable.get(id(item)) for item in objects if issubclass(type(item), dict | list)
        )
        return any(variable is not None and effects.is_modified(variable) for variable in tracked) or any(
            variable.source is not None and not names.isdisjoint(written)
            for variable, written in effects.store_attr_mutations.items()
        )
