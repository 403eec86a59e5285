"""The private names of torch's that we use: all are in one file, and each does what that file says."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config
from torch.autograd import forward_ad
from torch.distributed.tensor.parallel import style
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu import _torch

SOURCE = Path(_torch.__file__)
PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import [^#\n]*\b_[a-zA-Z]"
    r"|\._(modules|parameters|buffers|(forward|backward)_\w*hooks|local_tensor|ragged_idx|erased)\b"
)


def test_no_other_file_has_one():
    found = {path.name for path in SOURCE.parent.rglob("*.py") if PRIVATE.search(path.read_text())}
    assert found == {SOURCE.name}


def test_each_is_tested_here():
    names = {
        name
        for name in vars(_torch)
        if re.search(rf"^(def |class |[\w, ]*\b){name}\b", SOURCE.read_text(), re.M)
    }
    imported = set(re.findall(r"\w+", " ".join(re.findall(r"^(?:from|import) .*", SOURCE.read_text(), re.M))))
    assert names - imported - {"Function"} <= set(re.findall(r"_torch\.(\w+)", Path(__file__).read_text()))


def test_the_float8_gemm():
    ones, scale = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.tensor(0.5)
    assert _torch.scaled_mm(ones, ones.T, scale, scale, out_dtype=torch.float32).unique().tolist() == [4]


def is_watched():
    return _torch.thread_keys().raw_repr() | _torch.USUAL_KEYS != _torch.USUAL_KEYS


# Each question, and what makes it true.
STATES = {
    "a dispatch mode": (is_watched, lambda: FlopCounterMode(display=False)),
    "a function mode": (_torch.has_function_mode, lambda: torch.device("cpu")),
    "how many": (_torch.count_function_modes, lambda: torch.device("cpu")),
    "a harmless one": (
        lambda: any(
            type(mode).__module__.startswith(_torch.HARMLESS_MODES) for mode in _torch.function_modes()
        ),
        lambda: torch.device("cpu"),
    ),
    "the profiler": (_torch.is_profiling, torch.profiler.profile),
    "forward mode": (lambda: _torch.forward_mode_level() >= 0, forward_ad.dual_level),
    "saved tensors": (_torch.saved_tensor_hooks, torch.autograd.graph.save_on_cpu),
    "autocast": (_torch.is_any_autocast_on, lambda: torch.autocast("cpu")),
    "a memory budget": (
        _torch.recomputes_custom_ops_freely,
        lambda: config.patch(activation_memory_budget=0.5),
    ),
    "a global hook": (
        lambda: any(_torch.GLOBAL_HOOKS),
        lambda: nn.modules.module.register_module_forward_hook(print),
    ),
}


@pytest.mark.parametrize("case", STATES)
def test_a_state_is_seen(case):
    ask, enter = STATES[case]
    assert not ask()
    with enter():
        assert ask()


def test_fp16_accumulation_is_seen():
    seen = []
    for setting in (True, False):
        torch.backends.cuda.matmul.allow_fp16_accumulation = setting
        seen.append(_torch.allows_fp16_accumulation())
    assert seen == [True, False]


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch.current_raw_stream(0) == stream.cuda_stream


def test_transforms_are_seen():
    seen, x = [], torch.ones(2, requires_grad=True)
    torch.vmap(lambda x: seen.append((_torch.is_transforming(), is_watched())) or x)(x)
    (y := x * 2).register_hook(lambda gradient: seen.append(_torch.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert (seen, _torch.is_transforming()) == ([(True, True), True], False)


def test_what_a_backward_asks_for():
    seen, leaves = [], [torch.ones(1, requires_grad=True) for _ in range(2)]
    y = leaves[0] * leaves[1]
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.append((_torch.is_full_backward(), *map(_torch.is_asked_for, nodes))))
    y.backward(retain_graph=True)
    y.backward(inputs=leaves[:1], retain_graph=True)
    torch.autograd.grad(y, leaves[1])
    assert seen == [(True, True, True), (False, True, False), (False, False, None)]


def test_the_running_node():
    seen, y = [], torch.ones(1, requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(_torch.running_node()))
    y.backward()
    assert (seen, _torch.running_node()) == ([y.grad_fn], None)


def test_a_mark_for_the_partitioner():
    notes = torch.fx.traceback.get_current_meta()
    with _torch.never_recomputed():
        with _torch.never_recomputed():
            pass
        assert notes["recompute"] is CheckpointPolicy.MUST_SAVE
    assert "recompute" not in notes


def test_what_can_be_switched_off():
    x = torch.ones(2, 2, requires_grad=True)
    assert (_torch.any_requires_grad(None, "text", x), _torch.any_requires_grad(x.detach())) == (True, False)
    with torch.autocast("cpu"), _torch.without_autocast():
        assert (x @ x).dtype == torch.float32
    with _torch.below_autograd():
        assert not (x @ x).requires_grad
    with _torch.without_views():
        assert x.view(4)._base is None
    for switch in (_torch.without_dispatch, _torch.without_dispatch_modes, nullcontext):
        with FlopCounterMode(display=False) as counter, switch():
            x @ x
        assert bool(counter.get_total_flops()) == (switch is nullcontext)
    with torch.device("meta"), _torch.without_function_modes():
        assert torch.ones(1).is_cpu
        with _torch.with_function_modes():
            assert torch.ones(1).is_meta


def test_keys():
    keys = _torch.DispatchKeySet.from_raw_repr(_torch.keys_of(torch.ones(1)).raw_repr())
    assert (keys & _torch.BELOW_AUTOGRAD).remove(
        _torch.DispatchKey.ADInplaceOrView
    ).highestPriorityTypeId() == _torch.DispatchKey.CPU


def test_classes_and_functions():
    jagged = torch.nested.as_nested_tensor([torch.ones(1, 3), torch.ones(2, 3)], layout=torch.jagged)
    again = torch.nested.nested_tensor_from_jagged(jagged.values(), *_torch.jagged_arguments(jagged))
    assert (type(again), again.shape, _torch.is_pending(again)) == (_torch.JaggedTensor, jagged.shape, False)
    assert all(issubclass(kind, _torch.TensorBase) for kind in (_torch.FakeTensor, _torch.FunctionalTensor))
    assert all(isinstance(op, _torch.OPERATORS) for op in (torch.ops.aten.mm, torch.ops.aten.mm.default))
    assert (F.linear, nn.Parameter.__torch_function__) == (_torch.LINEAR, _torch.NO_TORCH_FUNCTION)
    assert {f.__module__ for f in (torch.mul, _torch.NATIVE_GLU, torch.special.erf)} == {*_torch.NATIVE_HOMES}
    assert {f.__module__ for f in (F.silu, torch.split, torch.Tensor.split)} == {*_torch.PYTHON_HOMES}
    assert all(map(callable, _torch.column_parallel_hooks(style)))


def test_what_a_module_keeps():
    module = nn.Sequential(nn.BatchNorm1d(2))
    child = vars(module)[_torch.CHILDREN]["0"]
    assert ("weight" in vars(child)[_torch.PARAMETERS], "running_mean" in vars(child)[_torch.BUFFERS]) == (
        True,
        True,
    )
    for name, kind in zip(
        _torch.HOOKS, ("forward_pre", "forward", "full_backward_pre", "full_backward"), strict=True
    ):
        getattr(child, f"register_{kind}_hook")(print)
        assert len(vars(child)[name]) == 1
    assert callable(getattr(module, _torch.CALL))


def test_a_checkpoints_passes():
    seen = []

    def function(x):
        seen.append(_torch.checkpoint_pass(_torch.saved_tensor_hooks()[0]))
        return x.sin()

    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    (first, none), (second, recomputation) = seen
    assert (first is second is not None, none, recomputation is None) == (True, None, False)
    assert _torch.checkpoint_pass(print) == (None, None)


ANSWER = [1]


def answer(context):
    frame, known = _torch.TracedFrame(context), ANSWER[0]
    assert not frame.has_written_to([ANSWER], {"absent"})
    frame.guard(lambda: ANSWER[0] == known)
    frame.assign("number", known + frame.variable("number").value)


@_torch.never_compiled
def is_traced():
    return torch.compiler.is_dynamo_compiling()


def test_the_compiler():
    def function(x):
        number = 10
        _torch.while_tracing()(answer)
        return x * number

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    with _torch.strict_recompiles(2):
        for ANSWER[0] in (1, 2):
            assert compiled(torch.ones(1)).item() == 10 + ANSWER[0]
        ANSWER[0] = 3
        with pytest.raises(Exception, match="recompile"):
            compiled(torch.ones(1))
    assert not torch.compile(
        lambda: torch.compiler.disable(lambda: is_traced(), recursive=False)(), backend="eager"
    )()
    assert _torch.inductor("reduce-overhead", None).config["triton.cudagraphs"]


def test_a_dispatch_mode_sees_each_op():
    seen = []

    class Mode(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return seen.append(op) or op(*args, **kwargs or {})

    x = torch.ones(2)
    with Mode():
        x.neg()
    assert seen == [torch.ops.aten.neg.default]
