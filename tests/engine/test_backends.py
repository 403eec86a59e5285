"""The backend setting, and the choices that `explain` reports."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import layer, needs_library
from torch.autograd import forward_ad

from cutlass_glu import backend, explain, glu
from cutlass_glu._engine.backend import current_backend
from cutlass_glu._engine.library import describe_gpu, native
from cutlass_glu._engine.routing import route_on
from cutlass_glu._spec.layer import Layer


def test_the_flag_is_read_at_each_call(monkeypatch):
    tensors = layer(4, 16, 24, dtype=torch.float32)
    glu(*tensors)
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", "dual_gemm")
    with pytest.raises(RuntimeError, match=r"the device is cpu.*the dtype is torch\.float32"):
        glu(*tensors)
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", "fast")
    with pytest.raises(
        ValueError, match="CUTLASS_GLU_BACKEND is 'fast'; expected one of auto, dual_gemm, fallback"
    ):
        glu(*tensors)


@pytest.mark.parametrize(
    ("oneflow", "ours", "expected"),
    [
        *((off, "", "fallback") for off in ("false", "0", "OFF", "No")),
        ("true", "", "auto"),
        ("0", "auto", "auto"),
    ],
)
def test_oneflows_flag(monkeypatch, oneflow, ours, expected):
    monkeypatch.setenv("ONEFLOW_KERNEL_GLU_ENABLE_DUAL_GEMM_IMPL", oneflow)
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", ours)
    assert current_backend() == expected


def test_overrides_nest_and_belong_to_one_thread(dual_gemm):
    with backend("fallback"):
        with pytest.raises(KeyError), backend("auto"):
            raise KeyError(current_backend())
        assert current_backend() == "fallback"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_backend).result() == "dual_gemm"
    assert current_backend() == "dual_gemm"
    with pytest.raises(ValueError, match="auto, dual_gemm, fallback"):
        backend("cublas")


def test_one_override_may_be_used_again():
    setting = backend("fallback")
    with setting, setting:
        assert current_backend() == "fallback"
    assert (setting(current_backend)(), current_backend()) == ("fallback", "auto")


def test_a_generator_may_leave_its_override_on_another_thread():
    def stream():
        with backend("fallback"):
            yield

    tokens = stream()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, tokens).result()
    with backend("dual_gemm"):
        tokens.close()
        assert current_backend() == "dual_gemm"
    assert current_backend() == "auto"


def test_explain_gives_every_reason():
    tensors = layer(4, 16, 24, dtype=torch.float32)
    with backend("fallback"), forward_ad.dual_level():
        route = explain(forward_ad.make_dual(tensors.x, tensors.x), *tensors[1:])
    assert (route.backend, route.kernel) == ("fallback", None)
    for cause in ("set to fallback", "device is cpu", "dtype is torch.float32", "gradients are needed"):
        assert any(cause in reason for reason in route.reasons)


def route_for(capability, tensors, only_if_faster=True):
    """The route that `tensors` would take on a GPU like an H200 but for its compute capability."""
    device = native.Device(capability, 132, 228 * 1024, 60 * 2**20, 4.8e6)
    return route_on(Layer(*tensors), torch.bfloat16, device, only_if_faster)


@needs_library
def test_a_gpu_that_the_library_cannot_reach_gives_a_reason():
    assert "cannot use this GPU" in describe_gpu(200)


@needs_library
def test_a_gpu_without_a_kernel():
    route = route_for(75, layer(4096, 320, 1280, "meta"), only_if_faster=False)
    assert route.backend == "fallback"
    assert "no kernel for compute capability 7.5" in route.reasons[0]


@needs_library
@pytest.mark.parametrize("capability", [100, 103])
@pytest.mark.parametrize("m", [1, 4096])
def test_data_centre_blackwell_prefers_the_fallback(capability, m):
    tensors = layer(m, 320, 1280, "meta")
    assert route_for(capability, tensors).backend == "fallback"
    assert route_for(capability, tensors, only_if_faster=False).kernel.startswith("sm80")


@needs_library
def test_misfits_take_the_cheaper_of_a_copy_and_the_fallback():
    large, small = layer(4096, 1024, 4096, "meta"), layer(1, 4096, 14336, "meta")
    wide = large.x.new_empty(4096, 1032)
    assert route_for(90, large._replace(x=wide[:, 8:])).copies == ()
    assert route_for(90, large._replace(x=wide[:, 1:1025])).copies == ("x",)
    assert route_for(90, layer(4096, 1023, 4096, "meta")).copies == ("x", "w", "v")

    # One token reads each weight once, so copying them cannot pay.
    flipped = small._replace(w=small.w.new_empty(4096, 14336).T)
    route = route_for(90, flipped)
    assert route.backend == "fallback"
    assert "a copy of w" in route.reasons[-1]
    assert route_for(90, flipped, only_if_faster=False).copies == ("w",)
