"""Fits constants of cost_model.cpp to the times that `cutlass-glu bench --planner --json FILE` has recorded.

python scripts/fit_planner.py FILE... [--constants REGEX] [--write]

It needs SciPy, a C++ compiler and an installed build, but no GPU. It compiles the planner with the chosen
constants as variables. Every fourth GEMM is kept out of the fit, and judges it.
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from cutlass_glu._engine.library import native

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "cpp/src/cost_model.cpp"
CONSTANT = re.compile(r"\b(k[A-Z]\w*) =\s+([\d.]+(?:e-?\d+)?)(?=[,;])")
KINDS = "results", "experts", "float8", "float8_experts", "tf32"  # In the JSON.
ENTRY = """
#include "made_up_cards.h"
using namespace cutlass_glu::detail;
extern "C" double estimate(int kernel, const int64_t* p) {
  const auto plan = plan_with(kernels()[kernel], {p[0], p[1], p[2], 0, p[3], Format(p[4]), p[5] != 0}, kH200);
  return plan ? plan->microseconds : 1e9;
}
"""
Gemm = dict[str, Any]  # A `Verdict` of planner_check.py.
Estimate = Callable[[np.ndarray, Gemm], np.ndarray]


def constants_of(source: str, pattern: str) -> dict[str, float]:
    declarations = "".join(re.findall(r"constexpr double [^;]*;", source))
    return {name: float(value) for name, value in CONSTANT.findall(declarations) if re.search(pattern, name)}


def with_values(source: str, values: dict[str, str]) -> str:
    return CONSTANT.sub(
        lambda found: f"{found[1]} = {values[found[1]]}" if found[1] in values else found[0], source
    )


def compiled(source: str, names: Sequence[str], folder: Path) -> Estimate:
    """The estimate of each kernel that was timed for a GEMM, given the constants."""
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
    library.estimate.restype = ctypes.c_double
    fitted = np.ctypeslib.as_array((ctypes.c_double * len(names)).in_dll(library, "fitted"))
    indices = {name: index for index, name in enumerate(native.KERNELS)}

    def estimate(values: np.ndarray, gemm: Gemm) -> np.ndarray:
        fitted[:], problem = values, (ctypes.c_int64 * 6)(*gemm["problem"])
        return np.array([library.estimate(indices[name], problem) for name in gemm["microseconds"]])

    return estimate


def gemms_in(paths: Sequence[Path]) -> list[Gemm]:
    """With only the times of kernels that the build still has."""
    reports = [json.loads(path.read_text()) for path in paths]
    gemms = [gemm for report in reports for kind in KINDS for gemm in report.get(kind, ())]
    for gemm in gemms:
        gemm["microseconds"] = {
            name: time for name, time in gemm["microseconds"].items() if name in native.KERNELS
        }
        gemm["times"] = np.array([*gemm["microseconds"].values()])
    return [gemm for gemm in gemms if len(gemm["times"])]


def misfit(estimates: np.ndarray, gemm: Gemm) -> np.ndarray:
    """What counts is the order among the best kernels. A time of experts also has their other steps in it."""
    times, has_other_steps = gemm["times"], gemm["problem"][3] > 0
    errors = (estimates - times) / times.min() if has_other_steps else np.log(estimates / times)
    weights = (times.min() / times) ** 3
    shared = np.average(errors, weights=weights)
    return np.append(weights * (errors - shared), 0 if has_other_steps else 0.3 * shared)


def regrets(estimate: Estimate, values: np.ndarray, gemms: Sequence[Gemm]) -> str:
    ratios = [gemm["times"][estimate(values, gemm).argmin()] / gemm["times"].min() for gemm in gemms]
    return f"median {np.median(ratios):.3f}, mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--constants", default="", help="fit only those whose names match")
    parser.add_argument("--write", action="store_true", help="put the new values into cost_model.cpp")
    options = parser.parse_args()
    source, gemms = MODEL.read_text(), gemms_in(options.files)
    constants = constants_of(source, options.constants)
    start, seen, unseen = (
        np.array([*constants.values()]),
        [g for i, g in enumerate(gemms) if i % 4],
        gemms[::4],
    )

    with tempfile.TemporaryDirectory() as folder:
        estimate = compiled(source, [*constants], Path(folder))

    def residuals(logs: np.ndarray) -> np.ndarray:
        # The last part holds still those constants of which the times say nothing.
        values = start * np.exp(logs)
        return np.concatenate([*(misfit(estimate(values, gemm), gemm) for gemm in seen), 0.03 * logs])

    found = start * np.exp(least_squares(residuals, 0 * start, loss="soft_l1", f_scale=0.1).x)
    changes = {
        name: f"{new:.3g}"
        for name, old, new in zip(constants, start, found, strict=True)
        if abs(new / old - 1) > 0.005
    }
    for name, value in changes.items():
        print(f"{name}: {constants[name]:g} to {value}")
    for label, values in (("before", start), ("after", found)):
        print(f"choice / best on {len(unseen)} unseen GEMMs, {label}: {regrets(estimate, values, unseen)}")
    if options.write:
        MODEL.write_text(with_values(source, changes))


if __name__ == "__main__":
    main()
