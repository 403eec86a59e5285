"""Fits the constants of cost_model.cpp to the times that `cutlass-glu bench --planner --json FILE` records.

python scripts/fit_planner.py [FILE...] [--constants REGEX] [--write]

It needs SciPy, a C++ compiler and an installed build, but no GPU. It compiles the planner with the constants
as variables. Every fourth shape is kept out of the fit, and judges it. The default files are the times in
scripts/planner_times. The present constants were fitted to all but h200_random.json, which came later.
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from cutlass_glu._bench.planner_gemms import Problem
from cutlass_glu._codegen.tiles import Format, Pass
from cutlass_glu._engine.library import native

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "cpp/src/cost_model.cpp"
CONSTANT = re.compile(r"\b(k[A-Z]\w*) =\s+([\d.]+(?:e-?\d+)?)(?=[,;])")
# These stand for cuBLAS, or for cards that were never timed. They are fitted only if they are named.
FIXED = "Multistage|MmaSync|FullRate|SmBytes|Efficiency|Fallback|Passes|^kPerProduct$"
BY_HAND = "DecodeMemory|Shallowness"  # So are these, which settle near-ties.
KINDS = "results", "experts", "float8", "float8_experts", "tf32"  # In the JSON.
ENTRY = """
#include "made_up_cards.h"
using namespace cutlass_glu::detail;
// A row has the kernel, or -1 for the fallback; whether the card is an H100; and a `Problem`.
extern "C" void estimate(int count, const int64_t (*rows)[9], double* times) {
  for (int i = 0; i < count; ++i) {
    const auto [kernel, is_h100, m, n, k, experts, format, feeds_float8, pass] = rows[i];
    const Extents extents{m, n, k, 0, experts, Format(format), feeds_float8 != 0};
    const Device& device = is_h100 ? kH100 : kH200;
    times[i] = kernel < 0 ? fallback_microseconds(Pass(pass), extents, device)
                          : plan_with(kernels()[kernel], extents, device).value().microseconds;
  }
}
"""
Estimate = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From the constants and such rows.


@dataclass(frozen=True)
class Gemm:
    problem: Problem
    is_h100: bool
    times: dict[str, float]
    weight: float  # A file may have one, so that a few long runs count beside many short ones.

    @property
    def is_in_a_layer(self) -> bool:
        """Whether each time also has the layer's other steps in it."""
        return self.problem.experts > 0 or self.problem.purpose == Pass.LINEAR

    @property
    def is_held_out(self) -> bool:
        m, n, k, *_ = self.problem
        return zlib.crc32(f"{m} {n * k}".encode()) % 4 == 0


def gemms_in(path: Path) -> Iterator[Gemm]:
    """With the times of the Hopper kernels that the build has, and if dense in 16 bits, the fallback's."""
    report = json.loads(path.read_text())
    for verdict in (verdict for kind in KINDS for verdict in report.get(kind, ())):
        problem = Problem(*verdict["problem"])
        rivals = ["fallback"] * (problem.format == Format.HALF and not problem.experts)
        known = {*(name for name in native.KERNELS if name.startswith("sm90")), *rivals}
        if times := {name: time for name, time in verdict["microseconds"].items() if name in known}:
            yield Gemm(problem, "H100" in report["setup"], times, report.get("weight", 1))


class Table:
    """The times of many GEMMs, end to end."""

    def __init__(self, gemms: Sequence[Gemm]) -> None:
        indices = {name: index for index, name in enumerate(native.KERNELS)} | {"fallback": -1}
        self.gemms, counts = gemms, [len(gemm.times) for gemm in gemms]
        self.rows = np.array([[indices[name], g.is_h100, *g.problem] for g in gemms for name in g.times])
        self.times = np.array([time for gemm in gemms for time in gemm.times.values()])
        self.starts, self.owners = np.cumsum([0, *counts[:-1]]), np.repeat(range(len(gemms)), counts)
        self.weights = np.array([gemm.weight for gemm in gemms])
        self.is_in_a_layer = np.array([gemm.is_in_a_layer for gemm in gemms])
        self.best = np.minimum.reduceat(self.times, self.starts)[self.owners]

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each GEMM."""
        return np.add.reduceat(weights * values, self.starts) / np.add.reduceat(weights, self.starts)

    def misfit(self, estimates: np.ndarray, blur: float) -> np.ndarray:
        """What counts is the order among the best kernels, and most of all the loss from a likely choice.

        A kernel is likely if its estimate is within about `blur` of the lowest, as a share of that.
        """
        is_in_a_layer = self.is_in_a_layer[self.owners]
        errors = np.where(is_in_a_layer, (estimates - self.times) / self.best, np.log(estimates / self.times))
        lowest = np.minimum.reduceat(estimates, self.starts)[self.owners]
        weights = np.maximum(self.best / self.times, lowest / estimates) ** 4  # It is fast, or looks so.
        shared = self.mean(errors, weights)
        chances = np.exp((lowest - estimates) / (blur * lowest))
        losses = self.mean(self.times / self.best - 1, chances)
        of_kernels = weights * (errors - shared[self.owners]) * self.weights[self.owners]
        of_gemms = 0.5 * shared * ~self.is_in_a_layer, 4 * losses, 0.6 * np.sqrt(losses + 1e-4)
        return np.concatenate([of_kernels, *(self.weights * part for part in of_gemms)])

    def regrets(self, estimates: np.ndarray) -> dict[str, list[float]]:
        """The chosen kernel's time over the best one's, by the kind of GEMM."""
        found = defaultdict(list)
        for gemm, own in zip(self.gemms, np.split(estimates, self.starts[1:]), strict=True):
            times = [*gemm.times.values()]
            kind = f"{Format(gemm.problem.format).family} {Pass(gemm.problem.purpose).name.lower()}"
            for label in (kind, "all"):
                found[label].append(times[own.argmin()] / min(times))
        return found


def constants_of(source: str, pattern: str) -> dict[str, float]:
    declared = CONSTANT.findall("".join(re.findall(r"constexpr double [^;]*;", source)))
    wanted = pattern or f"^(?!.*({FIXED}|{BY_HAND}))"
    return {name: float(value) for name, value in declared if re.search(wanted, name)}


def with_values(source: str, values: dict[str, str]) -> str:
    return CONSTANT.sub(
        lambda found: f"{found[1]} = {values[found[1]]}" if found[1] in values else found[0], source
    )


def compiled(source: str, names: Sequence[str], folder: Path) -> Estimate:
    source = with_values(source, {name: f"fitted[{index}]" for index, name in enumerate(names)})
    source = re.sub(
        r"^constexpr double (\w+) = (fitted\[\d+\]);", r"const double& \1 = \2;", source, flags=re.M
    )
    source = re.sub(r"constexpr(?= double [^;]*fitted)", "const", source)
    (folder / "model.cpp").write_text(f"double fitted[{len(names)}];\n{source}{ENTRY}")
    includes = [f"-I{ROOT / 'cpp' / part}" for part in ("include", "src", "tests")]
    installed = Path(str(native.__file__)).with_name("libcutlass_glu.so")  # It has the table of kernels.
    sources = [folder / "model.cpp", MODEL.with_name("planner.cpp"), MODEL.with_name("cards.cpp"), installed]
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", folder / "model.so"]
    subprocess.run(["c++", *flags, *includes, *sources], check=True)
    library = ctypes.CDLL(str(folder / "model.so"))
    fitted = np.ctypeslib.as_array((ctypes.c_double * len(names)).in_dll(library, "fitted"))

    def estimate(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        fitted[:], times = values, np.empty(len(rows))
        library.estimate(len(rows), rows.ctypes, times.ctypes)
        return times

    return estimate


def fit(estimate: Estimate, start: np.ndarray, table: Table) -> np.ndarray:
    def residuals(logs: np.ndarray, blur: float) -> np.ndarray:
        # The last part keeps the constants near what they stand for, where the times say little.
        return np.append(table.misfit(estimate(start * np.exp(logs), table.rows), blur), 0.45 * logs)

    found = 0 * start
    for blur in (0.04, 0.02, 0.01, 0.005):  # A sharp choice has many local minima.
        found = least_squares(residuals, found, args=[blur], loss="soft_l1", f_scale=0.3, ftol=1e-4).x
    return np.array([float(f"{value:.3g}") for value in start * np.exp(found)])


def spread(ratios: Sequence[float]) -> str:
    return f"median {np.median(ratios):.3f}, mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="*", default=[*ROOT.glob("scripts/planner_times/*.json")])
    parser.add_argument("--constants", default="", help="fit those whose names match")
    parser.add_argument("--write", action="store_true", help="put the new values into cost_model.cpp")
    options = parser.parse_args()
    source, gemms = MODEL.read_text(), [gemm for path in sorted(options.files) for gemm in gemms_in(path)]
    seen, unseen = (Table([gemm for gemm in gemms if gemm.is_held_out == side]) for side in (False, True))
    constants = constants_of(source, options.constants)
    with tempfile.TemporaryDirectory() as folder:
        estimate = compiled(source, [*constants], Path(folder))

    start = np.array([*constants.values()])
    found = fit(estimate, start, seen)
    changes = {name: f"{new:g}" for name, old, new in zip(constants, start, found, strict=True) if new != old}
    for name, value in changes.items():
        print(f"{name}: {constants[name]:g} to {value}")
    print("\nThe choice's time over the best kernel's, on shapes that were kept out of the fit:")
    before, after = (unseen.regrets(estimate(values, unseen.rows)) for values in (start, found))
    for kind in sorted(before):
        count = len(before[kind])
        print(f"{kind:18} {count:4} GEMMs; before: {spread(before[kind])}; after: {spread(after[kind])}")
    if options.write:
        MODEL.write_text(with_values(source, changes))


if __name__ == "__main__":
    main()
