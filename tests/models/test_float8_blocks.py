"""Dense float8 blocks, as their libraries load them. On a GPU, no test here can pass on the fallback."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from families import TOKENS, t5
from float8_models import (
    DENSE,
    E4M3,
    TOLERANCES,
    WIDTH,
    from_compressed_tensors,
    from_torchao,
    from_transformers,
    mlp_of,
    stand_in_for_gemms,
    torchao_anywhere,
    torchao_config,
)
from support import distance, kernels_launched, recorded_layers
from torch.utils.checkpoint import checkpoint

import cutlass_glu
from cutlass_glu import Float8Weight, patch, unpatch
from cutlass_glu._models import fusion

each_checkpoint = pytest.mark.parametrize("name", DENSE)
each_library = pytest.mark.parametrize("name", ["transformers-blocks", "torchao-rows", "compressed-rows"])
BLOCKS = ["model.layers.0.mlp", "model.layers.1.mlp"]


@pytest.fixture(autouse=True)
def _gemms(monkeypatch):
    stand_in_for_gemms(monkeypatch)


def tokens(place="cpu", count=37, dtype=torch.bfloat16):
    return torch.randn(2, count, WIDTH).to(place, dtype)


def error_of(block, twin, x):
    with torch.no_grad():
        return distance(block(x).cpu(), twin(x.cpu().double()))


def parts_of(linear):
    if hasattr(linear.weight, "qdata"):
        return linear.weight.qdata, linear.weight.scale
    return linear.weight, linear.weight_scale if hasattr(linear, "weight_scale") else linear.weight_scale_inv


def assert_fused(block, twin, x):
    with recorded_layers() as calls:
        assert error_of(block, twin, x) < TOLERANCES[x.device.type]
    (call,) = calls
    assert isinstance(call.w, Float8Weight)
    return call


@each_checkpoint
def test_a_checkpoint_is_fused(name, place):
    model, twin = DENSE[name](device=place)
    block, x = mlp_of(model), tokens(place)
    has_gemm = (name, place) != ("torchao-blocks", "cpu")
    unpatched = error_of(block, mlp_of(twin), x) if has_gemm else 0.05
    assert unpatched < 0.07  # So the twin reads the checkpoint as its library does.

    report = patch(model)
    assert (report.patched, report.skipped, report.coverage) == (BLOCKS, {}, 1)
    call = assert_fused(block, mlp_of(twin), x)
    assert error_of(block, mlp_of(twin), x) < 1.15 * unpatched
    for weight, linear in (
        (call.w, getattr(block, "gate_proj", None) or block.gate_up_proj),
        (call.down, block.down_proj),
    ):
        assert [weight.data.data_ptr(), weight.scale.data_ptr()] == [
            one.data_ptr() for one in parts_of(linear)
        ]
    with recorded_layers() as calls, torch.no_grad():
        logits = model(TOKENS.to(place)).logits
    assert len(calls) == 2
    assert distance(logits.cpu(), twin(TOKENS).logits) < 0.04 + TOLERANCES[place]


@pytest.mark.gpu
@each_library
@pytest.mark.parametrize("count", [1, 300])
def test_our_kernels_run_without_being_forced(name, count, hopper):
    model, twin = DENSE[name](device="cuda")
    patch(model)
    block, x = mlp_of(model), tokens("cuda", count)
    assert error_of(block, mlp_of(twin), x) < 0.08
    with torch.no_grad():
        assert any("dual_gemm_kernel" in kernel for kernel in kernels_launched(lambda: block(x)))


def test_float16(place):
    model, twin = from_transformers(device=place, dtype=torch.float16)
    assert patch(model).patched == BLOCKS
    assert (
        assert_fused(mlp_of(model), mlp_of(twin), tokens(place, dtype=torch.float16)).x.dtype == torch.float16
    )


@each_library
@pytest.mark.parametrize("way", ["plain", "recompute", "checkpoint", "autocast"])
def test_x_gets_its_gradient_and_the_weights_none(name, way, place):
    model, twin = DENSE[name](device=place)
    patch(model, recompute=way == "recompute")
    block, x = mlp_of(model), tokens(place).requires_grad_()
    exact, dout = x.detach().cpu().double().requires_grad_(), tokens(place)
    with recorded_layers() as calls, torch.autocast(place, torch.bfloat16, enabled=way == "autocast"):
        out = checkpoint(block, x, use_reentrant=False) if way == "checkpoint" else block(x)
    assert isinstance(calls[0].down, Float8Weight)
    out.backward(dout)
    mlp_of(twin)(exact).backward(dout.cpu().double())
    assert distance(x.grad.cpu(), exact.grad) < TOLERANCES[place]
    assert all(parameter.grad is None for parameter in block.parameters())


def test_adapters_elsewhere_train(place):
    peft = pytest.importorskip("peft")
    config, found = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False), []
    model, twin = (peft.get_peft_model(one, copy.deepcopy(config)) for one in from_transformers(device=place))
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model))
    assert len(patch(model).patched) == 2
    for one in model, twin:
        one(TOKENS.to(one.device), labels=TOKENS.to(one.device)).loss.backward()
        found.append(torch.cat([p.grad.flatten().cpu() for p in one.parameters() if p.requires_grad]))
    assert distance(*found) < 0.08 + 2 * TOLERANCES[place]


@each_library
@pytest.mark.parametrize("trains", [False, True])
def test_it_compiles_whole(name, trains, place):
    model, _ = DENSE[name](device=place)
    patch(model)
    block, x = mlp_of(model), tokens(place).requires_grad_(trains)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(trains):
        results = [compiled(x), block(x)]
    # The library's own code would round x, and so differ by several percent.
    assert distance(*results) < 0.005
    if trains:
        assert distance(*(torch.autograd.grad(out, x, x)[0] for out in results)) < 0.01


@pytest.mark.gpu
@each_library
def test_a_cuda_graph_follows_new_tokens(name, hopper, dual_gemm):
    model, _ = DENSE[name](device="cuda")
    patch(model)
    block, x, graph = mlp_of(model), tokens("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            out = block(x)
        x.copy_(tokens("cuda"))
        graph.replay()
        assert distance(out, block(x)) < 0.005


@each_library
def test_later_weights_and_scales_are_seen(name, place):
    (model, twin), (other, others_twin) = DENSE[name](device=place), DENSE[name](device=place)
    patch(model)
    block, x = mlp_of(model), tokens(place)
    assert_fused(block, mlp_of(twin), x)
    with torch.no_grad():
        parts_of(block.up_proj)[1].mul_(2)
        mlp_of(twin).up_proj.weight.mul_(2)
    assert_fused(block, mlp_of(twin), x)
    block.load_state_dict(mlp_of(other).state_dict(), assign=True)
    assert_fused(block, mlp_of(others_twin), x)


@each_library
def test_copies_are_fused_and_unpatch_undoes_it(name):
    model, twin = DENSE[name]()
    block, x = mlp_of(model), tokens()
    with torch.no_grad():
        before, keys = block(x), [*model.state_dict()]
    patch(model)
    assert [*model.state_dict()] == keys
    assert_fused(copy.deepcopy(block), mlp_of(twin), x)
    for linear in block.children():  # torchao's own, which cannot be pickled.
        vars(linear).pop("extra_repr", None)
    torch.save(block, file := io.BytesIO())
    assert_fused(torch.load(io.BytesIO(file.getvalue()), weights_only=False), mlp_of(twin), x)
    unpatch(model)
    with recorded_layers() as calls, torch.no_grad():
        assert torch.equal(block(x), before)
    assert not calls
    assert b"cutlass_glu" not in pickle.dumps(type(block))


@each_library
def test_a_call_makes_one_more_python_call_for_each_weight(name, monkeypatch):
    def count_calls(block, x):
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        try:
            block.forward(x)
        finally:
            sys.setprofile(None)
        return len(calls)

    model, twin = DENSE[name]()
    patch(model), patch(twin.bfloat16())
    monkeypatch.setattr(fusion, "run_layer", lambda layer: layer.x)
    model(TOKENS)  # In which compressed-tensors wraps each Linear.
    assert count_calls(mlp_of(model), tokens()) <= count_calls(mlp_of(twin), tokens()) + 3


def test_a_down_projection_of_another_kind_is_called(place):
    (model, twin), (other, _) = from_transformers(device=place), from_torchao(device=place)
    patch(model)
    block, exact = mlp_of(model), mlp_of(twin)
    plain = copy.deepcopy(exact.down_proj).to(place, torch.bfloat16)
    block.down_proj = plain
    assert assert_fused(block, exact, tokens(place)).down is None
    block(tokens(place)).sum().backward()
    assert plain.weight.grad.abs().sum() > 0

    block.down_proj = mlp_of(other).down_proj  # By rows, after blocks.
    with recorded_layers() as calls, torch.no_grad():
        block(tokens(place))
    assert calls[0].down is None


def test_a_float8_down_after_16_bit_projections_is_called():
    model, twin = from_transformers()
    block = mlp_of(model)
    block.gate_proj, block.up_proj = (
        copy.deepcopy(one).bfloat16() for one in (mlp_of(twin).gate_proj, mlp_of(twin).up_proj)
    )
    assert patch(model).patched == BLOCKS
    with recorded_layers() as calls:
        assert error_of(block, mlp_of(twin), tokens()) < 0.04
    assert (calls[0].w.dtype, calls[0].down) == (torch.bfloat16, None)


def test_an_fp8_linear_with_16_bit_weights_is_a_plain_one():
    model, twin = from_transformers()
    for name, linear in mlp_of(twin).named_children():
        if hasattr(linear, "weight"):
            getattr(mlp_of(model), name).weight = torch.nn.Parameter(linear.weight.detach().bfloat16())
    assert patch(model).patched == BLOCKS
    with recorded_layers() as calls:
        assert error_of(mlp_of(model), mlp_of(twin), tokens()) < 0.012
    assert calls[0].w.dtype == calls[0].down.dtype == torch.bfloat16


def test_a_forward_may_ask_for_a_float8_tensors_dtype(place):
    model, call = t5()
    model.config.d_ff = 128
    model = type(model)(model.config).eval().to(place, torch.bfloat16)
    with torchao_anywhere(), torch.no_grad():
        pytest.importorskip("torchao.quantization").quantize_(
            model, torchao_config(), lambda _, name: ".w" in name
        )
        expected = call(model)
        assert patch(model).coverage == 1
        with recorded_layers() as calls:
            assert distance(call(model), expected.double()) < 0.08
    assert [type(one.down) for one in calls] == [Float8Weight] * 2


def test_our_own_module_takes_float8_linears(place):
    model, twin = from_transformers(device=place)
    ours = cutlass_glu.GatedMLP(WIDTH, 384)
    for name in "gate_proj", "up_proj", "down_proj":
        setattr(ours, name, getattr(mlp_of(model), name))
    assert_fused(ours, mlp_of(twin), tokens(place))


def test_a_block_alone_is_taken_to_get_bfloat16():
    model, twin = from_transformers()
    assert patch(mlp_of(model)).patched == [""]
    assert_fused(mlp_of(model), mlp_of(twin), tokens())


def test_interleaved_rows_keep_their_scales(place):
    class Interleaved(torch.nn.Module):
        def forward(self, x):
            both = self.gate_up_proj(x)
            return self.down_proj(F.silu(both[..., ::2]) * both[..., 1::2])

    block, twin = Interleaved(), Interleaved()
    for ours, theirs in zip((block, twin), map(mlp_of, from_torchao("phi3", device=place)), strict=True):
        ours.gate_up_proj, ours.down_proj = theirs.gate_up_proj, theirs.down_proj
    assert patch(block).patched == [""]
    assert assert_fused(block, twin, tokens(place)).layout == "interleaved"


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
@pytest.mark.parametrize("has_run", [False, True])
def test_compressed_tensors_is_fused_as_what_it_then_is(preset, has_run, place):
    model, twin = from_compressed_tensors(preset, place)
    with torch.no_grad():
        if has_run:
            model(TOKENS.to(place))
        assert patch(model).patched == BLOCKS
        if not has_run:
            assert assert_fused(mlp_of(model), mlp_of(twin), tokens(place)).w.data.dtype == E4M3
        with recorded_layers() as calls:
            logits = model(TOKENS.to(place)).logits
    assert [(call.w.dtype, call.down.dtype) for call in calls] == [(torch.bfloat16,) * 2] * 2
    assert distance(logits.cpu(), twin(TOKENS).logits) < 0.05
    assert error_of(mlp_of(model), mlp_of(twin), tokens(place)) < 0.012
    compiled = torch.compile(mlp_of(model), backend="aot_eager")  # Which may call down, and that rounds y.
    assert error_of(compiled, mlp_of(twin), tokens(place)) < 0.033


def test_compressed_tensors_is_not_taken_for_another_forward():
    block = mlp_of(from_compressed_tensors()[0])
    other = copy.deepcopy(block)
    assert patch(other).patched == [""]
    other.gate_proj.forward = lambda x: x.new_zeros(*x.shape[:-1], 384)
    other.up_proj.forward = other.gate_proj.forward
    other.down_proj = torch.nn.Identity()
    assert not other(tokens()).any()
    assert patch(block).patched == [""]


def test_compressed_tensors_under_accelerates_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    model, twin = from_compressed_tensors()
    hooks.attach_execution_device_hook(model.model.layers[0], torch.device("cpu"))
    assert patch(model).patched == BLOCKS
    with recorded_layers() as calls, torch.no_grad():
        assert distance(model(TOKENS).logits, twin(TOKENS).logits) < 0.05
    assert len(calls) == 2
