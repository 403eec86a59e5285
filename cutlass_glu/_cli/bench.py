"""Time the benchmark suites, your own shapes or whole models, beside the peers that are installed."""

import argparse
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import torch
from tqdm import tqdm

from .. import __version__
from .._bench import host, planner_check, report, training
from .._bench.expert_peers import EXPERT_PEERS, EXPERT_TRAINING_PEERS
from .._bench.float8_peers import FLOAT8_EXPERT_PEERS, FLOAT8_PEERS
from .._bench.measure import ALL_PEERS, Result, installed_peers, measure
from .._bench.quantising import Scales
from .._bench.suites import CASES, SKEW, SUITES, Case, expert_case, random_cases, random_expert_cases
from .._bench.timing import ROUNDS, peak_bandwidth
from .._bench.workloads import WORKLOADS
from .._engine.backend import current_backend
from .._engine.library import MISSING
from .._gates.definition import find_activation
from .._gates.export import gates_in
from .._spec.layer import DTYPES
from .bench_models import find_models, run_models

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
# Each kind of forward has a table, and this key in the JSON.
_HEADINGS = {
    "results": "The forward",
    "experts": "A layer of experts",
    "float8": "The forward with float8 weights",
    "float8_experts": "A layer of experts with float8 weights",
    "tf32": "The forward in float32, with TF32 allowed",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _skew(text: str) -> float:
    try:
        if 0 <= (skew := float(text)) < math.inf:
            return skew
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=(*SUITES, "host"), default=[], help="default: all, if nothing is asked")
    sizes = ("M", "K", "N")
    add(
        "--host-shape",
        nargs=3,
        type=_positive,
        default=[64, 256, 512],
        metavar=sizes,
        help="of the host suite",
    )
    add("--shape", nargs=3, type=_positive, action="append", default=[], metavar=sizes, help="may repeat")
    add(
        "--expert-shape",
        nargs=5,
        type=_positive,
        action="append",
        default=[],
        metavar=(*sizes, "E", "TOP_K"),
        help="M tokens, each of which chooses TOP_K of E experts; may repeat",
    )
    add(
        "--skew",
        type=_skew,
        help=f"how uneven the experts' routing is; 0 is even, and the suites have {SKEW}",
    )
    add(
        "--model",
        nargs="+",
        default=[],
        metavar="NAME_OR_FOLDER",
        help=f"time it patched against unpatched: any transformers model, or one of {', '.join(WORKLOADS)}",
    )
    add("--layers", type=_positive, help="of the built-in model of experts; default: as many as fit")
    add("--batch", type=_positive, help="of your model's input")
    add("--length", type=_positive, help="of your model's input, in tokens")
    add(
        "--compile", action="store_true", help="also time your model under torch.compile, which takes minutes"
    )
    add("--random", type=_positive, default=0, metavar="COUNT", help="random shapes, as in real models")
    add("--random-experts", type=_positive, default=0, metavar="COUNT", help="the same for layers of experts")
    add("--seed", type=int, default=0, help="for --random and --random-experts")
    add("--activation", help="a name, or FILE.py:NAME for your own gate; default: the suite's, or silu")
    add("--bias", action="store_true", help="give every shape biases")
    add(
        "--training",
        action="store_true",
        help="time a training step of the whole MLP, or of the experts, on every shape",
    )
    add("--dtype", choices=_DTYPES, default="bfloat16")
    precision = parser.add_mutually_exclusive_group().add_argument
    precision("--float8", choices=get_args(Scales), help="give the shapes float8 weights, with these scales")
    precision("--tf32", action="store_true", help="run the shapes in float32, with TF32 allowed")
    add("--peers", nargs="*", choices=ALL_PEERS, help="default: all that are installed")
    add("--planner", action="store_true", help="compare the planner's choice with our other kernels")
    add("--rounds", type=_positive, default=ROUNDS)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def _activation(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not file:
        return find_activation(name).name
    gates = gates_in(Path(file))
    if name not in gates:
        raise ValueError(f"{file} has no gate {name}; expected one of {', '.join(gates)}")
    return gates[name].name


def _default_suites(arguments: argparse.Namespace) -> list[str]:
    """All that the other options allow."""

    def is_allowed(case: Case) -> bool:
        if case.float8 or case.tf32:
            return not (arguments.training or arguments.planner) and "16" in arguments.dtype
        return case.training or not (case.experts and arguments.training)

    return [case.suite for case in CASES if is_allowed(case)] + ["host"] * (not arguments.planner)


def _with_precision(cases: list[Case], arguments: argparse.Namespace) -> list[Case]:
    """A suite of float8 or TF32 keeps its own."""
    plain = [case for case in cases if not (case.float8 or case.tf32)]
    if (arguments.float8 or arguments.tf32) and not plain:
        raise ValueError("--float8 and --tf32 are for shapes and 16-bit suites, and none was asked for")
    return [
        replace(case, float8=arguments.float8, tf32=arguments.tf32) if case in plain else case
        for case in cases
    ]


def _cases(arguments: argparse.Namespace, device: str) -> list[Case]:
    cases = [Case("shape", "command line", *shape) for shape in arguments.shape]
    cases += [expert_case("experts-shape", "command line", *shape) for shape in arguments.expert_shape]
    cases += random_cases(arguments.random, arguments.seed)
    cases += random_expert_cases(arguments.random_experts, arguments.seed)
    if not (cases or arguments.suite or arguments.model or arguments.float8 or arguments.tf32):
        if device != "cuda":
            raise RuntimeError("there is no GPU, and the suites are too large for a CPU; give --shape M K N")
        arguments.suite = _default_suites(arguments)
    cases = _with_precision([case for case in CASES if case.suite in arguments.suite] + cases, arguments)
    activation = arguments.activation and _activation(arguments.activation)
    return [
        replace(
            case,
            activation=activation or case.activation,
            bias=arguments.bias or case.bias,
            training=arguments.training or case.training,
            skew=arguments.skew if case.experts and arguments.skew is not None else case.skew,
        )
        for case in cases
    ]


def _is_same_file(first: Path, second: Path) -> bool:
    return (
        first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()
    )


def _check_outputs(arguments: argparse.Namespace) -> None:
    outputs = {option: path for option in ("json", "plot") if (path := getattr(arguments, option))}
    if len(outputs) == 2 and _is_same_file(*outputs.values()):
        raise ValueError(f"--json and --plot would both write {arguments.plot}")
    gates = Path((arguments.activation or "").rpartition(":")[0])
    inputs = [gates, *(Path(name, file) for name in arguments.model for file in ("", "config.json"))]
    for option, path in outputs.items():
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
        if path.is_file() and _is_same_file(path, Path("/dev/stdout")):
            raise ValueError(f"--{option} and the standard output would both write {path}")
        if path.is_file() and any(_is_same_file(path, other) for other in inputs):
            raise ValueError(f"--{option} would overwrite {path}, which this command reads")


def _check_precision(arguments: argparse.Namespace, cases: list[Case]) -> None:
    if any((case.float8 or case.tf32) and case.training for case in cases):
        raise ValueError("float8 and TF32 are timed in the forward only")
    if any(case.float8 for case in cases) and "16" not in arguments.dtype:
        raise ValueError(f"--dtype is {arguments.dtype}; expected float16 or bfloat16 beside float8 weights")
    if any(case.tf32 and case.experts for case in cases):
        raise ValueError("--tf32 is for dense layers, and experts were asked for")


def _check_request(arguments: argparse.Namespace, cases: list[Case], device: str) -> None:
    """Fails before the run, not after minutes of it."""
    _check_outputs(arguments)
    _check_precision(arguments, cases)
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw {arguments.plot}: expected a .png, .svg or .pdf file")
    if arguments.plot and not find_spec("matplotlib"):
        raise RuntimeError('--plot needs matplotlib: run pip install ".[plot]" in the checkout')
    if arguments.planner and (arguments.plot or MISSING or device != "cuda" or "16" not in arguments.dtype):
        raise RuntimeError("--planner needs a GPU, a build with kernels and a 16-bit dtype; it draws no plot")
    if arguments.skew is not None and not any(case.experts for case in cases):
        raise ValueError("--skew is for the experts' suites and shapes, and none was asked for")
    if arguments.plot and all(case.training for case in cases):
        raise ValueError("--plot is for the forward, and none of that was asked for")
    if arguments.planner and not cases:
        raise ValueError("--planner is for shapes and their suites, and none was asked for")
    if arguments.model and not cases and (arguments.training or arguments.activation or arguments.bias):
        raise ValueError("--training, --activation and --bias are for shapes, and change no --model")
    if absent := set(arguments.peers or ()) - set(installed_peers(device)):
        raise RuntimeError(f"not installed, or in need of a GPU: {', '.join(sorted(absent))}")


def _progress(cases: list[Case]) -> Iterable[Case]:
    return tqdm(cases, unit="shape", leave=False)


def _kind(case: Case) -> str:
    if case.float8:
        return "float8_experts" if case.experts else "float8"
    return "tf32" if case.tf32 else "experts" if case.experts else "results"


def _by_kind(cases: list[Case]) -> dict[str, list[Case]]:
    """Each kind that was asked for."""
    return {key: members for key in _HEADINGS if (members := [case for case in cases if _kind(case) == key])}


def _time_training(
    cases: list[Case], dtype: torch.dtype, device: str, peers: list[str], rounds: int
) -> list[dict[str, Any]]:
    """Prints their tables, and returns their rows."""
    steps = [training.measure_training(case, dtype, device, peers, rounds) for case in _progress(cases)]
    print(f"\n{training.summary(steps)}", flush=True)
    return [*map(asdict, steps)]


def _note_absent_peers(cases: list[Case], peers: list[str]) -> None:
    """Those of the experts and of float8, which few have installed."""

    def peers_of(case: Case) -> Iterable[str]:
        if case.float8:
            return FLOAT8_EXPERT_PEERS if case.experts else FLOAT8_PEERS
        return EXPERT_TRAINING_PEERS if case.training else EXPERT_PEERS

    kinds = [peers_of(case) for case in cases if case.experts or case.float8]
    if absent := dict.fromkeys(peer for kind in kinds for peer in kind if peer not in peers):
        print(f"\nLeft out, as not installed or in need of a GPU: {', '.join(absent)}.")


def run(arguments: argparse.Namespace) -> int:
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", _DTYPES[arguments.dtype]
    cases = _cases(arguments, device)
    _check_request(arguments, cases, device)
    own_models = find_models(arguments, dtype, device)
    graphed_cases = [case for case in cases if arguments.planner or not case.training]
    training_cases = [case for case in cases if case.training and not arguments.planner]
    peers = installed_peers(device) if arguments.peers is None else arguments.peers
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    title = f"{card}, torch {torch.__version__}, {arguments.dtype}, backend {current_backend()}"
    record: dict[str, Any] = {"version": __version__, "setup": title, "results": []}
    torch.manual_seed(0)
    print(title)

    results: list[Result] = []
    peak = peak_bandwidth() if graphed_cases and device == "cuda" and not arguments.planner else None
    for key, kind in _by_kind(graphed_cases).items():
        if arguments.planner:
            verdicts = [
                v for c in _progress(kind) for v in planner_check.check_planner(c, dtype, arguments.rounds)
            ]
            record[key] = [*map(asdict, verdicts)]
            print(f"\n{planner_check.summary(verdicts)}", flush=True)
        else:
            timed = [measure(case, dtype, device, peers, arguments.rounds) for case in _progress(kind)]
            record |= {"peak_bytes_per_microsecond": peak, key: [*map(asdict, timed)]}
            print(f"\n{_HEADINGS[key]}: microseconds a call\n\n{report.table(timed, peak)}", flush=True)
            results += timed
    if peak:
        print(f"\nBandwidth is a share of the measured peak, {peak / 1e6:.2f} TB/s.")
    if dense_steps := [case for case in training_cases if not case.experts]:
        record["training"] = _time_training(dense_steps, dtype, device, peers, arguments.rounds)
    if "host" in arguments.suite:
        record["host"] = host.measure_host(arguments.host_shape, dtype, device, arguments.rounds)
        print(f"\n{host.summary(record['host'])}")
    if arguments.model:
        record["models"] = run_models(arguments, own_models, device)
    # These come last, since the profiler that they use may slow the launches after it.
    if expert_steps := [case for case in training_cases if case.experts]:
        record["experts_training"] = _time_training(expert_steps, dtype, device, peers, arguments.rounds)
    if arguments.peers is None and not arguments.planner:
        _note_absent_peers(cases, peers)
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    if arguments.plot:
        report.plot(results, title, arguments.plot)
    return 0
