"""A call that nothing watches takes a short way, and under autocast casts no more than eager does."""

import copy
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from blocks import Block, swiglu, with_twin
from torch.utils._python_dispatch import TorchDispatchMode

import cutlass_glu
from cutlass_glu._ops import autocast

PACKAGE = str(Path(cutlass_glu.__file__).parent)


def our_calls(function):
    """The file of each Python call of ours, the guards' and comprehensions' included."""
    files = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith((PACKAGE, "<cutlass_glu")):
            files.append(Path(frame.f_code.co_filename).name)

    function()
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            function()
        finally:
            sys.setprofile(None)
    return files


@pytest.mark.gpu
@pytest.mark.parametrize(("trains", "most"), [(False, 9), (True, 27)])
def test_a_step_makes_few_calls(dual_gemm, trains, most):
    block, _ = with_twin(Block(swiglu).to("cuda", torch.bfloat16))
    x = torch.randn(2, 32, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.set_grad_enabled(trains):
        files = our_calls(lambda: block(x).backward(x) if trains else block(x))
    print(len(files), sorted({*files}))
    assert 0 < len(files) <= most
    assert len({*files}) <= 6  # With the generated guards as one.


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and args[0].dim() == 2 and 5 not in args[0].shape
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("caches", [False, True])
def test_a_weight_is_cast_as_often_as_in_eager(device, trains, caches):
    counts, x = [], torch.randn(5, 8, device=device)
    for model in with_twin(Block(swiglu).to(device)):
        with torch.set_grad_enabled(trains), Casts() as casts:
            for _ in range(2):
                with torch.autocast(device, torch.bfloat16, cache_enabled=caches):
                    model(model(model(x)))
        counts.append(casts.count)
    assert counts[0] == counts[1] == (6 if caches else 18)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode, Casts])
def test_a_weight_that_changes_between_regions_is_seen(device, mode):
    (block, twin), x = with_twin(Block(swiglu).to(device)), torch.randn(5, 8, device=device)
    for _ in range(3):
        with mode(), torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(block(x), twin(x), rtol=0.05, atol=0.02)
        for model in (block, twin):
            model.p.weight.data.mul_(-2)  # No version counts this.


def test_a_cast_lives_only_in_its_region_and_its_thread():
    block, x = with_twin(Block(swiglu))[0], torch.randn(5, 8)
    gc.disable()
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            block(x)
            casts = [weakref.ref(cast) for _, cast in autocast._region.casts.values()]
            with ThreadPoolExecutor(1) as pool:
                assert not pool.submit(lambda: autocast._region.casts).result()
        assert [cast() for cast in casts] == [None] * 6
    finally:
        gc.enable()


def test_a_cast_without_gradients_does_not_serve_a_call_with_them():
    block, x = with_twin(Block(swiglu))[0], torch.randn(5, 8)
    other = copy.deepcopy(block)
    with torch.autocast("cpu"):
        with torch.no_grad():
            block(x)
        outs = block(x), other(x)
    sum(out.sum() for out in outs).backward()
    assert torch.equal(block.p.weight.grad, other.p.weight.grad)
