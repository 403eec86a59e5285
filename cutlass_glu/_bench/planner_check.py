"""Times the planner's choice against every other kernel, and `auto` against the fallback."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from .. import backend
from .._engine.backend import PLANNER_CHOICE, forced_kernel
from .._engine.library import describe_gpu, native
from .measure import allowing_tf32
from .planner_gemms import Gemm, Problem, gemms_of
from .report import markdown
from .suites import Case
from .timing import WINDOW_MS, Contender, race, waiting_for_gpu

_HOPELESS = 2.0  # A kernel whose estimate is this many times the lowest is not timed.
_SUSPICIOUS = 1.03
# A longer GEMM with many tokens meets the power limit, which short windows hide. A tile that loads more can
# then lose a third of its speed.
_LONG_MICROSECONDS, _MANY_TOKENS, _LONG_RUNNERS = 40, 128, 6


@dataclass(frozen=True)
class Verdict:
    case: Case
    chosen: str
    best: str
    over_best: float  # The time of the planner's choice over that of the fastest kernel.
    over_fallback: float  # The time of `auto` over that of the fallback.
    microseconds: dict[str, float]  # Each kernel that was timed, and the fallback.
    estimates: dict[str, float]
    problem: Problem


def _decide(problem: Problem, kernel: int) -> "native.Decision":
    device = describe_gpu(torch.cuda.current_device())
    if isinstance(device, str):
        raise RuntimeError(device)
    m, n, k, experts, form, feeds_float8, purpose = problem
    return native.decide(
        purpose, (m, n, k, 0), device, kernel, True, experts=experts, format=form, feeds_float8=feeds_float8
    )


def _estimates(problem: Problem) -> dict[str, float]:
    indices = [index for index, purpose in enumerate(native.KERNEL_PASSES) if purpose == problem.purpose]
    return {plan.kernel: plan.microseconds for index in indices if (plan := _decide(problem, index).plan)}


def _check_gemm(case: Case, gemm: Gemm, rounds: int) -> Verdict:
    def under(setting: Callable[[], AbstractContextManager[None]]) -> Contender:
        def run(i: int) -> None:
            with setting():
                gemm.run(i)

        return run

    decision, estimates = _decide(gemm.problem, PLANNER_CHOICE), _estimates(gemm.problem)
    if decision.plan is None:
        raise RuntimeError("the build has no kernel for this GPU")
    chosen = decision.plan.kernel
    automatic = chosen if decision.takes_kernel else "fallback"
    kernels = [name for name, estimate in estimates.items() if estimate <= _HOPELESS * estimates[chosen]]
    is_long = estimates[chosen] > _LONG_MICROSECONDS and gemm.problem.m >= _MANY_TOKENS
    if is_long:
        kernels = [*{chosen, *sorted(kernels, key=estimates.__getitem__)[:_LONG_RUNNERS]}]
    contenders = {"fallback": under(partial(backend, "fallback"))}
    launched = waiting_for_gpu(contenders, "cuda") if case.experts else []
    contenders |= {name: under(partial(forced_kernel, name)) for name in kernels}

    times = race(contenders, gemm.rotation, "cuda", 3, WINDOW_MS if is_long else 1, launched=launched)
    kernels.sort(key=times.__getitem__)
    if times[chosen] > _SUSPICIOUS * times[kernels[0]] or times[automatic] > times["fallback"]:
        kernels = [*kernels[:2], chosen]
        finalists = {name: contenders[name] for name in (*kernels, "fallback")}
        times |= race(finalists, gemm.rotation, "cuda", rounds, launched=launched)
    best = min(kernels, key=times.__getitem__)
    over_best, over_fallback = times[chosen] / times[best], times[automatic] / times["fallback"]
    return Verdict(case, chosen, best, over_best, over_fallback, times, estimates, gemm.problem)


def check_planner(case: Case, dtype: torch.dtype, rounds: int) -> list[Verdict]:
    """One for each of the layer's GEMMs."""
    with allowing_tf32() if case.tf32 else nullcontext():
        return [_check_gemm(case, gemm, rounds) for gemm in gemms_of(case, dtype)]


def summary(verdicts: Sequence[Verdict]) -> str:
    """For dense layers or for experts, but not both."""

    def spread(label: str, ratios: list[float]) -> list[str]:
        return [label, f"{statistics.median(ratios):.3f}", f"{max(ratios):.3f}"]

    totals = [
        spread("planner's choice / best kernel", [verdict.over_best for verdict in verdicts]),
        spread("auto / fallback", [verdict.over_fallback for verdict in verdicts]),
    ]
    misses = [
        [*map(str, miss.case.sizes().values()), miss.chosen, miss.best, f"{miss.over_best:.3f}"]
        for miss in sorted(verdicts, key=lambda verdict: -verdict.over_best)[:5]
    ]
    return (
        markdown([f"time, over {len(verdicts)} GEMMs", "median", "worst"], totals)
        + "\n\n"
        + markdown([*verdicts[0].case.sizes(), "chosen", "best", "chosen / best"], misses)
    )
