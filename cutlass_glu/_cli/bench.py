"""Time the benchmark suites, or your own shapes, beside the peers that are installed."""

import argparse
import json
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import glu
from .._arguments import DTYPES, find_activation
from .._backend import current_backend
from .._library import MISSING
from .._reference import eager, random_layer
from . import planner_check, report
from .info import version
from .measure import OURS, measure
from .peers import PEERS, installed_peers
from .suites import CASES, SUITES, Case, random_cases
from .timing import ROUNDS, host_race, peak_bandwidth

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[], help="default: all, unless other shapes are given")
    add(
        "--shape",
        nargs=3,
        type=_positive,
        action="append",
        default=[],
        metavar=("M", "K", "N"),
        help="may repeat",
    )
    add("--random", type=_positive, default=0, metavar="COUNT", help="random shapes, as in real models")
    add("--seed", type=int, default=0, help="for --random")
    add("--activation", help="default: each suite's own, and otherwise silu")
    add("--bias", action="store_true", help="give every shape biases")
    add("--dtype", choices=_DTYPES, default="bfloat16")
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed")
    add(
        "--planner",
        action="store_true",
        help="compare the planner's choice with our other kernels, not with peers",
    )
    add("--rounds", type=_positive, default=ROUNDS)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def _cases(arguments: argparse.Namespace, device: str) -> list[Case]:
    cases = [case for case in CASES if case.suite in arguments.suite]
    cases += [Case("shape", "command line", *shape) for shape in arguments.shape]
    cases += random_cases(arguments.random, arguments.seed)
    if not cases and device != "cuda":
        raise RuntimeError("there is no GPU, and the suites are too large for a CPU; give --shape M K N")
    activation = arguments.activation and find_activation(arguments.activation).name
    return [
        replace(case, activation=activation or case.activation, bias=arguments.bias or case.bias)
        for case in cases or CASES
    ]


def _check_request(arguments: argparse.Namespace, device: str) -> None:
    """Fails before the run, not after minutes of it."""
    for path in (arguments.json, arguments.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {arguments.plot}: expected a .png, .svg or .pdf file")
    if arguments.plot and not find_spec("matplotlib"):
        raise RuntimeError('--plot needs matplotlib: run pip install ".[plot]" in the checkout')
    if arguments.planner and (arguments.plot or MISSING or device != "cuda" or "16" not in arguments.dtype):
        raise RuntimeError(
            "--planner needs a GPU, a build with kernels and a 16-bit dtype, and draws no plot"
        )
    if absent := set(arguments.peers or ()) - set(installed_peers(device)):
        raise RuntimeError(f"not installed, or in need of a GPU: {', '.join(sorted(absent))}")


def _host_times(dtype: torch.dtype) -> dict[str, float]:
    layer = random_layer(8, 256, 512, bias=False, dtype=dtype, device="cuda")
    return host_race(
        {
            OURS: lambda _: glu(*layer),
            "op": lambda _: torch.ops.cutlass_glu.forward(*layer),
            "eager": lambda _: eager(layer, "silu"),
        }
    )


def run(arguments: argparse.Namespace) -> int:
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", _DTYPES[arguments.dtype]
    _check_request(arguments, device)
    cases = tqdm(_cases(arguments, device), unit="shape", leave=False)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    title = f"{card}, torch {torch.__version__}, {arguments.dtype}, backend {current_backend()}"
    record: dict[str, Any] = {"version": version(), "setup": title}
    torch.manual_seed(0)

    if arguments.planner:
        verdicts = [planner_check.check_planner(case, dtype, arguments.rounds) for case in cases]
        record["results"] = [*map(asdict, verdicts)]
        print(f"{title}\n\n{planner_check.summary(verdicts)}")
    else:
        peers = installed_peers(device) if arguments.peers is None else arguments.peers
        host, peak = (_host_times(dtype), peak_bandwidth()) if device == "cuda" else (None, None)
        results = [measure(case, dtype, device, peers, arguments.rounds) for case in cases]
        record |= {
            "host_microseconds": host,
            "peak_bytes_per_microsecond": peak,
            "results": [*map(asdict, results)],
        }
        print(f"{title}; microseconds a call\n\n{report.table(results, peak)}")
        if host and peak:
            print(f"\nBandwidth is a share of the measured peak, {peak / 1e6:.2f} TB/s.")
            ours, op, theirs = host[OURS], host["op"], host["eager"]
            print(f"Host microseconds a call: glu {ours:.1f}, the op {op:.1f}, four eager ops {theirs:.1f}.")
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    if arguments.plot:
        report.plot(results, title, arguments.plot)
    return 0
