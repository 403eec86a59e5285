import copy
import functools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES, TOKENS, causal, logits, t5, transformers
from support import distance, kernels_launched, recorded_layers
from torch import nn

from cutlass_glu import patch, unpatch

each_family = pytest.mark.parametrize("family", FAMILIES)


def output_and_gradients(model, call):
    torch.manual_seed(1)
    out = call(model)
    return out, torch.autograd.grad(out.square().mean(), [*model.parameters()], materialize_grads=True)


@each_family
@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients_are_unchanged(family, training):
    model, call = FAMILIES[family]()
    expected = output_and_gradients(model.train(training), call)
    report = patch(model)
    assert (len(report.patched), report.skipped) == (2, {})
    with recorded_layers() as calls:
        torch.testing.assert_close(output_and_gradients(model, call), expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2


@pytest.mark.gpu
@each_family
@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_before(dual_gemm, family):
    model, call = FAMILIES[family]()
    exact = call(model.bfloat16().float().cuda())
    before = distance(call(model.bfloat16()), exact)
    patch(model)
    assert distance(call(model), exact) <= 1.5 * before
    assert sum("dual_gemm_kernel" in name for name in kernels_launched(lambda: call(model))) == 2


@pytest.mark.parametrize("family", ["llama", "gemma", "phi3", "t5", "timm-swiglu"])
def test_a_patched_model_compiles_whole(family):
    model, call = FAMILIES[family]()
    expected, graphs = call(model), []
    for name in patch(model).patched:
        model.get_submodule(name).compile(
            backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
        )
    torch.compiler.reset()
    torch.testing.assert_close(call(model), expected, rtol=1e-4, atol=1e-4)
    assert graphs
    assert all("cutlass_glu" in code for code in graphs)


@pytest.mark.parametrize(
    ("name", "loader", "blocks"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 30),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", 16),
    ],
)
def test_a_real_model_generates_the_same_text(name, loader, blocks):
    try:
        model = getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "Write a story about a lighthouse.", return_tensors="pt"
    )
    options = {"do_sample": False, "min_new_tokens": 24, "max_new_tokens": 24}
    expected = model.generate(**prompt, **options)
    assert len(patch(model).patched) == blocks
    with recorded_layers() as calls:
        assert torch.equal(model.generate(**prompt, **options), expected)
    assert len(calls) > blocks


def test_in_place_repeatable_and_reversible(tmp_path):
    model, _ = causal("llama")
    block, expected = model.model.layers[0].mlp, logits(model)
    state, kind, attributes, text = model.state_dict(), type(block), set(vars(block)), repr(model)
    rng = torch.get_rng_state()

    first, second = patch(model), patch(model)
    assert first == second
    assert str(first) == "2 fused: model.layers.0.mlp, model.layers.1.mlp"
    assert torch.equal(torch.get_rng_state(), rng)
    assert repr(model) == text
    assert {key: t.data_ptr() for key, t in model.state_dict().items()} == {
        k: t.data_ptr() for k, t in state.items()
    }
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)

    unpatch(model)
    assert (type(block), set(vars(block))) == (kind, attributes)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, family):
    model, _ = FAMILIES[family]()
    patch(model)
    twin = duplicate(model).to(torch.float64)
    with recorded_layers() as calls:
        torch.testing.assert_close(logits(twin).float(), logits(model), rtol=1e-4, atol=1e-4)
    assert calls[0].w is twin.model.layers[0].mlp.gate_proj.weight
    assert len(calls) == 4


def test_a_model_on_the_meta_device():
    with torch.device("meta"), torch.inference_mode():
        assert len(patch(causal("phi3")[0]).patched) == 2


def test_t5_with_its_last_linear_in_float32():
    model, call = t5()
    exact = call(model)
    for name, module in model.half().named_modules():
        if name.endswith(".wo"):
            module.float()
    before = distance(call(model), exact)
    patch(model)
    with recorded_layers() as calls:
        assert distance(call(model), exact) <= 1.5 * before
    assert len(calls) == 2


LOOK_ALIKES = {
    "falcon_h1": {"mlp_multipliers": [0.5, 2.0], "mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8},
    "gemma3n_text": {
        "activation_sparsity_pattern": [0.9, 0.9],
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 64,
        "head_dim": 16,
    },
    "bitnet": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}


@pytest.mark.parametrize("family", LOOK_ALIKES)
def test_look_alikes_keep_their_output(family):
    model, _ = causal(family, **LOOK_ALIKES[family])
    expected, report = model(TOKENS, use_cache=False).logits, patch(model)
    assert report.patched == []
    assert family == "gpt_oss" or len(report.skipped) == 2  # Its experts are bare parameters, with no Linear.
    assert torch.equal(model(TOKENS, use_cache=False).logits, expected)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.p, self.q, self.act, self.out = nn.Linear(8, 16), nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8)
        self.scale, self.learned, self._body = 1.0, nn.Parameter(torch.ones(16)), body
        self.seen, self.config = [], types.SimpleNamespace(factor=1.0)
        self.register_buffer("mask", None)

    def forward(self, x):
        return self._body(self, x)


def swiglu(block, x):
    y = block.q(x) * block.act(block.p(x) * block.scale * block.config.factor * getattr(block, "later", 1))
    y = y * getattr(block.q, "multiplier", 1)
    return block.out(y if block.mask is None else y * block.mask)


def keeps_its_gate(block, x):
    block.gate = block.p(x)
    return block.out(block.act(block.gate) * block.q(x))


def watches_a_gradient(block, x):
    gate = block.p(x)
    gate.register_hook(torch.zeros_like)
    return block.out(block.act(gate) * block.q(x))


NOT_QUITE = {
    "clamp": lambda m, x: m.out(F.silu(m.p(x).clamp(max=1000)) * m.q(x)),
    "quick gelu": lambda m, x: m.out((g := m.p(x)) * torch.sigmoid(1.702 * g) * m.q(x)),
    "a parameter that starts at one": lambda m, x: m.out(m.act(m.p(x)) * m.q(x) * m.learned),
    "stopped gradient": lambda m, x: m.out(m.act(m.p(x)).detach() * m.q(x)),
    "branch on values": lambda m, x: m.out(m.act(g := m.p(x)) * m.q(x) * (1 if g.isfinite().all() else 0)),
    "residual": lambda m, x: swiglu(m, x) + x,
    "residual in place": lambda m, x: swiglu(m, x).add_(x),
    "another in training": lambda m, x: swiglu(m, x) * 2 if m.training else swiglu(m, x),
    "noise": lambda m, x: m.out(F.dropout(m.act(m.p(x)) * m.q(x), 0.5, m.training)),
    "another dtype": lambda m, x: (m.act(m.p(x)) * m.q(x)).half(),
    "side effect": keeps_its_gate,
    "tensor hook": watches_a_gradient,
    "the last tokens": lambda m, x: m.out((m.act(m.p(x)) * m.q(x))[:, -7700:]),
    "squeeze": lambda m, x: (m.act(m.p(x)) * m.q(x)).squeeze(0),
    "branch on the length": lambda m, x: swiglu(m, x) * 2 if x.shape[1] == 1 else swiglu(m, x),
    "branch on the size": lambda m, x: swiglu(m, x) * 2 if x.numel() // 8 > 16384 else swiglu(m, x),
    "branch on an int": lambda m, x: swiglu(m, x) * 2 if int(x.shape[1]) > 4096 else swiglu(m, x),
    "branch on a shift": lambda m, x: swiglu(m, x) * 2 if x.shape[1] >> 12 else swiglu(m, x),
    "another without gradients": lambda m, x: m.out(
        m.act(m.p(x)) * m.q(x) if torch.is_grad_enabled() else m.p(x) * m.act(m.q(x))
    ),
    "another if x is trained": lambda m, x: swiglu(m, x) * 2 if x.requires_grad else swiglu(m, x),
    "branch on a child's type": lambda m, x: swiglu(m, x) * 2 if type(m.act) is nn.SiLU else swiglu(m, x),
    "the same in training": lambda m, x: m.out(
        m.act(m.p(x)) * m.q(x) * (1 + (m.training and type(m.p) is nn.Linear))
    ),
    "appends": lambda m, x: m.seen.append(1) or swiglu(m, x),
    "no NaN": lambda m, x: m.out(m.act(m.p(x).nan_to_num()) * m.q(x)),
    "frozen down": lambda m, x: torch.no_grad()(m.out)(m.act(m.p(x)) * m.q(x)),
}


@pytest.mark.parametrize("case", NOT_QUITE)
def test_a_near_miss_is_skipped_with_a_reason(case):
    block = Block(NOT_QUITE[case])
    report = patch(block)
    assert (report.patched, [*report.skipped]) == ([], [""])
    assert report.skipped[""] in str(report)
    assert not hasattr(block, "gate")


@pytest.mark.parametrize(
    "model",
    [
        lambda: Block(swiglu),
        lambda: Block(lambda m, x: m.out((F.gelu(m.q(x).float()) * m.p(x)).to(x.dtype))),
        lambda: Block(lambda m, x: m.out((m.act(m.p(x)) * m.q(x)).view(*x.shape[:-1], -1))),
        lambda: nn.Sequential(nn.Linear(8, 32), nn.GLU(), nn.Dropout(), nn.Linear(16, 8)).eval(),
    ],
)
def test_names_do_not_matter(model):
    model, x = model(), torch.randn(5, 8)
    expected = model(x)
    assert patch(model).patched == [""]
    with recorded_layers() as calls:
        torch.testing.assert_close(model(x), expected)
    assert len(calls) == 1


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def offload(block, name):
    pytest.importorskip("accelerate").cpu_offload(getattr(block, name), "cpu")


def quantise(block, name):
    torch.ao.quantization.quantize_dynamic(block, {name}, inplace=True)


CHANGES = {
    "hook": lambda block, name: getattr(block, name).register_forward_hook(lambda _, __, out: out + 1),
    "pre-hook": lambda block, name: getattr(block, name).register_forward_pre_hook(
        lambda _, given: given[0] + 1
    ),
    "subclass": lambda block, name: setattr(getattr(block, name), "__class__", Doubled),
    "wrapped": lambda block, name: setattr(block, name, nn.Sequential(getattr(block, name), nn.Tanh())),
    "own forward": lambda block, name: setattr(
        getattr(block, name), "forward", Doubled(*getattr(block, name).weight.T.shape).forward
    ),
    "parametrised": lambda block, name: nn.utils.parametrize.register_parametrization(
        getattr(block, name), "weight", Halved()
    ),
    "sparse": lambda block, name: setattr(
        getattr(block, name), "weight", nn.Parameter(getattr(block, name).weight.detach().to_sparse_csr())
    ),
    "offloaded": offload,
    "quantised": quantise,
}


@pytest.mark.parametrize("name", ["p", "q", "out"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore")
def test_a_linear_that_changes_after_patching_is_never_bypassed(change, name):
    block, x = Block(swiglu), torch.randn(5, 8)
    patch(block)
    CHANGES[change](block, name)
    with recorded_layers() as calls:
        torch.testing.assert_close(block(x), swiglu(block, x))
    if name != "out":
        assert calls == []
        assert patch(block).patched == []


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "scale", 2.0),
        lambda block: setattr(block, "scale", torch.rand(16)),
        lambda block: setattr(block, "later", 2),
        lambda block: setattr(block.q, "multiplier", 2),
        lambda block: setattr(block, "mask", torch.rand(16)),
        lambda block: setattr(block.config, "factor", 0.5),
        lambda block: setattr(block, "act", nn.ReLU()),
        lambda block: block.act.register_forward_hook(lambda _, __, out: out + 1),
        lambda block: nn.modules.module.register_module_forward_hook(lambda m, _, out: out + (m is block.p)),
    ],
)
def test_other_changes_after_patching_are_seen(change):
    block, x = Block(swiglu), torch.randn(5, 8)
    assert patch(block).patched == [""]
    handle = change(block)
    try:
        assert torch.equal(block(x), swiglu(block, x))
    finally:
        if handle:
            handle.remove()


def test_a_new_layer_or_forward_is_seen(monkeypatch):
    model, block, x = nn.Sequential(nn.Linear(8, 32), nn.GLU()), Block(swiglu), torch.randn(5, 8)
    assert patch(nn.ModuleList([model, block])).patched == ["0", "1"]
    assert model.append(nn.Linear(16, 3))(x).shape == (5, 3)
    with recorded_layers() as calls:
        block(x=x)
        monkeypatch.setattr(Block, "forward", lambda _, x: x)
        assert block(x) is x
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [nn.Linear, nn.SiLU])
def test_a_forward_that_is_replaced_on_a_childs_class_is_seen(monkeypatch, kind):
    block, x, original = Block(swiglu), torch.randn(5, 8), kind.forward
    assert patch(block).patched == [""]
    monkeypatch.setattr(kind, "forward", functools.wraps(original)(lambda self, x: original(self, x) + 1))
    assert torch.equal(block(x), swiglu(block, x))
    assert patch(block).patched == []


def test_an_activation_whose_forward_has_no_name_can_be_saved(monkeypatch):
    monkeypatch.setattr(nn.SiLU, "forward", lambda _, x: F.silu(x))
    block, x = Block(swiglu), torch.randn(5, 8)
    assert patch(block).patched == [""]
    with recorded_layers() as calls:
        copy.deepcopy(block)(x)
        torch.testing.assert_close(pickle.loads(pickle.dumps(block))(x), swiglu(block, x))
    assert len(calls) == 1


def clamps_float16(block, x):
    y = block.act(block.p(x)) * block.q(x)
    return block.out(y.clamp(-0.01, 0.01) if y.dtype == torch.float16 else y)


# Each with the dtypes of x, the weights and autocast under which it is more than a GLU.
BY_DTYPE = {
    "casts back": (lambda m, x: swiglu(m, x).to(x.dtype), torch.float32, torch.float32, torch.bfloat16),
    "leaves autocast": (
        torch.autocast("cpu", enabled=False)(swiglu),
        torch.float32,
        torch.float32,
        torch.bfloat16,
    ),
    "clamps": (clamps_float16, torch.float16, torch.float16, None),
    "casts x": (lambda m, x: swiglu(m, x.to(m.p.weight.dtype)), torch.float32, torch.bfloat16, None),
}


@pytest.mark.parametrize("case", BY_DTYPE)
def test_what_depends_on_the_dtype_is_kept(case):
    body, of_x, of_weights, autocast = BY_DTYPE[case]
    block, x = Block(body).to(of_weights), torch.randn(5, 8, dtype=of_x)
    assert patch(block).patched == [""]
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        torch.testing.assert_close(block(x), body(block, x), rtol=0, atol=0)


@each_family
def test_every_family_is_fused_under_autocast(family):
    model, call = FAMILIES[family]()
    patch(model)
    with torch.autocast("cpu", torch.bfloat16), recorded_layers() as calls:
        call(model)
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore")
def test_patching_runs_nothing_of_the_model():
    x, seen = torch.randn(5, 8), []
    block = Block(lambda m, x: m.inner[0](swiglu(m, x)))
    block.inner, block.traced, block.lazy = (
        nn.ModuleList([nn.Tanh()]),
        torch.jit.trace(nn.Linear(8, 8), x),
        nn.LazyLinear(8),
    )
    block.inner[0].register_forward_pre_hook(lambda *_: seen.append(True))
    assert (patch(block).patched, seen) == ([], [])


@pytest.mark.filterwarnings("ignore")
def test_jit_trace():
    block, x = Block(swiglu), torch.randn(5, 8)
    patch(block)
    torch.testing.assert_close(torch.jit.trace(block, x)(2 * x), swiglu(block, 2 * x))


def test_only_modules_can_be_patched():
    with pytest.raises(TypeError, match=r"model is a dict; expected a torch\.nn\.Module"):
        patch({})
