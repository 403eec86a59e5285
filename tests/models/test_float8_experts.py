"""Float8 sets of experts. On a GPU, no test here can pass on the fallback."""

import copy
import pickle

import pytest
import torch
from families import TOKENS
from float8_models import (
    ROUTED,
    TOLERANCES,
    WIDTH,
    finegrained,
    from_compressed_tensors,
    from_transformers,
    mlp_of,
    stand_in_for_gemms,
    torchaos_experts,
)
from mixtures import recorded_experts, tokens
from support import distance, kernels_launched, run_python
from torch.utils.checkpoint import checkpoint

from cutlass_glu import Float8Weight, patch, unpatch

IMPLEMENTATIONS = [
    "eager",
    *({"auto", "batched_mm", "grouped_mm"} & {*finegrained.ALL_FP8_EXPERTS_FUNCTIONS}),
]


@pytest.fixture(autouse=True)
def _gemms(monkeypatch):
    stand_in_for_gemms(monkeypatch)


def routed(place="cpu", count=70):
    return tokens(count, torch.bfloat16, place, WIDTH)


def in_float64(given):
    return [one.detach().cpu().double() if one.is_floating_point() else one.cpu() for one in given]


def error_of(experts, twin, given):
    with torch.no_grad():
        return distance(experts(*given).cpu(), twin(*in_float64(given)))


def assert_fused(experts, twin, given):
    with recorded_experts() as calls:
        assert error_of(experts, twin, given) < TOLERANCES[given[0].device.type]
    (call,) = calls
    assert type(call.layer.w) is type(call.layer.down) is Float8Weight
    return call.layer


def sets_of(models):
    return [mlp_of(model).experts for model in models]


@pytest.mark.parametrize("name", ROUTED)
def test_a_checkpoint_is_fused(name, place):
    model, _ = models = ROUTED[name](device=place)
    (experts, twin), given = sets_of(models), routed(place)
    unpatched = error_of(experts, twin, given)
    assert unpatched < 0.07  # So the twin reads the checkpoint as its library does.
    report = patch(model)
    assert (report.skipped, report.coverage) == ({}, 1)
    assert len(report.patched) == (4 if "shared" in name else 2)
    layer = assert_fused(experts, twin, given)
    assert error_of(experts, twin, given) < 1.15 * unpatched
    assert layer.w.data.data_ptr() == getattr(experts.gate_up_proj, "qdata", experts.gate_up_proj).data_ptr()
    with recorded_experts() as calls, torch.no_grad():
        assert model(TOKENS.to(place)).logits.isfinite().all()
    assert len(calls) == 2


@pytest.mark.parametrize("implementation", sorted(IMPLEMENTATIONS))
def test_each_of_transformers_implementations(implementation, place):
    model, _ = models = from_transformers("qwen3_moe", device=place, experts_implementation=implementation)
    (experts, twin), given = sets_of(models), routed(place)
    with torch.no_grad():
        before = experts(*given)
        assert len(patch(model).patched) == 2
        assert_fused(experts, twin, given)
        assert distance(experts(*given), before.double()) < 0.07
        unpatch(model)
        assert torch.equal(experts(*given), before)


def test_torchaos_experts_under_grouped_mm(place):
    model, _ = models = torchaos_experts(device=place, implementation="grouped_mm")
    assert len(patch(model).patched) == 2
    assert_fused(*sets_of(models), routed(place))


def test_compressed_tensors_experts_are_loaded_in_16_bits(place):
    model, _ = models = from_compressed_tensors(device=place, family="qwen3_moe")
    assert len(patch(model).patched) == 2
    with recorded_experts() as calls, torch.no_grad():
        model(TOKENS.to(place))
    assert [call.layer.w.dtype for call in calls] == [torch.bfloat16] * 2
    assert error_of(*sets_of(models), routed(place)) < 0.012


def test_our_implementation_needs_no_patch(place):
    models = from_transformers("qwen3_moe", device=place, experts_implementation="cutlass_glu")
    assert_fused(*sets_of(models), routed(place))


def test_its_own_gate_is_read(place):
    model, _ = models = from_transformers("qwen3_moe", device=place)
    (experts, twin), given = sets_of(models), routed(place)
    patch(model)
    assert assert_fused(experts, twin, given).activation == "silu"
    experts.limit = 1.0

    def clamped(both):
        gate, value = both.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(max=1.0)) * value.clamp(-1.0, 1.0)

    twin._apply_gate = clamped
    twin.config._experts_implementation = "batched_mm"
    assert assert_fused(experts, twin, given).activation != "silu"


@pytest.mark.parametrize("way", ["plain", "recompute", "checkpoint", "float16 autocast"])
def test_x_and_the_routing_get_their_gradients(way, place):
    model, _ = models = from_transformers("qwen3_moe", device=place)
    (experts, twin), given = sets_of(models), routed(place)
    patch(model, recompute=way == "recompute")
    exact, dout = in_float64(given), routed(place)[0]
    for x, _, weights in given, exact:
        x.requires_grad_(), weights.requires_grad_()
    with recorded_experts() as calls, torch.autocast(place, torch.float16, enabled="autocast" in way):
        out = checkpoint(experts, *given, use_reentrant=False) if way == "checkpoint" else experts(*given)
    assert (len(calls), out.dtype) == (1, torch.bfloat16)
    out.backward(dout)
    twin(*exact).backward(dout.cpu().double())
    for index in 0, 2:
        assert distance(given[index].grad.cpu(), exact[index].grad) < TOLERANCES[place] + 0.01
    assert all(parameter.grad is None for parameter in experts.parameters())


def test_later_scales_are_seen(place):
    model, _ = models = from_transformers("qwen3_moe", device=place)
    (experts, twin), given = sets_of(models), routed(place)
    patch(model)
    assert_fused(experts, twin, given)
    experts.down_proj_scale_inv = torch.nn.Parameter(2 * experts.down_proj_scale_inv.detach())
    twin.down_proj.detach().mul_(2)
    assert_fused(experts, twin, given)


@pytest.mark.parametrize("name", ["transformers-blocks", "torchao-rows"])
def test_it_compiles(name, place):
    model, _ = models = ROUTED[name](device=place)
    (experts, twin), given = sets_of(models), routed(place)
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=place == "cuda", backend="aot_eager")
    assert error_of(compiled, twin, given) < TOLERANCES[place]


@pytest.mark.gpu
def test_our_kernels_run_and_a_cuda_graph_follows_new_routing(hopper):
    model, _ = models = from_transformers("qwen3_moe", device="cuda")
    (experts, twin), given, graph = sets_of(models), routed("cuda"), torch.cuda.CUDAGraph()
    patch(model)
    with torch.no_grad():
        assert any("cutlass_glu" in kernel for kernel in kernels_launched(lambda: experts(*given)))
        with torch.cuda.graph(graph):
            out = experts(*given)
        for old, new in zip(given, routed("cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert distance(out.cpu(), twin(*in_float64(given))) < TOLERANCES["cuda"]


def test_copies_are_fused(tmp_path):
    model, _ = models = from_transformers("qwen3_moe")
    (experts, twin), given = sets_of(models), routed()
    patch(model)
    assert_fused(copy.deepcopy(experts), twin, given)
    # In a new process, no loader has given FP8Experts the interface.
    with torch.no_grad():
        torch.save(
            (experts, given, experts(*given)), tmp_path / "set.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL
        )
    (tmp_path / "load.py").write_text(
        "import sys, torch\n"
        "experts, given, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "print(torch.equal(experts(*given), expected))"
    )
    assert run_python(tmp_path / "load.py", tmp_path / "set.pt").split()[-1] == "True"
