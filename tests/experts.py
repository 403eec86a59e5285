"""Random experts, their plain loop, and the accuracy that every backend owes it."""

import re
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from support import kernels_launched
from verdicts import expect_near_largest

from cutlass_glu import grouped_mlp, moe
from cutlass_glu._bench.reference import Judge, gated
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import groups
from cutlass_glu._engine.backend import current_backend, forced_kernel

WEIGHTS = ("w", "v", "down")


class Mixture(NamedTuple):
    """The tensors of `moe`, or with offsets those of `grouped_mlp`."""

    x: torch.Tensor
    w: torch.Tensor
    v: torch.Tensor | None
    down: torch.Tensor
    b: torch.Tensor | None = None
    c: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    expert_ids: torch.Tensor | None = None
    expert_weights: torch.Tensor | None = None
    offsets: torch.Tensor | None = None

    def given(self):
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def floats(self):
        return {name: tensor for name, tensor in self.given().items() if tensor.is_floating_point()}

    def changed(self, change, names=None):
        """`change` is applied to the named tensors that are given, or to all of floating point."""
        chosen = self.floats() if names is None else {n: t for n, t in self.given().items() if n in names}
        return self._replace(**{name: change(tensor) for name, tensor in chosen.items()})

    def trainable(self, names=None):
        return self.changed(lambda tensor: tensor.detach().requires_grad_(), names)

    def merged(self, layout):
        if layout is None:
            return self
        b = None if self.b is None else merge(self.b, self.c, layout)
        return self._replace(w=merge(self.w, self.v, layout), v=None, b=b, c=None)

    def in_groups(self, offsets):
        offsets = torch.as_tensor(offsets, device=self.x.device)
        return self._replace(expert_ids=None, expert_weights=None, offsets=offsets)

    def run(self, **options):
        return (moe if self.offsets is None else grouped_mlp)(**{"v": None, **self.given()}, **options)


def merge(gate, value, layout, dim=1):
    dim %= gate.dim()
    if layout == "interleaved":
        return torch.stack([gate, value], dim + 1).flatten(dim, dim + 1)
    return torch.cat([gate, value] if layout == "gate_first" else [value, gate], dim)


def by_k(weight):
    """The same weight, stored as [E, K, N]."""
    return weight.mT.contiguous().mT


def stored_for(purpose, given):
    """So that its GEMM is that pass's."""
    names = {Pass.EXPERT_UP_BY_K: ["w", "v"], Pass.EXPERT_DOWN_BY_K: ["down"], Pass.EXPERT_BRANCHES: ["down"]}
    return given.changed(by_k, names.get(purpose, []))


@contextmanager
def forced_in_both_passes(kernel):
    """The forcing is this thread's, so the backward must run here too."""
    with forced_kernel(kernel), torch.autograd.set_multithreading_enabled(False):
        yield


def mixture(
    device="cpu", dtype=torch.bfloat16, *, tokens=96, experts=4, top_k=2, k=64, n=48, h=56, bias=True
):
    """Outputs are of order one. A token may choose an expert twice."""

    def draw(*shape, fan_in=1):
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=max(fan_in, 1) ** -0.5)

    weights = draw(experts, n, k, fan_in=k), draw(experts, n, k, fan_in=k), draw(experts, h, n, fan_in=n)
    biases = (draw(experts, n), draw(experts, n), draw(experts, h)) if bias else (None, None, None)
    ids = torch.randint(max(experts, 1), (tokens, top_k), device=device)
    return Mixture(draw(tokens, k), *weights, *biases, ids, draw(tokens, top_k).float().softmax(-1))


def with_counts(counts, device="cpu", dtype=torch.bfloat16, *, top_k=1, **sizes):
    """Expert e has `counts[e]` pairs, in random places. Absent ones fill the last token."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = F.pad(ids, (0, -len(ids) % top_k), value=-1)
    ids = ids[torch.randperm(len(ids))].view(-1, top_k).to(device)
    drawn = mixture(device, dtype, tokens=len(ids), experts=len(counts), top_k=top_k, **sizes)
    return drawn._replace(expert_ids=ids)


def framed(tensor):
    """A window of NaN, which the kernels can read in place whatever its sizes."""
    if tensor.dim() == 3 and tensor.stride(-1) != 1:
        return framed(tensor.mT).mT
    *leading, rows, columns = tensor.shape
    frame = tensor.new_full((*leading, rows + 2, columns + 16 + -columns % 8), torch.nan)
    return frame[..., 1:-1, 8 : 8 + columns].copy_(tensor)


def with_absent_choices(device, dtype, k, h):
    """One token has no expert at all, and holds NaN."""
    given = with_counts([130, 0, 1, 259], device, dtype, top_k=3, k=k, n=2056, h=h)
    given.expert_ids[::7, 1], given.expert_ids[5] = 4, -1
    given.x[5] = torch.nan
    return given.changed(framed, ["x"])


def loop(given, activation="silu", after_gate=lambda y: y):
    """As a model would write it, in the dtype of x. It takes split weights, and shares no code with ours."""
    x, w, v, down, b, c, down_bias, ids, weights, offsets = given
    if offsets is not None:
        ids, start = torch.full((len(x), 1), -1), 0
        for expert, end in enumerate(offsets.tolist()):
            ids[start : max(start, end)], start = expert, max(start, end)
        weights = x.new_ones(ids.shape)
    rows, ids, weights = x.reshape(-1, x.shape[-1]), ids.cpu().flatten(), weights.reshape(-1, ids.shape[-1])
    out, top_k = rows.new_zeros(len(rows), down.shape[1]), weights.shape[1]
    # With no rows at all, an empty product gives each tensor a gradient of zero.
    for expert in sorted({*ids.tolist()} & {*range(len(w))}) or range(len(w))[:1]:
        pairs = (ids == expert).nonzero()[:, 0].to(x.device)
        own = [None if tensor is None else tensor[expert] for tensor in (w, b, v, c, down, down_bias)]
        chosen = rows[pairs // top_k]
        y = gated(activation, F.linear(chosen, *own[:2]), F.linear(chosen, *own[2:4]))
        terms = F.linear(after_gate(y), *own[4:]) * weights.flatten()[pairs, None]
        out.index_put_((pairs // top_k,), terms.to(out.dtype), accumulate=True)
    return out.view(*x.shape[:-1], -1)


def all_at_once(given, activation="silu"):
    """As `loop` for finite numbers, but the host never waits: every expert takes every token."""
    x, w, v, down, b, c, down_bias, ids, weights, offsets = given
    experts = torch.arange(len(w), device=x.device)[:, None]
    if offsets is None:
        shares = ((ids == experts[..., None]) * weights).sum(-1)
    else:
        shares = experts == (torch.arange(len(x), device=x.device) >= offsets.cummax(0)[0][:, None]).sum(0)

    def linear(rows, weight, bias):
        return rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)

    rows = x.expand(len(w), -1, -1)
    y = gated(activation, linear(rows, w, b), linear(rows, v, c))
    return (linear(y, down, down_bias) * shares[..., None]).sum(0)


def judge_of(given, activation="silu"):
    return Judge(loop(given.changed(torch.Tensor.double), activation), loop(given, activation))


def assert_right(out, given, activation="silu", judge=None):
    """Under `dual_gemm` the kernels must have run, and they may not trail eager at all."""
    judge = judge or judge_of(given, activation)
    assert (out.shape, out.dtype, out.is_contiguous()) == (judge.exact.shape, given.x.dtype, True)
    slack = 1 if current_backend() == "dual_gemm" else 2
    assert judge.is_within(out, slack), (judge.error(out), judge.eager_error)


def assert_close(out, given, activation="silu", least=0, oracle=loop):
    """For outputs too small for a stable norm. No step may cost more than a rounding of its largest value.

    That is taken to be at least `least`, since in a handful of outputs the terms may all have cancelled.
    """
    exact = oracle(given.changed(torch.Tensor.double), activation)
    assert (out.shape, out.dtype) == (exact.shape, given.x.dtype)
    expect_near_largest(out, exact, 3 * torch.finfo(out.dtype).eps, least)


def step(given, dout=None, function=None, **options):
    """The output, named `out`, and the gradient of each tensor of floating point."""
    leaves = given.trainable()
    out = function(leaves) if function else leaves.run(**options)
    dout = torch.linspace(-1, 1, out.numel()).view(out.shape) if dout is None else dout
    found = torch.autograd.grad(out, [*leaves.floats().values()], dout.to(out))
    return {"out": out.detach(), **dict(zip(leaves.floats(), found, strict=True))}


def assert_step_is_right(given, activation="silu", layouts=(None,), store=lambda stored: stored, **options):
    """Each result within twice the error of eager's. It returns the last layout's results."""
    dout = torch.randn(*given.x.shape[:-1], given.down.shape[1]).to(given.x)
    exact, eager = (
        step(tensors, dout, lambda leaves: loop(leaves, activation))
        for tensors in (given.changed(torch.Tensor.double), given)
    )
    for layout in layouts:
        results = step(store(given.merged(layout)), dout, activation=activation, layout=layout, **options)
        for name, result in results.items():
            partner = layout and {"w": "v", "b": "c"}.get(name)
            judge = Judge(
                *(merge(r[name], r[partner], layout) if partner else r[name] for r in (exact, eager))
            )
            assert (result.shape, result.dtype) == (judge.exact.shape, eager[name].dtype), name
            errors = name, layout, judge.error(result), judge.eager_error
            if name == "expert_weights" and result.numel() < 4096 and result.dtype != torch.float64:
                # Among so few, the largest error is a matter of chance.
                assert judge.error(result).relative <= 2 * judge.eager_error.relative, errors
            else:
                assert judge.is_within(result, 2), errors
    return results


def assert_step_is_close(results, given, dout, activation="silu", layout=None, oracle=loop):
    """As `assert_close`, for what `step` gave. Each result may cost a few roundings of its largest value."""
    exact = step(given.changed(torch.Tensor.double), dout, lambda leaves: oracle(leaves, activation))
    for name, result in results.items():
        partner = layout and {"w": "v", "b": "c"}.get(name)
        expected = merge(exact[name], exact[partner], layout) if partner else exact[name]
        expect_near_largest(result, expected, 4 * torch.finfo(given.x.dtype).eps, 2, name)


def free_buffers_of_nan(device):
    """The allocator hands these back, so a row that nothing writes would hold NaN."""
    sizes = [2**power for power in range(8, 23) for _ in range(3)]
    [torch.full((size,), torch.nan, dtype=torch.bfloat16, device=device) for size in sizes]


def require_expert_kernels():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the experts' kernels need Hopper")


def launches_of(function):
    function()
    names = [name for name in kernels_launched(function) if "Memset" not in name]
    assert all("cutlass_glu" in name for name in names), names
    ours = "dual_gemm_kernel|count_pairs|place_pairs|read_offsets|sum_choices|weigh_rows|add_dots|sum_rows|$"
    return [re.search(ours, name)[0] for name in names]


@contextmanager
def host_may_not_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def force_groups(monkeypatch, kind):
    """Wherever it can serve. Only a GPU would choose `Grouped` or `Gathered`."""

    def choose(layer, rows, trains, may_group):
        if kind is groups.Grouped:
            return kind if may_group and groups.fits_grouped(layer, rows) else groups.Loop
        return kind if len(layer.w) and not trains else groups.Loop

    monkeypatch.setattr(groups, "choose", choose)
    monkeypatch.setattr(groups, "_has_grouped_kernel", lambda x: x.dtype == torch.bfloat16)  # As on Hopper.
