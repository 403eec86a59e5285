"""A gate never quietly uses the old value of a number that its function reads."""

import functools
import gc
import pickle
import re
import types

import numpy as np
import pytest
import torch
from support import mlp
from torch import nn

import cutlass_glu
from cutlass_glu import GLU, explain, gated_mlp, glu
from cutlass_glu._gates import captures

BETA = 1


def fresh(function):
    """Under a name that no other test's gate has."""
    fresh.count = getattr(fresh, "count", 0) + 1
    function.__name__ = f"captures{fresh.count}"
    return cutlass_glu.gate(function)


def swish(gate, value, beta):
    return gate * torch.sigmoid(beta * gate) * value


def reading(settings):
    return fresh(lambda gate, value: swish(gate, value, settings["beta"]))


def hooked(gate):
    module = GLU(16, 24, activation=gate)
    module.up_proj.register_forward_hook(lambda *_: None)
    return module


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


# Each takes the gate and the weights, and gives a function of x.
USES = {
    "glu": lambda gate, t: lambda x: glu(x, t.w, t.v, activation=gate),
    "gated_mlp": lambda gate, t: lambda x: gated_mlp(x, t.w, t.v, t.down, activation=gate, recompute=True),
    "the op": lambda gate, t: functools.partial(
        torch.ops.cutlass_glu.forward, w=t.w, v=t.v, activation=gate.name.upper()
    ),
    "explain": lambda gate, t: lambda x: explain(x, t.w, t.v, activation=gate),
    "a module": lambda gate, t: GLU(16, 24, activation=gate).to(t.w),
    "a hooked module": lambda gate, t: hooked(gate).to(t.w),
    "compiled": lambda gate, t: compiled(lambda x: glu(x, t.w, t.v, activation=gate)),
    "a compiled hooked module": lambda gate, t: compiled(hooked(gate).to(t.w)),
    "pickle": lambda gate, t: lambda _: pickle.dumps(gate),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("trains", [False, True])
def test_each_use_raises(use, trains):
    settings, tensors = {"beta": 1}, mlp(9, 16, 24)
    run, x = USES[use](reading(settings), tensors), tensors.x.requires_grad_(trains)
    run(x)
    settings["beta"] = 3
    with pytest.raises(
        RuntimeError, match=r"settings\['beta'\] was 1 and is now 3.*define it again.*bind it"
    ):
        run(x)
    settings["beta"] = 1
    run(x)


@pytest.mark.gpu
def test_the_kernels_own_way_raises(dual_gemm):
    settings, (x, w, v, *_) = {"beta": 1}, mlp(9, 16, 24, "cuda")
    gate = reading(settings)
    settings["beta"] = 3
    with pytest.raises(RuntimeError, match="was 1 and is now 3"):
        glu(x, w, v, activation=gate.name)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1

    def forward(self, gate, value):
        return swish(gate, value, self.beta)


def cannot_be_read(holder):
    try:
        return holder.beta
    except AttributeError:
        return 1


def test_every_kind_of_capture(monkeypatch):
    number, holder, module, array = 1, types.SimpleNamespace(beta=1), Swish(), np.ones(1)
    gates = {
        "number was 1 and is now 3": fresh(lambda g, v: swish(g, v, number)),
        "BETA was 1 and is now 3": fresh(lambda g, v: swish(g, v, np.sqrt(BETA))),
        "holder.beta was 1 and is now 3": fresh(lambda g, v: g.relu() * v if holder.beta < 2 else g * v),
        "self.beta was 1 and is now 3": fresh(module),
        "a number in its `mul` was 1.0 and is now 3.0": fresh(
            lambda g, v: swish(g, v, cannot_be_read(holder))
        ),
        "was 1.0 and is now 3.0": fresh(lambda g, v: swish(g, v, array[0])),
    }
    x, w, v, *_ = mlp(9, 16, 24)
    for gate in gates.values():
        glu(x, w, v, activation=gate)
    number = holder.beta = module.beta = array[0] = 3
    monkeypatch.setitem(globals(), "BETA", 3)
    for message, gate in gates.items():
        with pytest.raises(RuntimeError, match=re.escape(message)):
            glu(x, w, v, activation=gate)


def test_a_loaded_copy_does_not_hide_a_change():
    settings, (x, w, v, *_) = {"beta": 1}, mlp(9, 16, 24)
    name = pickle.loads(pickle.dumps(reading(settings))).name
    gc.collect()
    settings["beta"] = 3
    with pytest.raises(RuntimeError, match="was 1 and is now 3"):
        glu(x, w, v, activation=name)


def test_both_remedies_work():
    x, w, v, *_ = mlp(9, 16, 24, dtype=torch.float64)

    def function(gate, value):
        return swish(gate, value, beta)

    beta = 1
    bound = lambda gate, value, beta=beta: swish(gate, value, beta)  # noqa: E731
    bound.__name__ = function.__name__
    kept, stale = cutlass_glu.gate(bound), cutlass_glu.gate(function)
    beta = 3
    assert kept.name == stale.name
    for gate, number in ((kept, 1), (kept.name, 1), (cutlass_glu.gate(function), 3)):
        torch.testing.assert_close(glu(x, w, v, activation=gate), swish(x @ w.T, x @ v.T, number))
    with pytest.raises(RuntimeError, match="out of date"):
        glu(x, w, v, activation=stale)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_backward_belongs_to_its_forward(wrap):
    settings, (x, w, v, *_) = {"beta": 1}, mlp(9, 16, 24, dtype=torch.float64)
    gate = reading(settings)
    y = wrap(lambda x: glu(x, w, v, activation=gate))(x.requires_grad_())
    settings["beta"] = 3
    found, expected = (torch.autograd.grad(out.sum(), x) for out in (y, swish(x @ w.T, x @ v.T, 1)))
    torch.testing.assert_close(found, expected)


def test_a_use_traces_nothing_unless_something_has_changed(monkeypatch):
    settings, (x, w, v, *_), traces, trace = {"beta": 1}, mlp(9, 16, 24), [], captures.trace
    monkeypatch.setattr(captures, "trace", lambda function: traces.append(1) or trace(function))
    gate = reading(settings)
    for beta, count in ((1, 0), (1.0, 1), (1.0, 1)):
        settings["beta"] = beta
        glu(x, w, v, activation=gate)
        assert len(traces) == count
