"""The Python that otherwise runs only on a GPU, with float64 torch ops standing in for the library's passes.

No kernel runs, so this says nothing about one. It holds the order of their arguments to the op's schema.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import (
    LAYOUTS,
    each_mode,
    mlp,
    needs_library,
    new_memory_is_nan,
    run,
    with_last_columns_as_term,
)
from torch.utils.flop_counter import FlopCounterMode

from cutlass_glu._bench.reference import GradientOracle, merged_mlp, trainable
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import padding, routing
from cutlass_glu._engine import passes as engine
from cutlass_glu._engine.library import native
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._spec import formula
from cutlass_glu._spec.layouts import halves

pytestmark = needs_library


def products(x, w, v, b, c, layout):
    return halves(F.linear(x, w, b), layout, dim=1) if layout else (F.linear(x, w, b), F.linear(x, v, c))


def results_of(purpose, given, activation, layout):
    """What `Traffic` in problem.h says that the pass writes."""
    if purpose is Pass.DOWN:
        dy, gate, value = given.x @ given.w, given.read_0, given.read_1
    else:
        dy, (gate, value) = given.read_0, products(given.x, given.w, given.v, given.b, given.c, layout)
    if given.low_x is not None:
        to_gate, to_value = products(given.low_x, given.low_w, given.low_v, None, None, layout)
        gate, value = gate + to_gate, value + to_value
    if purpose in (Pass.FORWARD, Pass.SAVE):
        return gate, value, formula.apply_gate(activation, gate, value)
    return formula.differentiate(activation, gate, value, dy)


@pytest.fixture
def passes(monkeypatch):
    """Those that have run."""
    seen = []

    def by_name(op, arguments):
        names = [argument.name for argument in getattr(torch.ops.cutlass_glu, op).default._schema.arguments]
        given = SimpleNamespace(**dict(zip(names, arguments, strict=True)))
        return given, find_activation(native.GATES[given.gate]), LAYOUTS[given.layout]

    def whole_layer(op, purpose, *arguments):
        given, activation, layout = by_name(op, arguments)
        if given.only_if_faster:  # So the call comes again, once it has been prepared.
            return None if purpose is Pass.FORWARD else (None, None, None)
        given.read_0 = None
        gate, value, y = results_of(purpose, given, activation, layout)
        out = y if given.down is None else F.linear(y, given.down, given.down_bias)
        seen.append(purpose)
        kept = (padding.new_aligned(y, *y.shape).copy_(branch) for branch in (gate, value))
        return out if purpose is Pass.FORWARD else (out, *kept)

    def stand_in(*arguments):
        given, activation, layout = by_name("_gemm_pass", arguments)
        purpose = Pass(given.pass_index)
        results = results_of(purpose, given, activation, layout)
        for target, result in zip((given.write_0, given.write_1, given.y), results, strict=True):
            if target is not None:
                target.copy_(result.view(target.shape))
        seen.append(purpose)
        return True

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(routing, "prepare", lambda layer, *_: layer)
    monkeypatch.setattr(engine, "_try_gate", lambda *_: False)
    monkeypatch.setitem(engine.OPS, "_gemm_pass", stand_in)
    monkeypatch.setitem(engine.OPS, "_small_product", lambda *_: None)
    for op, purpose in (("_dual_gemm", Pass.FORWARD), ("_saving_dual_gemm", Pass.SAVE)):
        monkeypatch.setitem(engine.OPS, op, partial(whole_layer, op, purpose))
    monkeypatch.setitem(engine.OPS, "_backward", lambda *_: (False, *[None] * 10))
    return seen


@each_mode
@pytest.mark.parametrize(("n", "rank"), [(24, 0), (21, 0), (21, 5)])
@pytest.mark.parametrize("is_watched", [False, True], ids=["direct", "as-ops"])
def test_a_step(passes, is_watched, n, rank, down, recompute):
    tensors = mlp(300, 16 + rank, n, dtype=torch.float64, down=down)
    dout = torch.randn(300, 16 + rank if down else n, dtype=torch.float64)
    oracle = GradientOracle(tensors, "silu", dout)
    expected = [Pass.FORWARD, Pass.RECOMPUTE] if recompute else [Pass.SAVE] + [Pass.DOWN] * down
    for layout in LAYOUTS:
        leaves = trainable(merged_mlp(tensors, layout))
        passes.clear()
        with new_memory_is_nan(), FlopCounterMode(display=False) if is_watched else nullcontext():
            if rank:
                out = with_last_columns_as_term(leaves, rank, layout, recompute)
            else:
                out = run(leaves, "silu", layout, recompute)
            out.backward(dout)
        results = {"out": out} | {name: tensor.grad for name, tensor in leaves.given().items()}
        assert oracle.faults(results, layout) == []
        assert passes == expected
