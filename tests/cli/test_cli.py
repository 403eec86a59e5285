import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from families import causal
from support import ACTIVATIONS, EXAMPLES, KERNELS

import cutlass_glu
from cutlass_glu._bench import measure, whole_models
from cutlass_glu._bench.suites import random_cases
from cutlass_glu._bench.workloads import WORKLOADS
from cutlass_glu._cli import demo, main


def test_demo(capsys):
    assert main(["demo"]) == 0
    _, *layers = capsys.readouterr().out.split("\nlayer     ")
    assert [layer.partition(":")[0] for layer in layers] == ["dense", "routed", "float8"]
    assert f"backend   {'dual_gemm' if torch.cuda.is_available() and KERNELS else 'fallback'}" in layers[0]
    for layer, rival in zip(layers, ["eager", "a loop over the experts", "eager in 16 bits"], strict=True):
        assert re.search(rf"against float64 .*: correct\ntime .* us \({rival}: .* us\)", layer)


def test_a_wrong_result_fails_the_command(capsys, monkeypatch):
    for module in (demo, measure):
        monkeypatch.setattr(module, "glu", lambda x, w, *_, **__: x.new_zeros(len(x), w.shape[0]))
    assert main(["demo"]) == 1
    assert main(["bench", "--shape", "32", "64", "96"]) == 1
    captured = capsys.readouterr()
    assert re.findall("correct|WRONG", captured.out) == ["WRONG", "correct", "WRONG"]
    assert "wrong result" in captured.err


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_is_no_error(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        command = subprocess.run(
            [sys.executable, "-m", "cutlass_glu", "info"],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (command.returncode, command.stderr) == (128 + signal.SIGPIPE, "")


def test_the_host_suite(capfd, tmp_path):
    assert (
        main(
            [
                "bench",
                "--suite",
                "host",
                "--host-shape",
                "1",
                "16",
                "24",
                "--rounds",
                "1",
                "--json",
                f"{tmp_path}/out",
            ]
        )
        == 0
    )
    rows = json.loads((tmp_path / "out").read_text())["host"]
    assert {"glu", "Llama MLP", "LoRA, training"} <= rows.keys()
    assert all(times["ours"] > 0 < times["eager"] for times in rows.values())
    assert "autocast, training" in capfd.readouterr().out


def test_another_broken_pipe_is_an_error(capfd, monkeypatch):
    def break_a_pipe(*_, **__):
        raise BrokenPipeError("a worker died")

    monkeypatch.setattr(demo, "glu", break_a_pipe)
    assert main(["demo"]) == 1
    assert "a worker died" in capfd.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.strip() == cutlass_glu.__version__ == metadata.version("cutlass-glu")


def test_bench_writes_a_table_json_and_a_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    options = [
        "--shape",
        "32",
        "64",
        "96",
        "--activation",
        "swish",
        "--bias",
        "--peers",
        "eager",
        "--rounds",
        "1",
    ]
    assert (
        main(["bench", *options, "--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")])
        == 0
    )
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    times = result["microseconds"]
    assert result["case"].items() >= {"m": 32, "k": 64, "n": 96, "activation": "silu", "bias": True}.items()
    assert result["errors"]["ours"] < 4e-3
    assert f"{times['eager'] / times['ours']:.3f}" in capsys.readouterr().out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_bench_times_and_weighs_a_training_step(capsys, tmp_path):
    options = ["--training", "--peers", "eager", "--rounds", "1", "--json", str(tmp_path / "out")]
    assert main(["bench", "--shape", "128", "64", "256", *options]) == 0
    (result,) = json.loads((tmp_path / "out").read_text())["training"]
    times = result["microseconds"]
    assert f"({times['eager'] / times['ours']:.3f})" in capsys.readouterr().out
    if torch.cuda.is_available():
        assert result["kept"].items() >= {"ours": 2, "ours, recompute": 0, "eager": 4}.items()


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_triton_peer_runs_and_is_right(activation, tmp_path):
    pytest.importorskip("triton")
    options = [
        "--activation",
        activation,
        "--peers",
        "cublas+gate",
        "--rounds",
        "1",
        "--json",
        str(tmp_path / "out"),
    ]
    assert main(["bench", "--shape", "33", "64", "1100", *options]) == 0
    assert json.loads((tmp_path / "out").read_text())["results"][0]["errors"]["cublas+gate"] < 4e-3


@pytest.mark.gpu
def test_bench_checks_the_planner(capsys):
    assert main(["bench", "--planner", "--shape", "32", "512", "960", "--rounds", "1"]) == 0
    assert re.search(r"planner's choice / best kernel \| \d\.\d+", capsys.readouterr().out)


@pytest.mark.gpu
def test_bench_checks_the_planner_on_each_pass_of_a_step(hopper, capsys):
    assert main(["bench", "--planner", "--training", "--shape", "300", "512", "960", "--rounds", "1"]) == 0
    output = capsys.readouterr().out
    assert all(f"sm90_pingpong_{name}_" in output for name in ("save", "recompute", "down"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--activation", "mish"], "expected one of"),
        (["--json", "no/such/folder/out.json"], "cannot write"),
        (["--plot", "out.txt"], "cannot draw"),
        (["--plot", "out.png", "--json", "./out.png"], "would both write out.png"),
        (["--training", "--plot", "out.png"], "for the forward"),
        (["--compile"], "are for --model"),
    ],
)
def test_bench_refuses_before_it_runs(capsys, options, message):
    assert main(["bench", "--shape", "8", "8", "8", *options]) == 1
    assert message in capsys.readouterr().err


def test_bench_writes_over_neither_another_output_nor_an_input(capsys, tmp_path):
    (plot := tmp_path / "out.png").touch()
    (link := tmp_path / "link").hardlink_to(plot)
    gates = shutil.copy(f"{EXAMPLES}/gates.py", tmp_path)
    command = ["bench", "--shape", "8", "8", "8", "--rounds", "1", "--peers"]
    assert main([*command, "--json", str(link), "--plot", str(plot)]) == 1
    assert "would both write" in capsys.readouterr().err
    assert main([*command, "--json", gates, "--activation", f"{gates}:clamped_swiglu"]) == 1
    assert "which this command reads" in capsys.readouterr().err
    with link.open("w") as output:
        program = [sys.executable, "-m", "cutlass_glu", *command, "--json", link]
        error = subprocess.run(program, stdout=output, stderr=subprocess.PIPE, text=True).stderr
    assert "--json and the standard output would both write" in error


@pytest.mark.parametrize("name", ["prefill", "decode", "training"])
def test_a_whole_model_is_checked_and_timed(monkeypatch, name):
    small = replace(
        WORKLOADS[name], build=lambda: causal("llama", max_position_embeddings=2048)[0], blocks=()
    )
    monkeypatch.setattr(torch, "compile", lambda block, **_: block)
    (result,) = whole_models.measure_model(
        name, small, "cuda" if torch.cuda.is_available() else "cpu", rounds=1
    )
    before, after = result.milliseconds["eager"]
    assert f"{before / after:.3f}" in whole_models.summary([result])
    assert bool(result.predicted_milliseconds) == (name == "prefill")
    assert sum((result.kernel_calls | result.fallback_calls).values()) == 2


def test_bench_takes_a_users_gate(capsys):
    command = [
        "bench",
        "--shape",
        "300",
        "256",
        "520",
        "--rounds",
        "1",
        "--peers",
        "eager",
        "silu",
        "--activation",
    ]
    assert main([*command, f"{EXAMPLES}/gates.py:clamped_swiglu"]) == 0
    assert re.search(r"\| ours +\| eager +\| silu ", capsys.readouterr().out)
    assert main([*command, f"{EXAMPLES}/gates.py:other"]) != 0
    assert "has no gate other; expected one of clamped_swiglu" in capsys.readouterr().err


def test_random_shapes_follow_their_seed():
    assert random_cases(20, 1) == random_cases(20, 1)
    assert [case.m for case in random_cases(20, 1)] != [case.m for case in random_cases(20, 2)]
