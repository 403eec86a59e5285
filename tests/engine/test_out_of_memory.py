"""Running out of memory raises torch's own error, and the next call works. No test fills the card."""

from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from elementwise_checks import widened
from experts import Mixture, mixture, require_expert_kernels
from float8_layers import in_float8, ours, plainly
from support import (
    assert_accurate,
    assert_gradients_accurate,
    assert_same,
    distance,
    each_mode,
    layer,
    mlp,
    step,
)

from cutlass_glu import backend, glu
from cutlass_glu._bench.measure import allowing_tf32

pytestmark = pytest.mark.gpu

TOKENS, WIDTH = 2**15, 256
STEP_BYTES = 2 * TOKENS * WIDTH  # Of a 16-bit result.
DENSE, ROUTED = ("glu", "gated_mlp"), ("moe", "grouped_mlp")
CALLS = [(call, form) for call in DENSE + ROUTED for form in ("half", "float8")]
CALLS += [(call, "tf32") for call in DENSE]
LARGEST_DISTANCE = {"half": 0.01, "float8": 0.08, "tf32": 0.002}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dual_gemm", "fallback"])
def test_out_of_memory_is_torchs_own_error(name):
    with backend(name):
        with pytest.raises(torch.OutOfMemoryError):
            glu(*layer(2**20, 8, 2**20, "cuda"))
        assert_accurate(layer(200, 16, 24, "cuda"))


@pytest.mark.gpu
@each_mode
def test_out_of_memory_in_training(dual_gemm, down, recompute):
    with pytest.raises(torch.OutOfMemoryError):
        step(mlp(2**20, 8, 2**20, "cuda", down=down), recompute=recompute)
    assert_gradients_accurate(mlp(200, 64, 136, "cuda", down=down), "silu", [None], recompute)


@contextmanager
def spare_memory(size):
    """torch may take only that many more bytes, and what it has cached is of no use for a large tensor."""
    total, before = torch.cuda.mem_get_info()[1], torch.cuda.get_per_process_memory_fraction()
    torch.cuda.empty_cache()
    reserved, held = torch.cuda.memory_reserved(), []
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(STEP_BYTES // 2, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def assert_recovers(call):
    """With more and more memory, so that each of its large allocations fails in turn."""
    expected = call()
    for steps in range(64):
        try:
            with spare_memory(steps * STEP_BYTES):
                found = call()
            break
        except torch.OutOfMemoryError:
            assert_same(call(), expected)
    else:
        pytest.fail("the call never had enough memory")
    assert steps > 0
    return found


def drawn(call, form, device="cuda"):
    """The tensors, and the same in float64."""
    dtype = torch.float32 if form == "tf32" else torch.bfloat16
    if call in DENSE:
        tensors = mlp(TOKENS, WIDTH, WIDTH, device, dtype, down=call == "gated_mlp")
    else:
        tensors = mixture(device, dtype, tokens=TOKENS, experts=2, top_k=1, k=WIDTH, n=WIDTH, h=WIDTH)
        tensors = tensors.in_groups([TOKENS // 3, TOKENS]) if call == "grouped_mlp" else tensors
    if form == "float8":
        return in_float8(tensors, "block")
    return tensors, tensors.changed(torch.Tensor.double) if isinstance(tensors, Mixture) else widened(tensors)


@pytest.mark.parametrize("name", ["auto", "dual_gemm"])
@pytest.mark.parametrize(("call", "form"), CALLS)
def test_each_call_and_its_backward(call, form, name):
    if call in ROUTED or form != "half":
        require_expert_kernels()
    given, exact = drawn(call, form)
    names = ["x", "b"] if form == "float8" else ["x", "w", "b"]
    leaves, exact_leaves = ([getattr(tensors, name) for name in names] for tensors in (given, exact))
    with backend(name), allowing_tf32() if form == "tf32" else nullcontext():
        inferred = assert_recovers(lambda: ours(given))
        for leaf in leaves + exact_leaves:
            leaf.requires_grad_()
        out = assert_recovers(lambda: ours(given))
        dout = torch.randn_like(out)
        gradients = assert_recovers(lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True))
    exact_out = plainly(exact)
    expected = exact_out, exact_out, *torch.autograd.grad(exact_out, exact_leaves, dout.double())
    for found, known in zip((inferred, out, *gradients), expected, strict=True):
        assert distance(found, known) < LARGEST_DISTANCE[form]
