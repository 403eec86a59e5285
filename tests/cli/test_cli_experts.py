"""`bench` on layers of experts and on the built-in model of them, at tiny sizes."""

import json
import re
import sys
import time
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from families import SIZES

import cutlass_glu
from cutlass_glu._bench import expert_model, expert_peers, measure, timing, training, whole_models, workloads
from cutlass_glu._bench.expert_reference import ExpertTensors, eager_experts, random_routing
from cutlass_glu._bench.suites import CASES, SKEW, expert_case, random_expert_cases
from cutlass_glu._bench.workloads import WORKLOADS
from cutlass_glu._cli import bench_models, main
from cutlass_glu._models import fusion

pytest.importorskip("transformers.integrations.moe")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = ["--expert-shape", "12", "128", "64", "8", "2"]
STEP = ["--expert-shape", "300", "128", "256", "8", "2", "--training"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("cutlass_glu._cli.bench.peak_bandwidth", lambda: 4e6)

    def bench(*options):
        assert main(["bench", *options, "--rounds", "1", "--json", str(tmp_path / "out.json")]) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return bench


@pytest.mark.parametrize("options", [[], ["--bias", "--activation", "gelu"], ["--dtype", "float16"]], ids=str)
def test_a_layer_is_checked_and_timed_beside_transformers(capsys, bench, options):
    peers = ["grouped_mm", "batched_mm", "fallback"]
    (result,) = bench(*SHAPE, "--skew", "0.5", "--peers", "eager", *peers, *options)["experts"]
    times, output = result["microseconds"], capsys.readouterr().out
    assert (
        result["case"].items() >= {"m": 12, "k": 128, "n": 64, "experts": 8, "top_k": 2, "skew": 0.5}.items()
    )
    assert [*times] == [*result["errors"]] == ["ours", *peers]
    assert all(0 < error < 8e-3 for error in result["errors"].values())
    assert re.search(r"\| M +\| K +\| N +\| E +\| top-k +\| ours ", output)
    assert f"| {min(times['grouped_mm'], times['batched_mm']) / times['ours']:.3f}" in output


def test_each_kind_of_layer_has_a_table_and_both_are_drawn(capsys, tmp_path, bench):
    pytest.importorskip("matplotlib")
    options = ["--shape", "32", "64", "96", "--expert-shape", "40", "64", "96", "4", "1"]
    record = bench(*options, "--peers", "eager", "batched_mm", "fallback", "--plot", f"{tmp_path}/out.svg")
    assert [[*row["microseconds"]] for row in record["results"]] == [["ours", "eager"]]
    assert [[*row["microseconds"]] for row in record["experts"]] == [["ours", "fallback"]]
    assert capsys.readouterr().out.count("microseconds a call") == 2
    assert "40 x 64 x 96 x 4 x 1" in (tmp_path / "out.svg").read_text()


def test_a_peer_that_is_absent_or_does_not_import_is_left_out_with_a_note(capsys, monkeypatch, bench):
    monkeypatch.setitem(sys.modules, "sonicmoe", None)
    monkeypatch.setitem(sys.modules, "transformers.models.qwen3_moe.modeling_qwen3_moe", None)
    (result,) = bench(*SHAPE)["experts"]
    output = capsys.readouterr().out
    assert [*result["microseconds"]] == ["ours", "fallback"]
    assert "grouped_mm is left out; ModuleNotFoundError" in output
    assert "not installed or in need of a GPU: sonicmoe" in output


def test_a_layer_that_misroutes_fails_the_command(capsys, monkeypatch):
    def misrouted(x, w, v, down, ids, *others, **options):
        return cutlass_glu.moe(x, w, v, down, ids.flip(-1), *others, **options)

    monkeypatch.setattr(measure, "moe", misrouted)
    assert main(["bench", *SHAPE]) == 1
    assert "wrong result" in capsys.readouterr().err


@pytest.mark.parametrize("layout", [None, "gate_first", "interleaved"])
def test_the_reference_is_the_sum_over_each_tokens_choices(layout):
    x, weights = torch.randn(2, 3, 8).double(), torch.rand(2, 3, 3).double()
    w, v, down, b, c = (torch.randn(4, *shape).double() for shape in ((6, 8), (6, 8), (5, 6), (6,), (6,)))
    ids = torch.randint(-1, 5, (2, 3, 3))
    gate, value = (torch.einsum("btk,enk->bten", x, weight) + bias for weight, bias in ((w, b), (v, c)))
    shares = ((ids[..., None] == torch.arange(4)) * weights[..., None]).sum(2)
    expected = torch.einsum("bten,ehn,bte->bth", F.silu(gate) * value, down, shares)
    if layout:
        dim = 2 if layout == "interleaved" else 1
        w, b, v, c = *(torch.stack(pair, dim).flatten(1, 2) for pair in ((w, v), (b, c))), None, None
    result = eager_experts(ExpertTensors(x, w, v, down, ids, weights, b, c), "silu", layout, torch.float64)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(("skew", "least", "most"), [(0, 1, 1.3), (SKEW, 2, 5)])
def test_the_skew_sets_the_busiest_experts_load(skew, least, most):
    ids, weights = random_routing(4096, 128, 8, skew, "cpu")
    assert least < ids.flatten().bincount().max() / 256 < most
    torch.testing.assert_close(weights.sum(-1), torch.ones(4096))


@pytest.mark.parametrize(("cache_bytes", "copies", "sets"), [(1, 1, 8), (100_000, 3, 17)])
def test_the_rotating_layers_exceed_the_cache(monkeypatch, cache_bytes, copies, sets):
    monkeypatch.setattr(measure, "sets_to_exceed_cache", lambda size, _: -(-4 * cache_bytes // size))
    layers = measure.rotating_experts(expert_case("", "", 1, 64, 32, 16, 2), torch.bfloat16, "cpu")
    assert len({layer.w.data_ptr() for layer in layers}) == copies
    assert len({layer.expert_ids.data_ptr() for layer in layers}) == len(layers) == sets
    assert layers[0].bytes_read() == 2 * (64 + 2 * 3 * 64 * 32)


@pytest.fixture
def sonicmoe(monkeypatch):
    def layer(x, router_scores, token_indices, expert_indices, w1, b1, w2, b2, concat_layout, **options):
        """Its weights have the experts last, and its routing is a list of pairs in the tokens' order."""
        assert options["is_inference_mode_enabled"] != x.requires_grad
        assert (token_indices.dtype, expert_indices.dtype, concat_layout) == (torch.int32, torch.int32, True)
        branches = torch.einsum("pk,nkp->pn", x[token_indices], w1[..., expert_indices]) + b1[expert_indices]
        gate, value = branches.chunk(2, -1)
        outputs = (
            torch.einsum("pn,hnp->ph", F.silu(gate) * value, w2[..., expert_indices]) + b2[expert_indices]
        )
        return torch.zeros_like(x).index_add(0, token_indices, outputs * router_scores[:, None]), None

    monkeypatch.setitem(sys.modules, "sonicmoe", types.SimpleNamespace(moe_general_routing_inputs=layer))
    monkeypatch.setitem(sys.modules, "sonicmoe.enums", types.SimpleNamespace(ActivationType=str))


def test_sonicmoe_is_given_the_layer_in_its_own_form(sonicmoe):
    trial = measure.trial_of(replace(expert_case("", "", 9, 16, 24, 4, 2), bias=True), torch.float32, "cpu")
    (run,) = trial.variants_of("sonicmoe").values()
    assert trial.oracle().error(run(0)).relative < 1e-6


@pytest.mark.parametrize("options", [[], ["--bias", "--activation", "gelu", "--dtype", "float16"]], ids=str)
def test_a_training_step_is_checked_timed_and_weighed(capsys, bench, options):
    peers = ["fallback"] if options else ["grouped_mm", "fallback"]
    (result,) = bench(*STEP, "--peers", "eager", "batched_mm", *peers, *options)["experts_training"]
    times, kept, busy = result["microseconds"], result["kept"], result["busy_microseconds"]
    output = capsys.readouterr().out
    assert [*times] == ["ours", "ours, recompute", *peers]
    assert "| 300 x 128 x 256 x 8 x 2 " in output
    assert f"({times[peers[0]] / times['ours']:.3f})" in output
    assert [*kept] == [*busy] == [*times] * (DEVICE == "cuda")
    if DEVICE == "cuda":
        assert kept["ours, recompute"] < 1 < kept["fallback"] < 3
        assert kept["ours"] <= kept["fallback"] < result["peak"]["ours"]
        assert f"| {busy['ours'] / times['ours']:.0%} " in output


def test_each_kind_of_step_has_its_own_tables(capsys, monkeypatch, bench):
    monkeypatch.setattr("cutlass_glu._cli.bench.installed_peers", lambda _: ["eager", "fallback"])
    record, output = bench(*STEP, "--shape", "128", "64", "256"), capsys.readouterr().out
    peers = [[[*row["microseconds"]][-1] for row in record[key]] for key in ("training", "experts_training")]
    assert peers == [["eager"], ["fallback"]]
    assert (output.count("A training step:"), output.count("A training step of experts:")) == (1, 1)
    assert "in need of a GPU: grouped_mm, sonicmoe, liger." in output


@pytest.mark.parametrize("name", ["x", "w", "down", "expert_weights"])
def test_one_wrong_gradient_fails_the_command(capsys, monkeypatch, name):
    def wrong(*tensors, **options):
        layer = ExpertTensors(*tensors)
        alias = getattr(layer, name).clone()
        alias.register_hook(lambda gradient: 1.05 * gradient)
        return cutlass_glu.moe(*layer._replace(**{name: alias}), **options)

    monkeypatch.setattr(expert_peers, "moe", wrong)
    assert main(["bench", *STEP, "--peers"]) == 1
    assert re.search(rf"wrong result from ours .*\['{name} has", capsys.readouterr().err)


def test_sonicmoe_and_liger_train_the_layers_own_tensors(monkeypatch, sonicmoe):
    def liger(x, gate_up_proj, down_proj, top_k_index, top_k_weights):
        assert top_k_index.dtype == torch.int32
        return cutlass_glu.moe(
            x, gate_up_proj, None, down_proj, top_k_index, top_k_weights, layout="gate_first"
        )

    module = types.SimpleNamespace(LigerFusedMoEFunction=types.SimpleNamespace(apply=liger))
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.fused_moe", module)
    for peer, bias in (("sonicmoe", True), ("liger", False)):
        case = replace(expert_case("", "", 40, 16, 24, 4, 2), bias=bias)
        oracle, steps_of = training._expert_trial(case, torch.float32, "cpu")
        (step,) = steps_of(peer).values()
        for _ in range(2):
            torch.testing.assert_close(step.results(), oracle.exact, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_kernels_that_overlap_count_once():
    assert timing.covered([(8, 9), (0, 4), (1, 2), (3, 6)]) == 7


@pytest.mark.gpu
def test_a_slow_host_adds_nothing_to_the_busy_time():
    x = torch.randn(2**26, device="cuda")

    def slowly(_):
        x.neg_()
        time.sleep(0.02)

    alone = timing.race({"": lambda _: x.neg_()}, 1, "cuda", rounds=1, window_ms=5, graphs=False)[""]
    assert alone / 2 < timing.busy_microseconds(slowly, 1, 4) < 2 * alone


def test_the_tables_of_a_training_step():
    def result(case, ours, theirs):
        busy, kept, peak = (
            {"ours": 0.9 * ours, "peer": 0.6 * theirs},
            {"ours": 2, "peer": 9},
            {"ours": 5, "peer": 12},
        )
        return training.TrainingResult(case, {"ours": ours, "peer": theirs}, kept, peak, busy)

    first, second, _ = (case for case in CASES if case.suite == "experts-training")
    text = training.summary([result(first, 100, 150), result(second, 200, 1200)])
    rows = [re.split(r" *\| *", line)[2:-1] for line in text.splitlines() if line.startswith("| peer")]
    assert rows == [
        ["150 (1.500)", "1200 (6.000)", "3.000"],
        ["90 (1.000)", "720 (4.000)", "2.000"],
        ["60%", "60%"],
        ["9.00 / 12.00", "9.00 / 12.00"],
    ]
    assert "Memory in [pairs, N] tensors" in text


def test_the_suites_and_random_layers():
    cases = [case for case in CASES if case.experts and not case.float8]
    suites = [case.suite for case in cases]
    assert suites == ["experts-decode"] * 5 + ["experts-prefill"] * 6 + ["experts-training"] * 3
    assert [case.training for case in cases] == [False] * 11 + [True] * 3
    assert random_expert_cases(20, 1) == random_expert_cases(20, 1)
    assert len({(case.experts, case.top_k, case.n) for case in random_expert_cases(20, 1)}) > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--expert-shape", "8", "8", "8", "2", "3"], "top-k is 3; expected at most"),
        (["--shape", "8", "8", "8", "--skew", "0"], "--skew is for"),
        ([*SHAPE, "--layers", "2"], "--layers is for"),
    ],
)
def test_bench_refuses_before_it_runs(capsys, options, message):
    assert main(["bench", *options]) == 1
    output, error = capsys.readouterr()
    assert not output
    assert message in error


@pytest.mark.parametrize("skew", ["-1", "nan", "inf", "much"])
def test_a_bad_skew(capsys, skew):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *SHAPE, "--skew", skew])
    assert "is not a finite number" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_runs_the_experts_kernels_in_a_graph(dual_gemm, bench):
    (result,) = bench(*SHAPE, "--peers", "fallback")["experts"]
    assert "expert_up" in result["kernel"]
    assert "ours" not in result["launched"]


@pytest.mark.gpu
def test_a_contender_that_waits_is_launched_from_python():
    x = torch.ones(8, device="cuda")
    contenders = {"waits": lambda _: x.sum().item(), "copies": lambda _: x.cpu(), "queues": lambda _: x.sum()}
    launched = timing.waiting_for_gpu(contenders, "cuda")
    assert launched == ["waits", "copies"]
    times = timing.race(contenders, 1, "cuda", rounds=1, window_ms=1, launched=launched)
    assert times["queues"] < times["waits"]


@pytest.mark.gpu
def test_bench_checks_the_planner_on_both_gemms(bench):
    up, down = bench("--planner", *SHAPE)["experts"]
    assert "expert_up" in up["chosen"]
    assert "expert_down" in down["chosen"]
    assert min(up["over_best"], down["over_best"]) >= 1


def leave_free(monkeypatch, size):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (size, size))


@pytest.fixture
def tiny_model(monkeypatch):
    sizes = {name: SIZES[name] for name in ("vocab_size", "hidden_size", "num_attention_heads")}
    sizes |= {"num_key_value_heads": 1, "head_dim": 16, "num_experts": 16, "moe_intermediate_size": 32}
    monkeypatch.setattr(expert_model, "CONFIGURATION", expert_model.CONFIGURATION | sizes)
    monkeypatch.setattr(whole_models, "_WINDOW_MS", 1.0)
    leave_free(monkeypatch, 2**40)


def test_the_model_has_the_size_of_qwen3_30b_a3b_and_as_many_layers_as_fit(monkeypatch):
    with torch.device("meta"):
        model = expert_model.qwen3_moe(expert_model.LAYERS)
    assert round(model.num_parameters() / 1e9, 1) == 30.5
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    leave_free(monkeypatch, 78 * 2**30)
    assert bench_models._layers(None) == 48
    leave_free(monkeypatch, 24 * 2**30)
    assert (bench_models._layers(None), bench_models._layers(3)) == (12, 3)
    with pytest.raises(ValueError, match="room for 12 layers"):
        bench_models._layers(13)
    with pytest.raises(ValueError, match="room for 0 layers"):
        bench_models._layers(None, trains=True)
    leave_free(monkeypatch, 78 * 2**30)
    assert bench_models._layers(None, trains=True) == 13


@pytest.mark.parametrize(
    ("name", "theirs"), [("experts-prefill", "grouped_mm"), ("experts-decode", "batched_mm")]
)
def test_the_model_is_timed_beside_what_its_layers_predict(capsys, tiny_model, name, theirs):
    assert WORKLOADS[name].build(1).config._experts_implementation in (theirs, "auto")
    arguments = types.SimpleNamespace(model=[name], layers=2, rounds=1)
    (row,) = bench_models.run_models(arguments, [], DEVICE)
    (before, after), predicted = row["milliseconds"]["eager"], row["predicted_milliseconds"]["eager"]
    assert (row["workload"], row["is_captured"]) == (f"{name}, 2 layers", name == "experts-decode")
    saved = f"{(before - after) / predicted:.0%}" if predicted > 0 else f"{before - after:.2f}"
    assert f"| {saved} of {predicted:.2f}" in capsys.readouterr().out
    assert sum((row["kernel_calls"] | row["fallback_calls"]).values()) == 2
    assert (min(row["peak_bytes"]["eager"]) > 0) == (DEVICE == "cuda")


@pytest.fixture
def train_model(monkeypatch, tiny_model):
    draw = workloads._tokens
    monkeypatch.setattr(workloads, "_tokens", lambda model, *_: draw(model, 2, 256))
    return lambda name: bench_models.run_models(
        types.SimpleNamespace(model=[name], layers=2, rounds=1), [], DEVICE
    )


@pytest.mark.parametrize("name", ["experts-training", "experts-lora"])
def test_the_models_training_step_is_timed_and_weighed(capsys, train_model, name):
    for package in WORKLOADS[name].packages:
        pytest.importorskip(package)
    (row,) = train_model(name)
    before, after = row["milliseconds"]["eager"]
    assert row["workload"] == f"{name}, 2 layers"
    assert f"| {before / after:.3f}" in capsys.readouterr().out
    assert sum((row["kernel_calls"] | row["fallback_calls"]).values()) == 2
    assert (min(row["peak_bytes"]["eager"]) > 0) == (DEVICE == "cuda")


def test_a_wrong_gradient_of_the_models_experts_fails_the_command(monkeypatch, train_model):
    def with_wrong_gradient(routed):
        w = routed.layer.w.clone()
        w.register_hook(lambda gradient: gradient.flip(0))
        return run_experts(routed._replace(layer=routed.layer._replace(w=w)))

    run_experts = fusion.run_experts
    monkeypatch.setattr(fusion, "run_experts", with_wrong_gradient)
    with pytest.raises(RuntimeError, match="patched model's output differs"):
        train_model("experts-training")


@torch.no_grad()
def test_the_layers_are_timed_on_the_models_own_routing(tiny_model):
    model, chosen = expert_model.qwen3_moe(3).eval(), []
    step, names = (
        WORKLOADS["experts-decode"].prepare(model),
        [f"model.layers.{i}.mlp.experts" for i in range(3)],
    )
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[-1]))
    (calls,) = whole_models._block_calls(model, step, names)
    assert [call.block for call in calls] == names
    torch.testing.assert_close([call.inputs[1] for call in calls], chosen)


def test_one_wrong_layer_is_not_hidden_by_the_rest_of_the_model(monkeypatch, tiny_model):
    def patch(model):
        report = cutlass_glu.patch(model)
        model.model.layers[1].mlp.experts.register_forward_hook(lambda _, __, output: 1.1 * output)
        return report

    monkeypatch.setattr(whole_models, "patch", patch)
    arguments = types.SimpleNamespace(model=["experts-decode"], layers=2, rounds=1)
    with pytest.raises(RuntimeError, match=r"patched model\.layers\.1\.mlp\.experts's output differs"):
        bench_models.run_models(arguments, [], DEVICE)
