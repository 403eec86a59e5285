"""The kinds of drawn case. Each is drawn so that chance alone does not break its bound."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from draws import Case, size
from elementwise_checks import expect_rounded_once, pass_case, step_case, widened, without_down
from experts import WEIGHTS, all_at_once, assert_close, assert_step_is_close, by_k, framed, mixture
from float8_cases import float8_case
from float8_layers import E4M3, FORMS, ours
from guard_bands import Bands
from launches import pass_of, runs_here, takes_low_rank
from support import (
    ACTIVATIONS,
    DENSE_PASSES,
    EXPERT_GRADIENT_PASSES,
    EXPERT_PASSES,
    HALVES,
    KERNELS,
    LAYOUTS,
    VIEWS,
    kernels_for,
    mlp,
)
from tf32_checks import tf32_case
from verdicts import expect_near_largest

from cutlass_glu import Float8Weight, glu, grouped_mlp
from cutlass_glu._bench.reference import eager_mlp, merged_mlp
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.library import describe_gpu, native

SMOOTH = [name for name in ACTIVATIONS if name != "relu"]  # A rounding can flip relu's slope.
FEW = 16  # Fewer results than this may all have cancelled, while their terms' roundings have not.
WIDEST_PASSED_ON = 2048


@cache
def _kernels(purposes, family):
    return [kernel for kernel in kernels_for(*purposes, family=family) if runs_here(kernel)]


class Setting(NamedTuple):
    draw: random.Random
    device: str
    bands: Bands
    source: Case | None  # Its output is this case's x.
    is_linked: bool  # This case's output is the next one's x, or its x comes from a call that passes it on.

    def chance(self, probability):
        return self.draw.random() < probability

    def rarely(self, probability):
        """For sizes that a CPU would take long over."""
        return self.chance(probability) and self.device != "cpu"

    def size(self, limit):
        return size(self.draw, min(limit, 40) if self.device == "cpu" else limit)

    def kernel(self, *purposes, family="half"):
        kernels = _kernels(purposes, family) if self.device == "cuda" else []
        return self.draw.choice(kernels) if kernels else None

    def sizes(self):
        """M, K and N. Now and then each block has several tiles."""
        draw = self.draw
        if self.rarely(0.02) and not self.is_linked:
            m, k, n = draw.randint(1800, 3000), size(draw, 200), draw.randint(1800, 3000)
        else:
            limits = (3000, 1100, 3000) if self.chance(0.1) else (600, 600, 600)
            m, k, n = map(self.size, limits)
        return (len(self.source.x), self.source.width, n) if self.source else (m, k, n)

    def width(self, drawn):
        """An output with aligned rows is read in place, so no kernel of torch's comes between two of ours."""
        return drawn + -drawn % 8 if self.is_linked else drawn

    def dtype(self, on_cpu=None):
        """The fallback rounds more often than the bounds of some kernels allow."""
        if self.source:
            return self.source.x.dtype
        return on_cpu if on_cpu and self.device == "cpu" else self.draw.choice(HALVES)

    def activation(self, choices=ACTIVATIONS):
        """With any other, each link of a chain would square the size of its x."""
        return "sigmoid" if self.is_linked else self.draw.choice(choices)

    def guarded(self, tensors, matrices=()):
        given = tensors.given()
        vectors = [name for name in ("b", "c", "down_bias", "expert_weights") if name in given]
        return tensors._replace(
            **{name: self.bands.around(given[name]) for name in vectors},
            **{name: framed(given[name]) for name in matrices if name in given},
        )


def _parts_of_k(kernel):
    return int(kernel[-1]) if kernel and "cluster" in kernel else 1


def _fitting(at, *purposes):
    """A kernel, and an M, K and N that it takes."""
    while True:
        kernel, (m, k, n) = at.kernel(*purposes), at.sizes()
        k += 0 if at.source else 64 * (_parts_of_k(kernel) - 1)
        if (
            not kernel
            or native.decide(pass_of(kernel), (m, n, k, 0), describe_gpu(0), KERNELS.index(kernel)).plan
        ):
            return kernel, m, k, n


def one_pass(at):
    draw = at.draw
    kernel, m, k, n = (None, *at.sizes()) if at.chance(0.04) else _fitting(at, *DENSE_PASSES)
    purpose = pass_of(kernel) if kernel else None
    rank = size(draw, 150) if kernel and takes_low_rank(kernel) and at.chance(0.3) else 0
    # Over a longer K, the error of a sum could pass the margin around relu's step.
    activation = draw.choice(SMOOTH if purpose is Pass.RECOMPUTE and k + rank > 256 else ACTIVATIONS)
    options = activation, draw.choice(LAYOUTS), at.chance(0.5), draw.choices([8, 8, 8, 1, 2, 4], k=3), rank
    case = pass_case(purpose, m, k, n, at.dtype(torch.float32), *options, device=at.device)
    return case._replace(kernel=kernel)


def _forward(at, tensors, kernel, expect):
    activation, layout = at.activation(), at.draw.choice(LAYOUTS)
    stored = at.guarded(merged_mlp(tensors, layout), ["x", *WEIGHTS])
    return Case(
        stored.x,
        lambda x: {"out": ours(stored._replace(x=x), activation=activation, layout=layout)},
        lambda x, results: expect(results["out"], eager_mlp(widened(tensors._replace(x=x)), activation)),
        kernel,
        width=len(tensors.w if tensors.down is None else tensors.down),
    )


def forward_of_glu(at):
    kernel, m, k, n = _fitting(at, Pass.FORWARD)
    tensors = without_down(m, k, at.width(n), at.device, at.dtype(torch.float32), at.chance(0.5))
    return _forward(at, tensors, kernel, expect_rounded_once)


def forward_of_mlp(at):
    """With the bound of a layer of experts."""
    kernel, (m, k, h), dtype = at.kernel(Pass.LINEAR), at.sizes(), at.dtype()
    m = m if at.source or at.chance(0.3) else at.size(64)
    n, h = at.size(600), at.width(h)
    n = 64 * _parts_of_k(kernel) + n - n % 8 if kernel else n
    tensors = without_down(m, k, n, at.device, dtype, at.chance(0.5))
    tensors = tensors._replace(
        down=tensors.x.new_empty(h, n).normal_(std=0.5 / n**0.5),
        down_bias=tensors.x.new_empty(h).normal_() if at.chance(0.5) else None,
    )
    return _forward(
        at, tensors, kernel, partial(expect_near_largest, share=3 * torch.finfo(dtype).eps, least=1)
    )


def step_with_any_strides(at):
    draw = at.draw
    m, k, n = (at.size(600) for _ in range(3))
    bias, down, recompute = (at.chance(0.5) for _ in range(3))
    k = min(k, n) if down and n < FEW else k  # Or `dout @ down` would be far from order one.
    tensors, views = mlp(m, k, n, at.device, at.dtype(), bias, down), draw.choices([torch.clone, *VIEWS], k=8)
    return step_case(tensors, draw.choice(SMOOTH), draw.choice(LAYOUTS), recompute, views, at.bands)


def _routed(at):
    draw, dtype = at.draw, at.dtype()
    tokens = len(at.source.x) if at.source else at.size(draw.choice([16, 700]))
    k, h = at.source.width if at.source else at.size(330), at.width(at.size(330))
    n = 2048 + size(draw, 100) if at.rarely(0.1 if tokens > 128 else 0.02) else at.size(300)
    # The oracle gives every token to every expert.
    most = min(1024, 300_000 // (n * max(k, h)), 1_000_000 // (tokens * max(n, k, h)))
    experts = at.size(max(2, most))
    top_k = draw.choice([1, 2, 3, 4, 8, 9, 35] if tokens * max(n, experts) < 20_000 else [1, 2, 3])
    given = mixture(at.device, dtype, tokens=tokens, experts=experts, top_k=top_k, k=k, n=n, h=h)
    given = given._replace(**{name: None for name in ("b", "down_bias") if at.chance(0.4)})
    given = given._replace(c=None) if given.b is None else given
    given.down.div_(2)

    # Uneven, and the ids -1 and E are absent.
    absent, index = at.chance(0.5), draw.choice([torch.int32, torch.int64])
    ranks = torch.rand_like(given.expert_weights).pow_(draw.choice([1, 1, 3, 20])).mul_(experts + 2 * absent)
    ids = (
        ranks.to(index)
        .add_(absent + draw.randrange(experts))
        .remainder_(experts + 2 * absent)
        .sub_(int(absent))
    )
    if at.chance(0.3):
        return given.in_groups((ids[:, :1] <= torch.arange(experts, device=at.device)).sum(0, dtype=index))
    weights = given.expert_weights.to(draw.choice([dtype, torch.float32]))
    return given._replace(expert_ids=ids, expert_weights=weights)


def _stored(at, given, kernel):
    """In an order for which the kernel runs; and the layout."""
    up, down, layout = at.chance(0.5), at.chance(0.5), at.draw.choice(LAYOUTS)
    purpose = pass_of(kernel) if kernel else None
    if purpose in (Pass.EXPERT_UP, Pass.EXPERT_UP_BY_K):
        up = purpose.is_by_k
        layout = None if up and given.w.shape[1] % 8 else layout  # Its second half would need a copy.
    elif purpose in (Pass.EXPERT_DOWN, Pass.EXPERT_DOWN_BY_K):
        down = purpose.is_by_k
    elif purpose in (Pass.EXPERT_BRANCHES, Pass.EXPERT_BRANCHES_BY_K):
        down = not purpose.is_by_k
    stored = given.merged(layout).changed(by_k, ["w", "v"] * up + ["down"] * down)
    return at.guarded(stored, ["x", *WEIGHTS]), layout


def _routed_case(given, run, check, kernel):
    per_token = () if given.expert_ids is None else (given.expert_ids,)
    return Case(given.x, run, check, kernel, per_token, given.offsets, given.down.shape[1])


def forward_of_experts(at):
    given, activation = _routed(at), at.activation()
    kernel = at.kernel(*EXPERT_PASSES) if at.chance(0.7) else None
    stored, layout = _stored(at, given, kernel)

    def run(x):
        return {"out": stored._replace(x=x).run(activation=activation, layout=layout)}

    def check(x, results):
        assert_close(results["out"], given._replace(x=x), activation, least=1, oracle=all_at_once)

    return _routed_case(stored, run, check, kernel)


def step_of_experts(at):
    """With a random choice of frozen inputs."""
    given, activation = _routed(at), at.activation(SMOOTH)
    kernel, recompute = at.kernel(*EXPERT_PASSES, *EXPERT_GRADIENT_PASSES), at.chance(0.5)
    stored, layout = _stored(at, given, kernel)
    names = [name for name in stored.floats() if at.chance(0.7)] or ["x"]
    tokens, (h, n) = len(given.x), given.down.shape[1:]
    # Where a gradient has few elements, its sums are kept of order one.
    terms = max(1, h * (tokens < FEW), tokens * h / n * (n < FEW), tokens * (h < FEW))
    dout = framed(given.x.new_empty(tokens, h).normal_(std=terms**-0.5))

    def run(x):
        leaves = stored._replace(x=x).trainable(names)
        out = leaves.run(activation=activation, layout=layout, recompute=recompute)
        found = torch.autograd.grad(out, [getattr(leaves, name) for name in names], dout)
        return {"out": out.detach(), **dict(zip(names, found, strict=True))}

    def check(x, results):
        assert_step_is_close(results, given._replace(x=x), dout, activation, layout, oracle=all_at_once)

    return _routed_case(stored, run, check, kernel)


@cache
def _identity(dtype, device):
    eye = torch.eye(WIDEST_PASSED_ON, device=device)
    return eye.to(dtype), torch.zeros_like(eye).to(dtype)


def _after_passing_on(at, case, dtype, is_routed=False):
    """Its x comes from a call with weights of `dtype` that changes nothing, and so is still without loss."""
    (m, k), leading = case.x.shape, (None,) * is_routed
    if not at.is_linked or k > WIDEST_PASSED_ON:
        return case
    eye, zero = (matrix[:k, :k][leading] for matrix in _identity(dtype, at.device))
    if dtype is E4M3:
        scale = torch.ones((1,) * eye.dim(), device=at.device)
        eye, zero = Float8Weight(eye, scale), Float8Weight(zero, scale)
    options = {"b": case.x.new_zeros(k)[leading], "c": case.x.new_ones(k)[leading], "activation": "none"}
    rest = (eye, torch.full((1,), m, device=at.device)) if is_routed else ()
    pass_on = partial(grouped_mlp if is_routed else glu, **options)
    return case._replace(run=lambda x: case.run(pass_on(x, eye, zero, *rest)), is_passed_on=True)


def in_float8(at, purposes):
    draw, purpose = at.draw, at.draw.choice(purposes)
    kernel, (m, k, n) = at.kernel(purpose, family="float8"), at.sizes()
    is_routed = purpose in EXPERT_PASSES
    k = min(k, 700) if is_routed else k
    experts = size(draw, 2 if max(m, k) * max(n, k) > 200_000 else 12)
    if kernel and purpose is Pass.FORWARD and n >= 64 and m * n < 300_000 and at.chance(0.3):
        k = size(draw, 5000)
    # The tensor cores' sums lose bits along K, and the experts' rows are rounded.
    n = max(n, FEW) if is_routed or k > 256 else n
    k = 128 * (_parts_of_k(kernel) - 1) + at.width(k)
    form = draw.choice(FORMS[:2] if kernel and "pingpong" in kernel else [*FORMS, "block"])
    n = n + -n % 128 if form == "block" and at.chance(0.4) else n
    drawn = float8_case(
        kernel, m, k, n, at.dtype(torch.float16), form, draw.choice(LAYOUTS), draw.choice(ACTIVATIONS),
        bias=at.chance(0.5), is_mixed=at.chance(0.5), experts=experts, top_k=draw.randint(0, 4),
        device=at.device, purpose=purpose,
    )  # fmt: skip
    given = at.guarded(drawn.given)

    def run(x):
        return {"out": ours(given._replace(x=x), activation=drawn.activation, layout=drawn.layout)}

    def check(_, results):
        drawn.check(results["out"])

    case = _routed_case(given, run, check, kernel) if is_routed else Case(given.x, run, check, kernel)
    return _after_passing_on(at, case._replace(width=0), E4M3, is_routed)


def in_tf32(at):
    kernel, (m, k, n) = at.kernel(*DENSE_PASSES, family="tf32"), at.sizes()
    saves = pass_of(kernel) is Pass.SAVE if kernel else at.chance(0.5)
    options = at.draw.choice(ACTIVATIONS), at.draw.choice(LAYOUTS), at.chance(0.5), saves
    case = tf32_case(m, at.width(min(k, 600)), n, *options, at.device, at.bands.around)
    return _after_passing_on(at, case._replace(kernel=kernel), torch.float32)


class Kind(NamedTuple):
    draw: Callable[[Setting], Case]
    percent: int  # Of all cases.
    needs_hopper: bool = True
    chains: bool = True
    backend: str = "dual_gemm"


KINDS = {
    "pass": Kind(one_pass, 30, needs_hopper=False, chains=False),
    "glu": Kind(forward_of_glu, 25, needs_hopper=False),
    "mlp": Kind(forward_of_mlp, 10, needs_hopper=False),
    "step": Kind(step_with_any_strides, 3, needs_hopper=False, chains=False),
    "fallback_step": Kind(step_with_any_strides, 2, needs_hopper=False, chains=False, backend="fallback"),
    "experts": Kind(forward_of_experts, 8),
    "experts_step": Kind(step_of_experts, 4),
    "float8": Kind(partial(in_float8, purposes=(Pass.FORWARD, Pass.LINEAR)), 7),
    "float8_experts": Kind(partial(in_float8, purposes=(Pass.EXPERT_UP, Pass.EXPERT_DOWN)), 3),
    "tf32": Kind(in_tf32, 8),
}
