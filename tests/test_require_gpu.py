"""A run that is meant to check the kernels must not pass by skipping them."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "status"), [([], pytest.ExitCode.OK), (["--require-gpu"], pytest.ExitCode.USAGE_ERROR)]
)
def test_without_a_gpu(options, status, monkeypatch, pytestconfig):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/engine/test_every_kernel.py"],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "there is no CUDA GPU" in done.stdout + done.stderr
