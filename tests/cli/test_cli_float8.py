"""`bench` with float8 weights and with TF32, at small sizes."""

import importlib.machinery
import json
import re
import sys
import types
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import run_python

import cutlass_glu
from cutlass_glu import Float8Weight
from cutlass_glu._bench import float8_peers, measure
from cutlass_glu._bench.float8_reference import Float8Oracle, quantised
from cutlass_glu._bench.quantising import E4M3, dequantise, quantise_weight, round_activations
from cutlass_glu._bench.reference import eager, random_layer
from cutlass_glu._bench.suites import CASES, Case, expert_case
from cutlass_glu._cli import bench as bench_command
from cutlass_glu._cli import main

SHAPE = ["--shape", "33", "512", "256"]
EXPERTS = ["--expert-shape", "40", "256", "128", "4", "2"]
each_kind_of_scale = pytest.mark.parametrize("scales", ["blocks", "rows"])
needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="it needs Hopper"
)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_command, "peak_bandwidth", lambda: 4e6)

    def bench(*options):
        assert main(["bench", *options, "--rounds", "1", "--json", str(tmp_path / "out.json")]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return bench


def uneven(*shape):
    """Each row and column has a size of its own, so that a scale in the wrong place shows."""
    return torch.randn(shape) * torch.logspace(-2, 2, shape[-1]) * torch.logspace(-2, 2, shape[-2])[:, None]


@pytest.mark.parametrize(("scales", "height", "width"), [("blocks", 128, 128), ("rows", 1, 300)])
def test_each_tile_of_a_weight_is_scaled_by_its_own_largest_value(scales, height, width):
    weight = uneven(2, 200, 300)
    result = quantise_weight(weight, scales)
    assert (result.data.dtype, result.data.is_contiguous()) == (E4M3, True)
    assert result.scale.shape == (2, -(-200 // height), -(-300 // width))
    last = (1, slice(199 // height * height, None), slice(299 // width * width, None))
    scale = weight[last].abs().max() / 448
    assert result.scale[1, -1, -1] == scale
    assert torch.equal(dequantise(result)[last], (weight[last] / scale).to(E4M3).double() * scale.double())
    assert (dequantise(result) - weight).norm() < 0.03 * weight.norm()


@pytest.mark.parametrize(("scales", "width"), [("blocks", 128), ("rows", 300)])
def test_activations_are_rounded_by_row_or_by_128_columns(scales, width):
    def rounded(part):
        scale = part.abs().amax(-1, keepdim=True) / 448
        return (part / scale).to(E4M3).double() * scale.double()

    x = uneven(2, 70, 300)
    assert torch.equal(round_activations(x, scales), torch.cat([*map(rounded, x.split(width, -1))], -1))


@each_kind_of_scale
def test_zeros_stay_zeros(scales):
    zeros = torch.zeros(3, 130, dtype=torch.float64)
    assert torch.equal(dequantise(quantise_weight(zeros, scales)), zeros)
    assert torch.equal(round_activations(zeros, scales), zeros)


@each_kind_of_scale
def test_the_oracle_allows_for_rounding_x_and_little_more(scales):
    (layer,) = quantised([random_layer(256, 384, 512, bias=True, dtype=torch.bfloat16, device="cpu")], scales)
    oracle = Float8Oracle(layer, "silu")
    y = eager(layer.wide._replace(x=round_activations(layer.wide.x, scales).bfloat16()), "silu")
    assert oracle.error(y).relative > 5 * oracle.eager_error.relative
    assert oracle.accepts(y, "dual_gemm")
    assert not oracle.accepts(oracle.exact + 1.15 * (y - oracle.exact), "dual_gemm")
    y[-1, -1] += 3 * oracle.rounding_error.largest
    assert oracle.error(y).relative < 1.1 * oracle.rounding_error.relative
    assert not oracle.accepts(y, "dual_gemm")


def test_the_oracle_of_experts_also_rounds_y():
    (layer,) = quantised(
        measure.rotating_experts(expert_case("", "", 64, 256, 256, 1, 1), torch.half, "cpu")[:1], "blocks"
    )
    w, down = (dequantise(layer.weights[name])[0] for name in ("w", "down"))
    gate, value = F.linear(round_activations(layer.wide.x, "blocks"), w).chunk(2, -1)
    oracle = Float8Oracle(layer, "silu")
    error = oracle.error(F.linear(round_activations(F.silu(gate) * value, "blocks"), down))
    assert oracle.rounding_error.relative == pytest.approx(error.relative)


def test_the_rotation_exceeds_the_cache_in_float8_and_shares_the_weights(monkeypatch):
    monkeypatch.setattr(measure, "sets_to_exceed_cache", lambda size, _: -(-400_000 // size))
    case = replace(expert_case("", "", 1, 64, 32, 16, 2), float8="rows")
    layers = quantised(measure.rotating_experts(case, torch.bfloat16, "cpu"), "rows")
    assert layers[0].wide.bytes_read(in_float8=True) == 2 * 64 + 2 * 3 * 64 * 32
    assert (len({layer.weights["w"].data.data_ptr() for layer in layers}), len(layers)) == (5, 33)


@each_kind_of_scale
def test_layers_are_checked_timed_and_drawn_beside_16_bits(capsys, tmp_path, bench, scales):
    pytest.importorskip("matplotlib")
    partial_blocks = ["--expert-shape", "40", "192", "320", "4", "2"]
    options = ["--float8", scales, "--bias", "--peers", "eager", "16-bit", "--plot", f"{tmp_path}/out.svg"]
    record, output = bench(*SHAPE, *EXPERTS, *partial_blocks, *options), capsys.readouterr().out
    assert (len(record["results"]), len(record["float8"]), len(record["float8_experts"])) == (0, 1, 2)
    for row in record["float8"] + record["float8_experts"]:
        times = row["microseconds"]
        assert (row["case"]["float8"], [*times], [*row["errors"]]) == (scales, *[["ours", "16-bit"]] * 2)
        assert row["errors"]["16-bit"] < 8e-3
        assert f"| {times['16-bit'] / times['ours']:.3f}" in output
    assert "over ours in 16 bits" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(("name", "shape"), [("glu", SHAPE), ("moe", EXPERTS)])
def test_scales_in_the_wrong_order_fail_the_command(capsys, monkeypatch, name, shape):
    def wrong(x, w, *others, **options):
        return getattr(cutlass_glu, name)(x, Float8Weight(w.data, w.scale.flip(-2)), *others, **options)

    monkeypatch.setattr(measure, name, wrong)
    assert main(["bench", *shape, "--float8", "rows", "--peers"]) == 1
    assert re.search("wrong result .*rounding to float8 alone", capsys.readouterr().err)


def test_without_float8_gemms_the_peers_are_left_out_with_a_reason(capsys, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(float8_peers, "_has_float8_gemms", lambda _: False)
    case = Case("", "", 8, 128, 128, float8="blocks")
    result = measure.measure(case, torch.bfloat16, "cpu", ["scaled_mm", "deepgemm", "bare"], rounds=1)
    assert [*result.microseconds] == ["ours"]
    assert capsys.readouterr().out.count("is left out; RuntimeError: float8 GEMMs need a GPU") == 3


@pytest.fixture
def calls_of_stand_ins(monkeypatch):
    """Torch ops take the place of Triton's kernels and of DeepGEMM."""
    calls = Counter()

    def quantise_activations(x, _):
        calls["quantise"] += 1
        groups = F.pad(x.float(), (0, 0, 0, -len(x) % 4)).unflatten(1, (-1, 128))
        scale = groups.abs().amax(2).clamp_min(1e-10) / 448
        return (groups / scale[..., None]).to(E4M3).flatten(1), scale

    def fp8_gemm_nt(x, w, out, compiled_dims):
        calls["gemm"] += 1
        out.copy_(dequantise(Float8Weight(*x)) @ dequantise(Float8Weight(*w)).T)

    def apply_gate(branches, _):
        gate, value = branches.chunk(2, -1)
        return F.silu(gate) * value

    for name, function in {
        "cutlass_glu._bench.triton_quantise": quantise_activations,
        "cutlass_glu._bench.triton_gate": apply_gate,
        "deep_gemm": fp8_gemm_nt,
    }.items():
        spec = importlib.machinery.ModuleSpec(name, None)
        monkeypatch.setitem(
            sys.modules, name, types.SimpleNamespace(__spec__=spec, **{function.__name__: function})
        )
    monkeypatch.setattr(float8_peers, "_has_float8_gemms", lambda _: True)
    return calls


def test_a_peer_quantises_x_in_each_call_and_the_bare_gemm_never(calls_of_stand_ins):
    trial = measure.trial_of(Case("", "", 33, 256, 256, float8="blocks"), torch.bfloat16, "cpu")
    peer, bare = trial.variants_of("deepgemm")[""], trial.variants_of("bare")["deepgemm"]
    calls_of_stand_ins.clear()
    assert trial.oracle().accepts_peer(peer(0))
    bare(0)
    assert calls_of_stand_ins == {"quantise": 1, "gemm": 2}


@pytest.mark.parametrize(
    ("n", "bias", "reason"), [(192, False, "an N that is a multiple of 128"), (128, True, "it takes no bias")]
)
def test_a_peer_that_cannot_run_a_layer_says_why(capsys, calls_of_stand_ins, n, bias, reason):
    case = Case("", "", 32, 256, n, bias=bias, float8="blocks")
    assert [*measure.measure(case, torch.bfloat16, "cpu", ["deepgemm"], rounds=1).microseconds] == ["ours"]
    assert reason in capsys.readouterr().out


def test_only_peers_count_as_the_fastest():
    times = {"ours": 10, "scaled_mm": 14, "deepgemm": 12, "16-bit": 11, "bare": 9}
    result = measure.Result(Case("", "", 1, 1, 1, float8="blocks"), "", 0, times, {}, {}, [])
    assert result.ratios() == {"over 16-bit": 1.1, "over fastest": 1.2}


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("shape", [("33", "512", "256"), ("1", "1536", "384")], ids="x".join)
@pytest.mark.parametrize(
    ("scales", "peers"), [("blocks", ["scaled_mm"]), ("rows", ["scaled_mm", "scaled_mm_fast"])]
)
def test_torchs_float8_gemms_run_and_are_right(bench, scales, peers, shape):
    pytest.importorskip("triton")
    (row,) = bench("--shape", *shape, "--float8", scales, "--peers", *peers, "bare")["float8"]
    assert [*row["microseconds"]] == ["ours", *peers, "bare"]
    assert all(0.02 < row["errors"][peer] < 0.06 for peer in peers)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("float8", [*SHAPE, "--float8", "blocks"]),
        ("float8", [*SHAPE, "--float8", "rows"]),
        ("float8_experts", [*EXPERTS, "--float8", "blocks"]),
        ("tf32", ["--shape", "512", "512", "256", "--tf32"]),
    ],
    ids=["blocks", "rows", "experts", "tf32"],
)
def test_bench_runs_the_kernels_in_a_graph(dual_gemm, bench, key, options):
    (row,) = bench(*options, "--peers")[key]
    assert row["kernel"].startswith("sm90")
    assert not row["launched"]


def test_tf32_is_allowed_for_its_own_cases_only(capsys, monkeypatch, bench):
    def glu(x, *others, **options):
        seen.add((x.dtype, torch.backends.cuda.matmul.fp32_precision == "tf32"))
        return cutlass_glu.glu(x, *others, **options)

    seen, plain = set(), Case("decode", "", 256, 128, 256)
    monkeypatch.setattr(measure, "glu", glu)
    monkeypatch.setattr(bench_command, "CASES", [plain, replace(plain, suite="tf32", tf32=True)])
    record = bench("--suite", "tf32", "decode", "--peers", "eager")
    assert seen == {(torch.bfloat16, False), (torch.float32, True)}
    assert [[*row["microseconds"]] for row in record["results"] + record["tf32"]] == [["ours", "eager"]] * 2
    assert "| over compile | over fastest |" in capsys.readouterr().out


def test_the_setting_is_restored_however_it_was_made(tmp_path):
    (tmp_path / "settings.py").write_text(
        """
import contextlib, torch
from cutlass_glu._bench.measure import allowing_tf32

matmul = torch.backends.cuda.matmul

def state():
    with contextlib.suppress(RuntimeError):
        return matmul.fp32_precision, torch.get_float32_matmul_precision()
    return matmul.fp32_precision

for choice in (
    "pass",
    "matmul.fp32_precision = 'tf32'",
    "matmul.fp32_precision = 'ieee'",
    "matmul.allow_tf32 = True",
    "matmul.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(choice)
    before = state()
    with contextlib.suppress(KeyError), allowing_tf32():
        inside = matmul.fp32_precision
        raise KeyError
    print(inside, state() == before)
"""
    )
    assert run_python(tmp_path / "settings.py").splitlines()[-6:] == ["tf32 True"] * 6


def test_the_suites():
    assert Counter((case.suite, case.float8) for case in CASES if case.float8 or case.tf32) == {
        ("float8-blocks-prefill", "blocks"): 4,
        ("float8-blocks-decode", "blocks"): 4,
        ("float8-rows-prefill", "rows"): 4,
        ("float8-rows-decode", "rows"): 4,
        ("float8-experts-decode", "blocks"): 5,
        ("float8-experts-prefill", "blocks"): 6,
        ("tf32", None): 4,
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "option"), [("float8", ["--float8", "rows"]), ("tf32", ["--tf32"])])
def test_bench_checks_the_planner(hopper, bench, kind, option):
    verdicts = bench("--planner", *SHAPE, *option)[kind]
    assert ["linear" in verdict["chosen"] for verdict in verdicts] == [False] + [True] * (kind == "float8")
    assert all(kind in name for verdict in verdicts for name in verdict["estimates"])
    assert min(verdict["over_best"] for verdict in verdicts) >= 1


@pytest.mark.parametrize("option", [{}, {"training": True}, {"planner": True}, {"dtype": "float32"}], ids=str)
def test_by_default_a_suite_runs_only_if_the_options_allow_it(option):
    arguments = types.SimpleNamespace(**{"training": False, "planner": False, "dtype": "bfloat16"} | option)
    suites = bench_command._default_suites(arguments)
    assert "prefill" in suites
    assert ("tf32" in suites, "float8-rows-decode" in suites) == (not option, not option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--float8", "rows"], "are for shapes and 16-bit suites"),
        (["--suite", "float8-rows-decode", "--tf32"], "are for shapes and 16-bit suites"),
        ([*SHAPE, "--float8", "rows", "--dtype", "float32"], "expected float16 or bfloat16"),
        ([*SHAPE, "--float8", "rows", "--training"], "in the forward only"),
        ([*EXPERTS, "--tf32"], "--tf32 is for dense layers"),
    ],
)
def test_bench_refuses_before_it_runs(capsys, options, message):
    assert main(["bench", *options]) == 1
    output, error = capsys.readouterr()
    assert not output
    assert message in error
