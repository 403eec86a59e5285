"""Trains experts that are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import cutlass_glu


class Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and gets `received[r]` from it. Gradients go back the same way."""

    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.way_back = received, sent
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, *ctx.way_back), None, None


def parallel_moe(x, w, down, expert_ids, expert_weights):
    """`cutlass_glu.moe` of this rank's tokens, where rank r holds the r-th share of the experts.

    Every rank must call it, and run its backward, even one that has no tokens or is sent none.
    """
    ranks, top_k = dist.get_world_size(), expert_ids.shape[1]

    # Sorting the choices by expert also sorts them by rank.
    order = expert_ids.flatten().argsort(stable=True)
    counts = expert_ids.flatten().bincount(minlength=ranks * len(w)).view(ranks, len(w))
    dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
    sent, received = counts.sum(1).tolist(), incoming.sum(1).tolist()  # The CPU waits for these.
    rows = Exchange.apply(x[order // top_k], sent, received)

    # The rows arrive sorted by the rank that sent them, and `grouped_mlp` needs them sorted by expert.
    experts = torch.arange(len(w), device=x.device).repeat(ranks)
    by_expert = experts.repeat_interleave(incoming.flatten(), output_size=len(rows)).argsort(stable=True)
    offsets = incoming.sum(0).cumsum(0)
    outputs = cutlass_glu.grouped_mlp(rows[by_expert], w, None, down, offsets, layout="gate_first")

    outputs = Exchange.apply(outputs[by_expert.argsort()], received, sent)
    choices = outputs[order.argsort()].unflatten(0, expert_ids.shape)
    return (choices * expert_weights[..., None]).sum(1).to(outputs.dtype)


def train(device, dtype, tokens=512, width=128, expert_width=64, num_experts=16, top_k=2):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if num_experts % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {num_experts} experts evenly")

    def share(whole):
        return whole.detach().tensor_split(ranks)[rank].to(device, dtype, copy=True)

    # Each rank draws the whole model and batch, so that the losses do not depend on the number of ranks.
    torch.manual_seed(0)
    router = nn.Linear(width, num_experts, bias=False).to(device, dtype)
    experts = cutlass_glu.Experts(num_experts, width, expert_width)
    w, down = nn.Parameter(share(experts.gate_up_proj)), nn.Parameter(share(experts.down_proj))
    x = share(torch.randn(tokens, width)).requires_grad_()  # Like an earlier layer's output.
    target = x.detach().flip(1)

    optimizer = torch.optim.AdamW([router.weight, w, down], lr=3e-3)
    for _ in range(10):
        scores, expert_ids = router(x).topk(top_k)
        y = parallel_moe(x, w, down, expert_ids, scores.softmax(-1, dtype=torch.float32))
        loss = (y - target).float().square().sum() / (tokens * width)  # This rank's part of the mean.
        loss.backward()
        # An expert's gradient already holds every rank's tokens. The router's holds only this rank's.
        dist.all_reduce(router.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"loss {total.item():.5f}")


if __name__ == "__main__":
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        train("cuda", torch.bfloat16)
    else:
        dist.init_process_group("gloo")
        train("cpu", torch.float32)
    dist.barrier()  # Without this, a thread of gloo's may still hold a tensor as Python exits, and abort.
    dist.destroy_process_group()
