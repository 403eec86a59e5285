import pytest
import stress_report
import torch
from experts import force_groups, require_expert_kernels

from cutlass_glu._bench.measure import allowing_tf32
from cutlass_glu._engine import groups
from cutlass_glu._engine.library import MISSING


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where the kernels' tests would skip")
    parser.addoption("--pretrained", action="store_true", help="also run the tests that download a model")
    parser.addoption("--stress", type=int, default=8000, metavar="N", help="draw at least N cases on a GPU")


def pytest_terminal_summary(terminalreporter):
    stress_report.write(terminalreporter)


def pytest_collection_modifyitems(config, items):
    reason = "there is no CUDA GPU" if not torch.cuda.is_available() else MISSING
    if reason and config.getoption("require_gpu"):
        raise pytest.UsageError(f"no kernel can run: {reason}")
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("pretrained") and not config.getoption("pretrained"):
            item.add_marker(pytest.mark.skip(reason="it downloads a model; pass --pretrained"))


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch, pytestconfig):
    monkeypatch.setenv("CUTLASS_GLU_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "kernels"))
    monkeypatch.delenv("CUTLASS_GLU_BACKEND", raising=False)
    monkeypatch.delenv("ONEFLOW_KERNEL_GLU_ENABLE_DUAL_GEMM_IMPL", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def dual_gemm(monkeypatch):
    """A call that cannot take the kernel now raises, so no test of the kernel can pass on the fallback."""
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", "dual_gemm")


@pytest.fixture
def tf32():
    with allowing_tf32():
        yield


@pytest.fixture
def hopper():
    require_expert_kernels()


@pytest.fixture(
    params=[
        pytest.param(("cpu", "auto"), id="cpu"),
        pytest.param(("cuda", "fallback"), id="fallback", marks=pytest.mark.gpu),
        pytest.param(("cuda", "dual_gemm"), id="dual_gemm", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Runs a test on each of the three paths."""
    device, backend = request.param
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", backend)
    return device


@pytest.fixture(
    params=[
        pytest.param(("cpu", "auto", None), id="cpu"),
        pytest.param(("cpu", "auto", groups.Grouped), id="cpu-grouped"),
        pytest.param(("cpu", "auto", groups.Gathered), id="cpu-gathered"),
        pytest.param(("cuda", "fallback", None), id="fallback", marks=pytest.mark.gpu),
        pytest.param(("cuda", "dual_gemm", None), id="dual_gemm", marks=pytest.mark.gpu),
    ]
)
def experts_device(request, monkeypatch):
    """As `device`, for experts. A CPU also runs the two forms of their fallback that a GPU takes."""
    device, backend, kind = request.param
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", backend)
    if kind:
        force_groups(monkeypatch, kind)
    if backend == "dual_gemm":
        require_expert_kernels()
    return device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A CPU, and a Hopper GPU on which no call may fall back."""
    if request.param == "cuda":
        require_expert_kernels()
        monkeypatch.setenv("CUTLASS_GLU_BACKEND", "dual_gemm")
    return request.param
