"""A call that puts one float8 kernel to work, and whose result is known element by element."""

from typing import Any, NamedTuple

import torch
from experts import WEIGHTS, Mixture, all_at_once, framed, mixture
from float8_layers import (
    E4M3,
    framed_in_nan,
    in_layout,
    ours,
    passing_x_on,
    plainly,
    without_loss,
)
from launches import pass_of
from support import mlp
from verdicts import expect_within

from cutlass_glu import Float8Weight
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel


class Float8Case(NamedTuple):
    kernel: str
    given: Any
    exact: Any
    activation: str
    layout: str | None
    rounds_y: bool

    def run(self):
        with forced_kernel(self.kernel):
            return ours(self.given, activation=self.activation, layout=self.layout)

    def check(self, out):
        """Element by element, since x loses nothing. That suits any size, and finds a misplaced scale."""
        oracle = all_at_once if isinstance(self.exact, Mixture) else plainly
        expected = oracle(self.exact._replace(x=self.given.x.double()), self.activation)
        sizes = expected.abs()
        bound = (0.12 if self.rounds_y else 0.01) * sizes.amax(-1, keepdim=True).clamp_min(1)
        expect_within(out, expected, bound.add(sizes, alpha=torch.finfo(out.dtype).eps))


def float8_case(
    kernel, m, k, n, dtype=torch.bfloat16, form="row", layout=None, activation="silu", *,
    bias=True, is_mixed=False, experts=5, top_k=3, device="cuda", purpose=None,
):  # fmt: skip
    """The sizes are those of the kernel's own GEMM. With a `top_k` of 0, experts' rows come sorted.

    The layer's other GEMM is in 16 bits if it `is_mixed`, and a dense layer then ends with the gate.
    Without a kernel, `purpose` says which GEMM is meant.
    """
    purpose = pass_of(kernel) if kernel else purpose
    is_down = purpose in (Pass.LINEAR, Pass.EXPERT_DOWN)
    n, h = (k, n) if is_down else (n, 72)
    if purpose in (Pass.FORWARD, Pass.LINEAR):
        tensors = mlp(m, k, n, device, dtype, bias, down=False)
        down = torch.randn(h, n + 1, device=device).to(dtype)
        if is_down or not is_mixed:
            tensors = tensors._replace(
                down=down[:, 1:] / n**0.5, down_bias=down[:, 0].contiguous() if bias else None
            )
    else:
        tensors = mixture(
            device, dtype, tokens=m, experts=experts, top_k=max(top_k, 1), k=k, n=n, h=h, bias=bias
        )
        ids = (
            torch.rand_like(tensors.expert_weights) ** 3 * (experts + 1)
        ).long()  # Uneven, and some absent.
        tensors = tensors._replace(expert_ids=ids)
        if top_k == 0:
            tensors = tensors.in_groups((ids <= torch.arange(experts, device=device)).sum(0))
    tensors = tensors._replace(x=without_loss(tensors.x))
    if is_down:
        with torch.device(device):  # A copy from the host would make it wait.
            tensors, activation = passing_x_on(tensors), "none"
    # Scales of [2, 1] could be for blocks or for branches.
    if (form == "block" and n % 128) or (form != "row" and n == 128 and k <= 128):
        layout = None
    given, exact = in_layout(tensors, form, layout, WEIGHTS[2:] if is_down else WEIGHTS[: 3 - is_mixed])
    if is_down and not is_mixed and not layout:  # Ones and zeros lose nothing in float8.
        one = torch.ones((1,) * given.w.dim(), device=device)
        given = given._replace(**{name: Float8Weight(getattr(given, name).to(E4M3), one) for name in "wv"})
    weights = {name: framed_in_nan(getattr(given, name)) for name in WEIGHTS}
    given = given._replace(x=framed(given.x), **weights)
    return Float8Case(kernel, given, exact, activation, layout, not is_down and not is_mixed)
