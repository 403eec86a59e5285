import re

import pytest
import torch
from support import EXAMPLES, run_python


@pytest.fixture
def model():
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the model cannot be downloaded")


def losses_in(output):
    return [*map(float, re.findall(r"loss (\S+)", output))]


def assert_learns(output):
    first, *_, last = losses_in(output)
    assert last < 0.8 * first


def test_generate(model):
    output = run_python(EXAMPLES / "generate.py")
    assert output.startswith("30 fused")
    assert "Paris" in output


def test_lora(model):
    output = run_python(EXAMPLES / "lora.py")
    assert output.startswith("30 blocks fused")
    assert_learns(output)


@pytest.mark.gpu
def test_float8(model, hopper):
    pytest.importorskip("torchao")
    output = run_python(EXAMPLES / "float8.py", EXAMPLES.parent / "docs" / "models.md")
    assert output.startswith("30 fused")


def test_gates():
    assert float(run_python(EXAMPLES / "gates.py").split()[-1]) < 0.005


def test_experts():
    errors = re.findall(r"relative error (\S+)", run_python(EXAMPLES / "experts.py"))
    assert len(errors) == 3
    assert all(float(error) < 0.006 for error in errors)


def test_expert_parallelism_gives_one_ranks_losses(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    one, two = (run_python(EXAMPLES / "expert_parallel.py", ranks=ranks) for ranks in (1, 2))
    assert_learns(two)
    assert losses_in(two) == pytest.approx(losses_in(one), rel=1e-4)


def test_fsdp():
    assert_learns(run_python(EXAMPLES / "fsdp.py", ranks=min(torch.cuda.device_count() or 2, 2)))
