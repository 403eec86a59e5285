"""The compiler and its cache. NVRTC needs no GPU."""

import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
from support import assert_accurate, example_gates, layer, needs_library

import cutlass_glu
from cutlass_glu import explain, glu
from cutlass_glu._engine import routing
from cutlass_glu._engine.jit import cache, compiler, loading, toolchain
from cutlass_glu._engine.jit.toolchain import NoKernelError, find_toolchain

PROGRAM = example_gates()["clamped_swiglu"]._program


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_GLU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("it was made again")


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"!"]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    assert cache.read_or_make("key", lambda: b"first") == cache.read_or_make("key", never) == b"first"
    (entry,) = folder.glob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read_or_make("key", lambda: b"second") == cache.read_or_make("key", never) == b"second"


def test_a_folder_that_cannot_be_written(folder):
    folder.write_text("a file stops root too")
    assert cache.read_or_make("key", lambda: b"made") == b"made"


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("CUTLASS_GLU_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "cutlass_glu"


def process_with_the_cache(body):
    script = "import os, pathlib, runpy, time\n"
    script += f"read_or_make = runpy.run_path({cache.__file__!r})['read_or_make']\n"
    return subprocess.Popen([sys.executable, "-c", script + body], stdout=subprocess.PIPE, text=True)


def test_of_several_processes_one_compiles():
    body = "print(read_or_make('key', lambda: print('made') or time.sleep(1) or b'content'))"
    printed = "".join(
        process.communicate()[0] for process in [process_with_the_cache(body) for _ in range(4)]
    )
    assert (printed.count("made"), printed.count("content")) == (1, 4)


def test_a_kill_in_mid_write():
    body = (
        "def write(path, data):\n"
        "    os.write(os.open(path, os.O_CREAT | os.O_WRONLY), data[:40])\n"
        "    os.kill(os.getpid(), 9)\n"
        "pathlib.Path.write_bytes = write\nread_or_make('key', lambda: b'content' * 9)"
    )
    assert process_with_the_cache(body).wait() == -signal.SIGKILL
    start = time.monotonic()
    assert cache.read_or_make("key", lambda: b"again") == b"again"
    assert time.monotonic() - start < 10  # The lock died with its process.


@needs_library
@pytest.mark.parametrize(
    "name",
    [
        "sm90_pingpong_down_64x64x64",
        "sm90_decode_64x64x64",
        "sm90_flexible_144x64x64",
        "sm80_multistage_16x32x64",
        "gate",
        "gate_backward",
    ],
)
def test_nvrtc_compiles_each_kind_of_kernel_once(monkeypatch, capfd, tmp_path, name):
    assert not isinstance(find_toolchain(), str), find_toolchain()
    generate = compiler._generate
    # Only a launch knows the sizes.
    monkeypatch.setattr(
        compiler,
        "_generate",
        lambda r: [t.replace("assert(sizeof", "assert(1 || sizeof") for t in generate(r)],
    )
    monkeypatch.chdir(tmp_path)
    request = compiler.Request(PROGRAM, name, "bf16", 0, 0, 90)
    with pytest.raises(NoKernelError, match="cannot happen while a graph is captured"):
        compiler.cubin(request, is_capturing=True)
    cubin = compiler.cubin(request)
    assert cubin.startswith(b"\x7fELF")
    assert compiler.cubin(request) == compiler.cubin(request, is_capturing=True) == cubin
    assert capfd.readouterr().err == f"cutlass_glu: compiling {name} in bf16 for the gate {PROGRAM.name}\n"
    assert os.listdir() == ["cache"]
    with pytest.raises(NoKernelError):
        compiler.cubin(request._replace(capability=80), is_capturing=True)


@needs_library
def test_parameters_of_another_size_do_not_compile():
    with pytest.raises(NoKernelError, match="static assertion failed"):
        compiler.cubin(compiler.Request(PROGRAM, "gate", "f32", 1, 0, 80))


def test_headers_of_another_version_are_refused():
    assert (toolchain._headers("nvidia-cuda-cccl", "13.0", "nvidia") / "cu13").is_dir()
    with pytest.raises(
        NoKernelError, match=r"nvidia-cuda-cccl 1 is needed, and 13\.0\.\d+ is installed; run pip"
    ):
        toolchain._headers("nvidia-cuda-cccl", "1", "nvidia")
    with pytest.raises(NoKernelError, match="absent 1 is not installed"):
        toolchain._headers("absent", "1", "")


def new_gate():
    """No kernel of it is loaded."""
    factor = 1 + int.from_bytes(os.urandom(4), "little") / 2**32
    return cutlass_glu.gate(lambda gate, value: gate.tanh() * value * factor)


@pytest.mark.gpu
def test_without_a_compiler(monkeypatch):
    for module in (compiler, routing):
        monkeypatch.setattr(module, "find_toolchain", lambda: "there is no NVRTC")
    monkeypatch.setattr(loading, "_warned", set())
    tensors, gate = layer(300, 256, 520, "cuda"), new_gate()
    assert explain(*tensors, activation=gate).reasons == ("there is no NVRTC",)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_accurate(tensors, gate.name)
        glu(tensors.x.requires_grad_(), *tensors[1:], activation=gate).sum().backward()
    assert [
        "there is no NVRTC" in str(warning.message)
        for warning in caught
        if "cutlass_glu" in str(warning.message)
    ] == [True]
    with cutlass_glu.backend("dual_gemm"), pytest.raises(RuntimeError, match="there is no NVRTC"):
        glu(*tensors, activation=gate)


@pytest.mark.gpu
def test_nothing_compiles_in_a_capture_but_the_cache_is_read(dual_gemm, capfd):
    tensors, gate = layer(300, 256, 520, "cuda"), new_gate()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensors.x.clone()
        with pytest.raises(RuntimeError, match="make the same call once before the capture"):
            glu(*tensors, activation=gate)
    assert "compiling" not in capfd.readouterr().err
    expected = assert_accurate(tensors, gate.name)
    assert capfd.readouterr().err.count("compiling") == 1

    def under_another_name(g, v):
        return gate(g, v)

    twin, graph = cutlass_glu.gate(under_another_name), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = glu(*tensors, activation=twin)
    graph.replay()
    assert torch.equal(y, expected)
