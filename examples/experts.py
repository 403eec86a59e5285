"""Runs a mixture of experts in three ways, and checks each against float64:  python examples/experts.py"""

import torch
import torch.nn.functional as F
from torch import nn

import cutlass_glu


class MixtureOfExperts(nn.Module):
    def __init__(self, width, expert_width, num_experts, top_k):
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(width, num_experts, bias=False)
        self.experts = cutlass_glu.Experts(num_experts, width, expert_width)

    def route(self, x):
        scores, expert_ids = self.router(x).topk(self.top_k)
        return expert_ids, scores.softmax(-1, dtype=torch.float32)

    def forward(self, x):
        return self.experts(x, *self.route(x))


def by_a_loop(x, w, down, expert_ids, expert_weights):
    """The reference: one expert at a time, in float64."""
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w)):
        tokens, choices = (expert_ids == expert).nonzero(as_tuple=True)
        gate, value = F.linear(x[tokens].double(), w[expert].double()).chunk(2, dim=-1)
        outputs = F.linear(F.silu(gate) * value, down[expert].double())
        out.index_add_(0, tokens, outputs * expert_weights[tokens, choices, None])
    return out


def by_sorted_rows(x, w, down, expert_ids, expert_weights):
    """`grouped_mlp` takes rows that are sorted by expert, and leaves the weighted sum to its caller."""
    sorted_ids, order = expert_ids.flatten().sort()
    offsets = torch.searchsorted(sorted_ids, torch.arange(len(w), device=x.device), right=True)
    rows = cutlass_glu.grouped_mlp(
        x[order // expert_ids.shape[1]], w, None, down, offsets, layout="gate_first"
    )
    return (rows[order.argsort()].view(*expert_ids.shape, -1) * expert_weights[..., None]).sum(1)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = MixtureOfExperts(256, 128, num_experts=16, top_k=4).to(device, torch.bfloat16)
x = torch.randn(200, 256, device=device, dtype=torch.bfloat16)
w, down = layer.experts.gate_up_proj, layer.experts.down_proj

with torch.no_grad():
    print(cutlass_glu.explain(x.repeat(layer.top_k, 1), w, layout="gate_first"))
    routing = layer.route(x)
    exact = by_a_loop(x, w, down, *routing)
    results = {
        "Experts": layer(x),
        "moe": cutlass_glu.moe(x, w, None, down, *routing, layout="gate_first"),
        "grouped_mlp": by_sorted_rows(x, w, down, *routing),
    }
    for name, y in results.items():
        print(f"{name}: relative error {(y - exact).norm() / exact.norm():.4f}")
