"""Each GEMM of a case for which the planner chooses a kernel, with a call that runs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import backend, gated_mlp, glu
from .._codegen.tiles import Format, Pass
from .._engine import passes
from .._engine.backend import current_backend
from .._engine.padding import ALIGNMENT
from .._spec.layer import Layer
from .measure import trial_of
from .quantising import quantise_weight
from .reference import Mlp, random_mlp
from .suites import Case
from .timing import Contender, sets_to_exceed_cache

_MOST_DECODED = 128  # With more tokens, a 16-bit down projection is surely cuBLAS's.


class Problem(NamedTuple):
    """As the planner sees it. scripts/fit_planner.py reads these in order."""

    m: int
    n: int
    k: int
    experts: int
    format: Format
    feeds_float8: bool
    purpose: Pass


@dataclass(frozen=True)
class Gemm:
    problem: Problem
    run: (
        Contender  # On the current backend. A down projection, or a GEMM of experts, runs in its whole layer.
    )
    rotation: int


def _problem(case: Case, purpose: Pass) -> Problem:
    n, k = (case.k, case.n) if purpose in (Pass.LINEAR, Pass.EXPERT_DOWN) else (case.n, case.k)
    form = Format.TF32 if case.tf32 else Format.HALF
    form = Format[f"FLOAT8_{case.float8.upper()}"] if case.float8 else form
    feeds_float8 = bool(case.float8) and purpose is Pass.EXPERT_UP
    return Problem(case.rows(), n, k, case.experts, form, feeds_float8, purpose)


def _mlps(case: Case, dtype: torch.dtype) -> list[Mlp]:
    size = 3 * case.k * case.n * (1 if case.float8 else dtype.itemsize) + case.m * case.n * dtype.itemsize
    count = max(2, sets_to_exceed_cache(size, torch.device("cuda")))
    return [
        random_mlp(case.m, case.k, case.n, bias=case.bias, dtype=dtype, device="cuda") for _ in range(count)
    ]


def _down_projection(case: Case, dtype: torch.dtype) -> Gemm:
    def arguments(mlp: Mlp) -> dict[str, Any]:
        narrow = {
            name: quantise_weight(getattr(mlp, name), case.float8)
            for name in ("w", "v", "down")
            if case.float8
        }
        return mlp._asdict() | narrow

    def run(i: int) -> object:
        if case.float8 or current_backend() != "fallback":
            return gated_mlp(**mlps[i], activation=case.activation)
        *layer, down, down_bias = mlps[i].values()
        with backend("dual_gemm"):  # Only the GEMM in question is to differ.
            return F.linear(glu(*layer, activation=case.activation), down, down_bias)

    mlps = [*map(arguments, _mlps(case, dtype))]
    return Gemm(_problem(case, Pass.LINEAR), run, len(mlps))


def _training_passes(case: Case, dtype: torch.dtype) -> Iterator[Gemm]:
    def layer(i: int) -> Layer:
        return Layer(*mlps[i].layer(), activation=case.activation, backend=current_backend())

    def save(i: int) -> Any:
        return passes.forward(layer(i), current_backend(), saves=True)

    def recompute(i: int) -> object:
        return passes.branch_gradients(saved[i][0], (), layer(i), case.n, wanted)

    def down(i: int) -> object:
        kept = layer(i)._replace(down=mlps[i].down)
        return passes.branch_gradients(kept.x, saved[i][1:], kept, case.n, wanted)

    mlps, wanted = _mlps(case, dtype), (True, True, True, False, False)  # The three matrices, and no sums.
    saved = [*map(save, range(len(mlps)))]  # y stands in for dy, and x for dout.
    for purpose, run in ((Pass.SAVE, save), (Pass.RECOMPUTE, recompute), (Pass.DOWN, down)):
        yield Gemm(_problem(case, purpose), run, len(mlps))


def gemms_of(case: Case, dtype: torch.dtype) -> Iterator[Gemm]:
    """Those of the experts' backward have one kernel each, and are left out."""
    if case.training and not case.experts:
        yield from _training_passes(case, dtype)
        return
    trial = trial_of(case, dtype, "cuda")
    for purpose in (Pass.EXPERT_UP, Pass.EXPERT_DOWN) if case.experts else (Pass.FORWARD,):
        yield Gemm(_problem(case, purpose), trial.ours, trial.rotation)
    may_decode = case.m <= _MOST_DECODED and case.n % ALIGNMENT == 0
    if not (case.experts or case.tf32) and (case.float8 or may_decode):
        yield _down_projection(case, dtype)
