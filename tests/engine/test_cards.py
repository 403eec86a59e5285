"""What `auto` does on other cards, on a part of a card, and at a long K."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from support import (
    DENSE_PASSES,
    EXPERT_GRADIENT_PASSES,
    EXPERT_PASSES,
    KERNELS,
    assert_accurate,
    assert_gradients_accurate,
    each_half,
    kernels_for,
    kernels_launched,
    layer,
    mlp,
    needs_library,
    run_python,
    step,
)

from cutlass_glu import explain, glu
from cutlass_glu._bench.suites import random_cases, random_expert_cases
from cutlass_glu._codegen.tiles import Format, Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import PLANNER_CHOICE, forced_kernel
from cutlass_glu._engine.library import describe_gpu, native
from cutlass_glu._engine.routing import route_on
from cutlass_glu._spec.layer import Layer

pytestmark = needs_library

KB, MB = 2**10, 2**20
H200 = 90, 132, 228 * KB, 60 * MB, 4.8e6, "NVIDIA H200"
RTX_4090 = 89, 128, 100 * KB, 72 * MB, 1.0e6, "NVIDIA GeForce RTX 4090", 2.52


def route(card, m, k, n, dtype=torch.bfloat16, weighs=True, purpose=Pass.FORWARD, refused=()):
    device = native.Device(*card)
    device.refusals = dict.fromkeys(refused, "the driver is too old")
    return route_on(Layer(*layer(m, k, n, "meta", dtype)), dtype, device, weighs, purpose)


def planned_gemms():
    """Of public models' layers: the pass, M, N and K, and the other arguments of `decide`."""
    for case, form in itertools.product(random_cases(1500, seed=0), Format):
        yield from ((purpose, case.m, case.n, case.k, {"format": form}) for purpose in DENSE_PASSES)
        yield Pass.LINEAR, case.m, case.k, case.n, {"format": form}
    for case, form in itertools.product(
        random_expert_cases(300, seed=0), (Format.HALF, Format.FLOAT8_BLOCKS)
    ):
        for purpose in EXPERT_PASSES + EXPERT_GRADIENT_PASSES:
            n, k = (case.k, case.n) if "DOWN" in purpose.name else (case.n, case.k)
            yield purpose, case.rows(), n, k, {"format": form, "experts": case.experts}


def test_every_compiled_instance_is_chosen_for_some_layer():
    cards, chosen = [native.Device(*card) for card in (H200, RTX_4090)], set()
    for (purpose, m, n, k, options), card in itertools.product(planned_gemms(), cards):
        decision = native.decide(purpose, (m, n, k, 0), card, PLANNER_CHOICE, True, **options)
        chosen |= {decision.plan.kernel} if decision.takes_kernel else set()
    assert {name.partition("_cluster")[0] for name in chosen} == {
        name.partition("_cluster")[0] for name in KERNELS
    }


@pytest.fixture
def matmul_settings():
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_a_small_lead_counts_only_on_a_card_that_was_timed():
    assert route(H200, 1, 4096, 11008).backend == "dual_gemm"
    assert "clearly faster" in route(RTX_4090, 1, 4096, 11008).reasons[0]
    assert route(RTX_4090, 1, 4096, 11008, weighs=False).backend == "dual_gemm"


def test_fp16_accumulation_favours_cublas_in_float16_on_a_geforce(matmul_settings):
    shape = 8192, 640, 2560
    assert route(RTX_4090, *shape, torch.float16).backend == "dual_gemm"
    matmul_settings.allow_fp16_accumulation = True
    assert "allow_fp16_accumulation" in route(RTX_4090, *shape, torch.float16).reasons[0]
    assert route(RTX_4090, *shape).backend == route(H200, *shape, torch.float16).backend == "dual_gemm"


@pytest.mark.gpu
def test_the_library_is_told_of_fp16_accumulation_before_it_decides(monkeypatch, matmul_settings):
    tensors, told = mlp(64, 256, 512, "cuda", torch.float16), []
    monkeypatch.setattr(passes.native, "allow_half_sums", told.append)
    for setting in (True, False):
        matmul_settings.allow_fp16_accumulation = setting
        glu(*tensors.layer())
        assert told.pop() is setting


def test_a_refused_kernel_gives_way_to_another_and_at_last_to_the_fallback():
    shape = 4, 8192, 512
    first = route(H200, *shape).kernel
    assert route(H200, *shape, refused=[first]).kernel not in (first, None)
    for weighs in (True, False):
        assert "the driver is too old" in route(H200, *shape, weighs=weighs, refused=KERNELS).reasons[0]
    with forced_kernel(first):
        assert "CUDA refused" in route(H200, *shape, weighs=False, refused=[first]).reasons[0]


def test_the_default_build_has_code_for_data_centre_blackwell():
    options = (Path(__file__).parents[2] / "CMakeLists.txt").read_text()
    assert "100" in re.search(r'set\(CUTLASS_GLU_ARCHITECTURES "(.*?)"', options)[1].split(";")


@pytest.mark.parametrize("purpose", DENSE_PASSES)
def test_auto_gives_its_reason_for_a_long_k(purpose):
    shape = 1024, 2**17, 1024
    assert "K is 131072, and past 65536" in route(H200, *shape, purpose=purpose).reasons[0]
    assert route(H200, *shape, weighs=False, purpose=purpose).kernel in kernels_for(purpose)


@pytest.mark.gpu
@each_half
@pytest.mark.parametrize(("m", "n"), [(16, 512), (1024, 1024)])
@pytest.mark.parametrize("k", [2**16 - 8, 2**16, 2**17])
def test_auto_is_as_accurate_as_eager_at_a_long_k(dtype, m, n, k):
    tensors = layer(m, k, n, "cuda", dtype)
    if describe_gpu(0).is_timed:
        assert (explain(*tensors).backend == "dual_gemm") == (k <= native.MAX_ACCURATE_K)
    assert_accurate(tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("k", [2**16, 2**17])
def test_so_are_its_gradients(k, recompute):
    tensors = mlp(256, k, 256, "cuda", torch.float16)
    assert_gradients_accurate(tensors, "silu", [None], recompute)
    if k > native.MAX_ACCURATE_K:
        names = kernels_launched(lambda: step(tensors, recompute=recompute))
        assert any("gate_backward" in name for name in names)
        assert not any("dual_gemm" in name for name in names)


@pytest.mark.gpu
def test_an_ordinary_stream_has_the_whole_card():
    gpu, device = torch.cuda.get_device_properties(0), describe_gpu(0)
    if not re.search("H[12]00", gpu.name) or gpu.multi_processor_count != 132:
        pytest.skip("this needs a whole H100 or H200")
    assert (device.is_timed, device.sm_count) == (True, 132)
    assert [native.describe_stream(0, stream) for stream in (0, torch.cuda.Stream().cuda_stream)] == [
        None
    ] * 2


@pytest.mark.gpu
def test_a_green_context_is_planned_for():
    """In a process of its own, since torch's allocator would keep the stream of a context that has ended."""
    printed = run_python(Path(__file__).parents[1] / "green_context.py")
    if printed.startswith("unavailable"):
        pytest.skip(printed)
    assert printed.endswith("passed\n")
