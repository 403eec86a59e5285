"""A small Llama learns real text as it does with eager PyTorch."""

from pydoc_data.topics import topics

import pytest
import torch

from cutlass_glu import gated_mlp

transformers = pytest.importorskip("transformers")

# Python's own manual, a byte to a token.
TEXT = torch.tensor([*"".join(topics.values()).encode()])


def losses(device, steps, width, batch, recompute=None):
    """With `recompute` None, the model is left as it is."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    for layer in model.model.layers if recompute is not None else ():
        weights = [linear.weight for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj)]
        layer.mlp.forward = lambda x, weights=weights: gated_mlp(x, *weights, recompute=recompute)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)

    curve = []
    for starts in torch.randint(len(TEXT) - width, (steps, batch)):
        tokens = TEXT[starts[:, None] + torch.arange(width)].to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        curve.append(loss.detach())
    return torch.stack(curve).cpu()


@pytest.mark.parametrize(
    ("where", "name", "sizes"),
    [("cpu", "auto", (40, 32, 4)), pytest.param("cuda", "dual_gemm", (300, 256, 16), marks=pytest.mark.gpu)],
)
def test_the_loss_follows_eagers(monkeypatch, where, name, sizes):
    monkeypatch.setenv("CUTLASS_GLU_BACKEND", name)
    eager = losses(where, *sizes)
    print(f"eager: from {eager[0]:.4f} to {eager[-10:].mean():.4f}")
    assert eager[-10:].mean() < eager[0] - 0.5
    for recompute in (False, True):
        ours = losses(where, *sizes, recompute)
        # Two correct runs drift apart, since each rounds in its own way. A batch shows that more than ten do.
        gap = (ours.view(-1, 10).mean(1) / eager.view(-1, 10).mean(1) - 1).abs().max()
        print(f"{recompute=}: to {ours[-10:].mean():.4f}, and at most {gap:.2%} from eager")
        assert gap < 0.01
