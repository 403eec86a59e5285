"""Times the planner's choice against every other kernel, and `auto` against the fallback."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch

from .. import backend, explain, glu
from .._codegen.tiles import Pass
from .._engine.backend import forced_kernel
from .._engine.library import describe_gpu, native
from .measure import rotating_layers
from .report import markdown
from .suites import Case
from .timing import Contender, race

_HOPELESS = 2.0  # A kernel whose estimate is this many times the lowest is not timed.
_SUSPICIOUS = 1.03


@dataclass(frozen=True)
class Verdict:
    case: Case
    chosen: str
    best: str
    over_best: float  # The time of the planner's choice over that of the fastest kernel.
    over_fallback: float  # The time of `auto` over that of the fallback.


def check_planner(case: Case, dtype: torch.dtype, rounds: int) -> Verdict:
    layers = rotating_layers(case, dtype, "cuda")

    def under(setting: Callable[[], AbstractContextManager[None]]) -> Contender:
        def run(i: int) -> None:
            with setting():
                glu(*layers[i], activation=case.activation)

        return run

    device = describe_gpu(torch.cuda.current_device())
    if isinstance(device, str):
        raise RuntimeError(device)
    plans = [
        native.decide(purpose, (case.m, case.n, case.k, 0), device, index).plan
        for index, purpose in enumerate(native.KERNEL_PASSES)
        if purpose == Pass.FORWARD
    ]
    estimates = {plan.kernel: plan.microseconds for plan in plans if plan}
    if not estimates:
        raise RuntimeError("the build has no kernel for this GPU")
    with backend("dual_gemm"):
        chosen = str(explain(*layers[0], activation=case.activation).kernel)
    with backend("auto"):
        automatic = explain(*layers[0], activation=case.activation).kernel or "fallback"
    kernels = [name for name, estimate in estimates.items() if estimate <= _HOPELESS * estimates[chosen]]
    contenders = {name: under(partial(forced_kernel, name)) for name in kernels}
    contenders["fallback"] = under(partial(backend, "fallback"))

    times = race(contenders, len(layers), "cuda", rounds=3, window_ms=1)
    kernels.sort(key=times.__getitem__)
    if times[chosen] > _SUSPICIOUS * times[kernels[0]] or times[automatic] > times["fallback"]:
        kernels = [*kernels[:2], chosen]
        times = race({name: contenders[name] for name in (*kernels, "fallback")}, len(layers), "cuda", rounds)
    best = min(kernels, key=times.__getitem__)
    return Verdict(case, chosen, best, times[chosen] / times[best], times[automatic] / times["fallback"])


def summary(verdicts: Sequence[Verdict]) -> str:
    def spread(label: str, ratios: list[float]) -> list[str]:
        return [label, f"{statistics.median(ratios):.3f}", f"{max(ratios):.3f}"]

    totals = [
        spread("planner's choice / best kernel", [verdict.over_best for verdict in verdicts]),
        spread("auto / fallback", [verdict.over_fallback for verdict in verdicts]),
    ]
    misses = [
        [*map(str, (miss.case.m, miss.case.k, miss.case.n)), miss.chosen, miss.best, f"{miss.over_best:.3f}"]
        for miss in sorted(verdicts, key=lambda verdict: -verdict.over_best)[:5]
    ]
    return (
        markdown([f"time, over {len(verdicts)} shapes", "median", "worst"], totals)
        + "\n\n"
        + markdown(["M", "K", "N", "chosen", "best", "chosen / best"], misses)
    )
