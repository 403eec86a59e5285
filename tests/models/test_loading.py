"""Models as accelerate and FSDP leave them, and `patch`'s recompute."""

import copy
import pickle

import pytest
import torch
from blocks import Block, assert_alike, product, swiglu, with_twin
from families import TOKENS, causal, logits, transformers
from support import distance, kernels_launched, recorded_layers, run_python
from torch.autograd.graph import saved_tensors_hooks

from cutlass_glu import patch, unpatch

accelerate = pytest.importorskip("accelerate")
hooks = accelerate.hooks


def dispatched(model):
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


def fused_calls(model, expected):
    with recorded_layers() as calls:
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    return [call.down is not None for call in calls]


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("is_removed", [False, True])
def test_under_device_hooks_and_after_them(patch_first, is_removed):
    model, _ = causal("llama")
    expected, block = logits(model), model.model.layers[0].mlp
    kind = type(block)
    if patch_first:
        patch(model)
    dispatched(model)
    assert hasattr(block, "_hf_hook")
    assert hasattr(block.gate_proj, "_hf_hook")
    if is_removed:
        hooks.remove_hook_from_module(model, recurse=True)
    if patch_first:
        assert fused_calls(model, expected) == [True, True]
    assert patch(model).coverage == 1
    assert fused_calls(model, expected) == fused_calls(copy.deepcopy(model), expected) == [True, True]
    unpatch(model)
    assert fused_calls(model, expected) == []
    assert vars(block)["forward" if is_removed else "_old_forward"].__func__ is kind.forward


def test_hooks_that_are_removed_after_patching():
    model = dispatched(causal("llama")[0])
    expected = logits(model)
    patch(model)
    hooks.remove_hook_from_module(model, recurse=True)
    block = model.model.layers[0]
    block.mlp = pickle.loads(pickle.dumps(block.mlp))
    assert fused_calls(model, expected) == [True, True]


def loaded(folder, device, dtype):
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], device
    )
    options = {"device_map": places, "offload_folder": folder / "offloaded", "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def test_only_the_resident_blocks_of_a_device_map(tmp_path):
    model, _ = causal("llama")
    model.save_pretrained(tmp_path)
    spread = loaded(tmp_path, "cpu", torch.float32)
    report = patch(spread)
    assert (report.patched, report.coverage) == (["model.layers.0.mlp"], 0.5)
    assert "gate_proj is offloaded; give the model more memory" in report.skipped["model.layers.1.mlp"]
    assert fused_calls(spread, logits(model)) == [True]


@pytest.mark.gpu
@torch.no_grad()
def test_the_kernel_runs_under_a_device_map(dual_gemm, tmp_path):
    model, _ = causal("llama")
    model.bfloat16().save_pretrained(tmp_path)
    exact, spread = logits(model.float().cuda()), loaded(tmp_path, 0, torch.bfloat16)
    assert hasattr(spread.model.layers[0].mlp.gate_proj, "_hf_hook")

    def call():
        return spread(TOKENS.cuda()).logits

    before = distance(call(), exact)
    assert patch(spread).patched == ["model.layers.0.mlp"]
    assert distance(call(), exact) <= 1.5 * before
    assert sum("dual_gemm_kernel" in name for name in kernels_launched(call)) == 1


class Shifts(hooks.ModelHook):
    def post_forward(self, module, output):
        return output + 1


class AlignsAndShifts(Shifts, hooks.AlignDevicesHook):
    pass


def without_gradients():
    hook = hooks.AlignDevicesHook("cpu")
    hook.no_grad = True
    return hook


OTHER_HOOKS = {
    "another kind": Shifts,
    "a subclass": AlignsAndShifts,
    "two in a row": lambda: hooks.SequentialHook(hooks.AlignDevicesHook("cpu"), Shifts()),
    "without gradients": without_gradients,
}


@pytest.mark.parametrize("place", ["", "p", "out"])
@pytest.mark.parametrize("kind", OTHER_HOOKS)
def test_any_other_hook_still_runs(kind, place):
    block, twin = with_twin(Block(swiglu))
    for model in (block, twin):
        hooks.add_hook_to_module(model.get_submodule(place), OTHER_HOOKS[kind]())
    assert_alike(block, twin, fused=place != "p")
    assert bool(patch(block).patched) == (place != "p")
    assert_alike(block, twin, fused=place != "p")


def test_a_hook_that_moves_x_is_not_bypassed():
    block = Block(swiglu)
    patch(block)
    for linear in (block.p, block.q, block.out):
        hooks.add_hook_to_module(linear, hooks.AlignDevicesHook("meta"))
    with recorded_layers() as calls:
        assert block(torch.randn(5, 8)).is_meta
        assert len(calls) == 0
        assert block(torch.empty(5, 8, device="meta")).is_meta
        assert len(calls) == 1


def test_a_dispatched_block_compiles_whole():
    torch.compiler.reset()
    (block, twin), graphs, x = with_twin(dispatched(Block(swiglu))), [], torch.randn(5, 8)
    compiled = torch.compile(block, backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.testing.assert_close(compiled(x), twin(x))
    assert any("cutlass_glu" in code for code in graphs)


def widths_kept(block):
    kept = []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda tensor: tensor):
        block(torch.randn(5, 8, requires_grad=True))
    return [shape[1] for shape in kept if shape[0] == 5]


def test_recompute():
    block, twin = with_twin(Block(swiglu))
    assert widths_kept(block) == [8, 16, 16]
    patch(block, recompute=True)
    for model in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert widths_kept(model) == [8]
        assert_alike(model, twin, fused=True)
    patch(block)
    assert widths_kept(block) == [8, 16, 16]
    patch(block, recompute=True)
    unpatch(block)
    assert vars(block).keys() == vars(twin).keys()


def test_a_module_around_a_block_recomputes_as_that_does():
    model = torch.nn.Sequential(Block(product), torch.nn.Linear(16, 8))
    patch(model)
    patch(model[0], recompute=True)
    assert widths_kept(model) == [8]


FSDP = """
import copy, itertools, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP
from cutlass_glu import patch, unpatch
from cutlass_glu._models import fusion

dist.init_process_group("gloo")
mesh, calls, run = init_device_mesh("cpu", (2,)), [], fusion.run_layer
fusion.run_layer = lambda layer: calls.append(layer.recompute) or run(layer)
for order, is_own in itertools.product(["sp", "psp", "psup", "spup", "scpcp", "psu", "spu"], [False, True]):
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2)
    twin, x = torch.nn.Sequential(LlamaMLP(config)), torch.randn(5, 16)
    model = copy.deepcopy(twin)
    for step in order:
        if step == "s":
            for module in [model[0]] * is_own + [model]:
                fully_shard(module, mesh=mesh)
        elif step == "p":
            assert patch(model, recompute=True).patched == ["0"], order
        elif step == "u":
            unpatch(model)
        else:
            model(x).sum().backward(), model.zero_grad()
    calls.clear()
    for one in (model, twin):
        one(x).square().sum().backward()
    assert calls == [True] * order.endswith("p"), order
    gradients = [p.grad.full_tensor() for p in model.parameters()]
    torch.testing.assert_close(gradients, [p.grad for p in twin.parameters()])
print("done")
dist.barrier()
dist.destroy_process_group()
"""


def test_patch_and_unpatch_in_any_order_with_fsdp(tmp_path):
    (tmp_path / "ranks.py").write_text(FSDP)
    assert run_python(tmp_path / "ranks.py", ranks=2).count("done") == 2
