"""Benchmark results as a table and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from .measure import ALL_PEERS, OURS, Result
from .peers import LINES

# Each ratio's label, place in its row, and colour. No row has two in one place.
_BARS = {
    "over unfused": ("over the best unfused", -0.2, "#a9bfd6"),
    "over 16-bit": ("over ours in 16 bits", -0.2, "#d9a866"),
    "over compile": ("over torch.compile", -0.2, "#9cc4a0"),
    "over fastest": ("over the fastest peer", 0.2, "#1f5c99"),
}


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def table(results: Sequence[Result], peak_bandwidth: float | None) -> str:
    """For cases of one kind."""
    names = [name for name in (OURS, *ALL_PEERS) if any(name in result.microseconds for result in results)]
    names.sort(key=lambda name: name in LINES)
    ratios = [*results[0].ratios()]

    def row(result: Result) -> list[str]:
        case = result.case
        rate = result.bytes_moved / result.microseconds[OURS]
        share = rate / peak_bandwidth if peak_bandwidth and case.m <= 128 else None
        return [
            *map(str, (case.suite, *case.sizes().values())),
            *(_cell(result.microseconds.get(name), ".1f") for name in names),
            *(_cell(ratio, ".3f") for ratio in result.ratios().values()),
            _cell(share, ".0%"),
            result.kernel,
        ]

    def means(suite: str) -> list[str]:
        members = [result for result in results if result.case.suite == suite]
        columns = zip(*(result.ratios().values() for result in members), strict=True)
        return [suite, *(_cell(_mean(column), ".3f") for column in columns)]

    suites = dict.fromkeys(result.case.suite for result in results)
    header = ["suite", *results[0].case.sizes(), *names, *ratios, "bandwidth", "kernel"]
    parts = [
        markdown(header, [*map(row, results)]),
        markdown(["geometric mean", *ratios], [*map(means, suites)]),
    ]
    if launched := ", ".join(dict.fromkeys(name for result in results for name in result.launched)):
        parts.append(f"Launched from Python where they wait for the GPU, which no graph allows: {launched}.")
    return "\n\n".join(parts)


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    for heading, (label, offset, colour) in _BARS.items():
        ratios = [result.ratios().get(heading) for result in results]
        known = {index + offset: ratio for index, ratio in enumerate(ratios) if ratio is not None}
        if not known:
            continue
        # Bars grow from parity, so that a loss points the other way.
        bars = axes.barh([*known], [r - 1 for r in known.values()], 0.4, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in known.values()], padding=2, fontsize=8)
    cases = [result.case for result in results]
    labels = [f"{case.suite}  {' x '.join(map(str, case.sizes().values()))}" for case in cases]
    axes.set_yticks(range(len(cases)), labels)
    sizes = " x ".join(dict.fromkeys(name for case in cases for name in case.sizes()))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.02)
    axes.set(xlabel=f"speed-up of cutlass_glu (rows are {sizes})", title=title)
    if axes.containers:
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
