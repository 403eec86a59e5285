"""Each fault gives one readable message, and the next valid call works."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from support import (
    assert_accurate,
    kernels_launched,
    layer,
    needs_library,
)

import cutlass_glu
from cutlass_glu import backend, glu
from cutlass_glu._engine import passes, routing
from cutlass_glu._engine.library import native


@pytest.mark.gpu
@pytest.mark.parametrize("extent", "MNK")
def test_an_extent_past_the_limit_is_refused_at_once(dual_gemm, extent):
    m, n, k = (2**31 if name == extent else 8 for name in "MNK")
    one = torch.ones((), device="cuda", dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match=f"{extent} is 2147483648, past the kernel's limit"):
        glu(one.expand(m, k), one.expand(n, k), one.expand(n, k))
    assert_accurate(layer(200, 16, 24, "cuda"))


@pytest.mark.gpu
def test_a_gpu_that_the_build_has_no_kernel_for(monkeypatch):
    """As the library describes a Turing card, whose calls it declines."""
    turing = native.Device(75, 40, 64 * 1024, 4 * 2**20, 3.2e5)
    for module in (passes, routing):
        monkeypatch.setattr(module, "describe_gpu", lambda _: turing)
    monkeypatch.setitem(passes.OPS, "_dual_gemm", lambda *_: None)
    tensors, cause = layer(200, 16, 24, "cuda"), "no kernel for compute capability 7.5"
    with backend("dual_gemm"), pytest.raises(RuntimeError, match=cause):
        glu(*tensors)
    assert cause in cutlass_glu.explain(*tensors).reasons[0]
    assert not any("cutlass_glu" in name for name in kernels_launched(lambda: assert_accurate(tensors)))


@needs_library
def test_only_torchs_stable_abi_is_used():
    """That is what lets one build run under every torch."""
    library = Path(native.__file__).with_name("libcutlass_glu_torch.so")
    needed = subprocess.run(["nm", "-DC", "--undefined-only", library], capture_output=True, text=True).stdout
    assert "aoti_torch_empty_strided" in needed
    assert not re.findall(r"\b(?:at|c10|torch)::\w+", needed)


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def with_damaged_package(folder, damage):
    package = folder / "cutlass_glu"
    shutil.copytree(Path(cutlass_glu.__file__).parent, package)
    for library in Path(native.__file__).parent.glob("*.so"):
        shutil.copy(library, package)
    damage(package)
    code = """
import pkgutil; pkgutil.extend_path = lambda path, name: path  # Or it would find the sound copy.
import torch, cutlass_glu
x = torch.ones(8, 8, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
assert (cutlass_glu.glu(x, x, x, activation="none") == 64).all()
print(cutlass_glu.explain(x, x, x).reasons)
"""
    return python(code, folder)


def for_another_python(package):
    (package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}").rename(package / "_native.cpython-38.so")


def with_other_sources(package):
    source = package / "_engine" / "library.py"
    source.write_text(source.read_text().replace("_INTERFACE = ", "_INTERFACE = 1 + "))


DAMAGES = {
    "absent": (lambda package: (package / "libcutlass_glu.so").unlink(), "libcutlass_glu.so"),
    "unloadable": (lambda package: (package / "libcutlass_glu_torch.so").write_text("x"), "under torch"),
    "python": (for_another_python, "built for another Python"),
    "sources": (with_other_sources, "built from other sources"),
}


@needs_library
@pytest.mark.parametrize("case", DAMAGES)
def test_a_missing_or_mismatched_library_leaves_the_fallback(tmp_path, case):
    damage, cause = DAMAGES[case]
    done = with_damaged_package(tmp_path, damage)
    assert done.stderr.count("RuntimeWarning: cutlass_glu has only its fallback") == 1
    assert cause in done.stderr
    assert cause in done.stdout


@needs_library
def test_another_library_on_the_search_path_is_not_taken(tmp_path, monkeypatch):
    (tmp_path / "libcutlass_glu.so").write_text("of another release")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    python("from cutlass_glu._engine.library import MISSING; assert not MISSING", tmp_path)


def test_importing_is_light_and_leaves_cuda_and_the_folder_alone(tmp_path):
    code = """
import sys, torch, cutlass_glu
heavy = {"cutlass_cppgen", "cutlass_library", "triton", "torch._inductor", "torch._dynamo"}
assert "cutlass_glu._bench" not in sys.modules
assert not {*sys.modules} & {*heavy, "accelerate", "diffusers", "peft", "timm", "transformers"}
assert not torch.cuda.is_initialized()

from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    cutlass_glu.glu(*torch.ones(3, 4, 4))
assert counter.get_total_flops() == 256
"""
    python(code, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_a_process_may_fork_after_the_import(tmp_path, dual_gemm):
    code = """
import os, torch, cutlass_glu
cutlass_glu.patch(torch.nn.Sequential(cutlass_glu.GatedMLP(8, 8), torch.nn.Linear(8, 8)))
if os.fork() == 0:
    x = torch.ones(8, 8, dtype=torch.bfloat16, device="cuda")
    print(cutlass_glu.glu(x, x, x, activation="none").float().mean().item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code, tmp_path).stdout == "64.0\n"
