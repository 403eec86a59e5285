"""Streams, graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import LAYOUTS, assert_accurate, assert_gradients_accurate, kernels_launched, layer, mlp

from cutlass_glu import backend, explain, glu
from cutlass_glu._bench.reference import merged

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dual_gemm")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n"), [(4, 1024), (1024, 1024), (1024, 1365)])
def test_one_launch_that_allocates_only_y(m, n, layout):
    tensors = merged(layer(m, 512, n, "cuda"), layout)
    tensors = tensors._replace(x=torch.cat([tensors.x, tensors.x], dim=1)[:, 512:])
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    (name,) = kernels_launched(lambda: glu(*tensors, layout=layout))
    assert "dual_gemm_kernel" in name
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_fallback_has_one_gate_kernel(dtype):
    tensors = layer(256, 512, 1024, "cuda", dtype)
    with backend("fallback"):
        names = kernels_launched(lambda: glu(*tensors))
    assert [name for name in names if "cutlass_glu" in name] == [names[-1]]
    assert "gate_kernel" in names[-1]


def test_auto_does_what_explain_says():
    fit = layer(1, 4096, 4096, "cuda")
    for tensors, expected in ((fit, "dual_gemm"), (fit._replace(w=fit.w.T, v=fit.v.T), "fallback")):
        with backend("auto"):
            names = kernels_launched(lambda tensors=tensors: glu(*tensors))
            assert explain(*tensors).backend == expected
        assert ("dual_gemm_kernel" in names[-1]) == (expected == "dual_gemm")


@pytest.mark.parametrize("shape", [(3, 1096, 712), (1237, 328, 1111), (50, 77, 31)])
@pytest.mark.parametrize(
    ("captured", "replayed"), [("dual_gemm", "fallback"), ("fallback", "auto"), ("auto", "fallback")]
)
def test_a_new_shape_is_captured_on_a_side_stream(monkeypatch, shape, captured, replayed):
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", captured)
    torch.cuda.current_blas_handle()  # torch cannot make its first one during a capture.
    tensors = layer(*shape, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = glu(*tensors)
    for tensor, new in zip(tensors, layer(*shape, "cuda"), strict=True):
        tensor.copy_(new)
    with backend(replayed):
        graph.replay()
    assert torch.equal(y, assert_accurate(tensors))


def test_the_current_stream_is_used():
    tensors = layer(256, 512, 1024, "cuda")
    expected, x = glu(*tensors), torch.zeros_like(tensors.x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = glu(*tensors._replace(x=x.copy_(tensors.x)))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_new_threads():
    layers = [layer(m, 512, 1024, "cuda") for m in (1, 40, 300, 2000)]
    expected = [glu(*tensors) for tensors in layers]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: glu(*tensors), layers * 25))
    assert all(map(torch.equal, results, expected * 25))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    for device in ("cuda:0", "cuda:1"):
        assert assert_accurate(layer(300, 256, 520, device)).device == torch.device(device)
        for name in ("dual_gemm", "fallback"):
            with backend(name):
                assert_gradients_accurate(mlp(300, 256, 520, device), "silu", [None], recompute=False)
        assert torch.cuda.current_device() == 0
