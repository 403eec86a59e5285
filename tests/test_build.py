"""Builds that stop before any kernel is compiled."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("scikit_build_core", reason="needed only to build")

ROOT = Path(__file__).parents[1]


def build_wheel(folder, **variables):
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-v",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        folder,
        ROOT,
    ]
    environment = os.environ | {"CUTLASS_GLU_REQUIRE_CUDA": "OFF"} | variables
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


# CMake's own way to say that a compiler is absent.
NO_NVCC = {"CMAKE_ARGS": "-DCMAKE_CUDA_COMPILER=NOTFOUND"}


def test_without_nvcc_the_package_is_fallback_only(tmp_path):
    build = build_wheel(tmp_path, **NO_NVCC)
    assert build.returncode == 0, build.stdout
    assert "FALLBACK-ONLY" in build.stdout
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)

    # The package would find the libraries of the copy that is installed for these tests.
    script = (
        "import pkgutil, sys; pkgutil.extend_path = lambda path, name: path\n"
        "from cutlass_glu._cli import main; sys.exit(main(['info']) or main(['demo']))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert "build        this is a fallback-only package, built without nvcc" in output.stdout
    assert "backend   fallback" in output.stdout


def test_one_option_makes_that_an_error(tmp_path):
    build = build_wheel(tmp_path, CUTLASS_GLU_REQUIRE_CUDA="ON", **NO_NVCC)
    assert build.returncode != 0
    assert "nvcc was not found" in build.stdout


def test_a_broken_nvcc_is_not_taken_for_an_absent_one(tmp_path):
    build = build_wheel(tmp_path, CUDACXX=shutil.which("false"))
    assert build.returncode != 0
    assert "FALLBACK-ONLY" not in build.stdout


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_an_architecture_without_kernels_is_refused(tmp_path):
    build = build_wheel(tmp_path, CUTLASS_GLU_ARCHITECTURES="7.5 9.0")
    assert build.returncode != 0
    assert "CUTLASS_GLU_ARCHITECTURES is '7.5 9.0'" in build.stdout
