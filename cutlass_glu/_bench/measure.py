"""Checks and times one case beside its peers."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import explain, glu, moe
from .._engine.routing import Explanation
from .._spec.scales import BLOCK
from .expert_peers import EXPERT_PEERS, LAYOUT
from .expert_reference import ExpertOracle, ExpertTensors, random_routing, with_branches_apart
from .float8_peers import FLOAT8_EXPERT_PEERS, FLOAT8_PEERS, OURS_IN_16_BITS
from .float8_reference import Float8Oracle, quantised
from .peers import LINES, PEERS, UNFUSED, Variants
from .reference import Judge, Oracle, Tensors, random_layer
from .suites import Case
from .timing import race, rotation_length, sets_to_exceed_cache, waiting_for_gpu

OURS = "ours"
ALL_PEERS = {
    name: package for kind in (PEERS, EXPERT_PEERS, FLOAT8_PEERS) for name, (_, package) in kind.items()
}
_FINALISTS = 3
_FEW_CHOICES = 16  # For each expert, on average.
_ROUTINGS = 8


@dataclass(frozen=True)
class Result:
    case: Case
    kernel: str
    bytes_moved: int  # Each input read once, and the output written once. Only chosen experts count.
    microseconds: dict[str, float]
    errors: dict[str, float]  # Norm-wise, against float64.
    configurations: dict[str, str]
    launched: list[str]  # Those that wait for the GPU, so that no graph can hold them.

    def speedup(self, peers: Sequence[str]) -> float | None:
        """Over the fastest of `peers` that ran."""
        times = [self.microseconds[peer] for peer in peers if peer in self.microseconds]
        return min(times) / self.microseconds[OURS] if times else None

    def ratios(self) -> dict[str, float | None]:
        """The speed-ups that this kind of case is judged by, under their headings."""
        peers = [peer for peer in ALL_PEERS if peer not in (*LINES, OURS_IN_16_BITS)]
        rivals: dict[str, Sequence[str]] = {"unfused": UNFUSED, "fastest": peers}
        if self.case.float8:
            rivals = {OURS_IN_16_BITS: [OURS_IN_16_BITS]} | ({} if self.case.experts else {"fastest": peers})
        elif self.case.tf32:
            rivals = {"compile": ["compile"], "fastest": peers}
        return {f"over {name}": self.speedup(members) for name, members in rivals.items()}


def installed_peers(device: str) -> list[str]:
    return [
        name
        for name, package in ALL_PEERS.items()
        if (device == "cuda" or package in ("torch", "transformers")) and find_spec(package)
    ]


@dataclass(frozen=True)
class Trial:
    """A case with its inputs drawn. Each contender takes the index of one set of them."""

    ours: Callable[[int], Tensor]
    rotation: int
    bytes_read: int
    route: Callable[[], Explanation]
    oracle: Callable[[], Judge]  # For the first set.
    variants_of: Callable[[str], Variants]  # None, for a peer of the other kind of layer.


def _rotating_layers(case: Case, dtype: torch.dtype, device: str) -> list[Tensors]:
    def draw() -> Tensors:
        return random_layer(case.m, case.k, case.n, bias=case.bias, dtype=dtype, device=device)

    first = draw()
    return [first, *(draw() for _ in range(rotation_length(first, bool(case.float8)) - 1))]


def rotating_experts(case: Case, dtype: torch.dtype, device: str) -> list[ExpertTensors]:
    """Each set has its own x and routing. They share their weights, unless L2 could hold much of those."""

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=scale)

    def inputs() -> dict[str, Tensor]:
        ids, weights = random_routing(case.m, case.experts, case.top_k, case.skew, device)
        return {"x": draw(case.m, case.k), "expert_ids": ids, "expert_weights": weights.to(dtype)}

    def layer() -> ExpertTensors:
        e, k, n = case.experts, case.k, case.n
        w, down = draw(e, 2 * n, k, scale=k**-0.5), draw(e, k, n, scale=n**-0.5)
        b, down_bias = (draw(e, 2 * n), draw(e, k)) if case.bias else (None, None)
        return ExpertTensors(w=w, v=None, down=down, b=b, down_bias=down_bias, **inputs())

    first, in_float8 = layer(), bool(case.float8)
    copies = sets_to_exceed_cache(case.experts * first.expert_bytes(in_float8), first.x.device)
    layers = [first, *(layer() for _ in range(copies - 1))]
    # With few tokens the time depends on how many experts they happen to choose.
    fewest = _ROUTINGS if case.m * case.top_k <= _FEW_CHOICES * case.experts else 2
    count = max(fewest, sets_to_exceed_cache(first.bytes_read(in_float8), first.x.device))
    return layers + [layers[i % copies]._replace(**inputs()) for i in range(copies, count)]


def _drawn_layers(case: Case, dtype: torch.dtype, device: str) -> Sequence[Any]:
    """`Tensors` or `ExpertTensors`, yet to be quantised."""
    if not case.experts:
        return _rotating_layers(case, dtype, device)
    layers = rotating_experts(case, dtype, device)
    if case.float8 == "blocks" and case.n % BLOCK:  # A merged weight would have a block in both branches.
        return [with_branches_apart(layer, LAYOUT) for layer in layers]
    return layers


def _oracle_of(case: Case, layer: Any) -> Judge:
    if case.float8:
        return Float8Oracle(layer, case.activation)
    return ExpertOracle(layer, case.activation, LAYOUT) if case.experts else Oracle(layer, case.activation)


def _peers_of(case: Case) -> Mapping[str, tuple[Callable[[Any, str], Variants], str]]:
    if case.float8:
        return FLOAT8_EXPERT_PEERS if case.experts else FLOAT8_PEERS
    return EXPERT_PEERS if case.experts else PEERS


def trial_of(case: Case, dtype: torch.dtype, device: str) -> Trial:
    """One of TF32 must be run under `allowing_tf32`."""
    layers = calls = _drawn_layers(case, torch.float32 if case.tf32 else dtype, device)
    bytes_read = round(statistics.mean(layer.bytes_read(bool(case.float8)) for layer in layers))
    if case.float8:
        layers = quantised(layers, case.float8)
        calls = [layer.arguments() for layer in layers]
    first, activation, peers = calls[0], case.activation, _peers_of(case)
    function: Callable[..., Tensor] = moe if case.experts else glu
    layout = first.layout() if case.experts else None

    def route() -> Explanation:
        x = first.rows() if case.experts else first.x
        return explain(x, first.w, first.v, first.b, first.c, activation=activation, layout=layout)

    return Trial(
        lambda i: function(*calls[i], activation=activation, layout=layout),
        len(layers),
        bytes_read,
        route,
        lambda: _oracle_of(case, layers[0]),
        lambda peer: peers[peer][0](layers, activation) if peer in peers else {},
    )


@contextmanager
def allowing_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    if (before := matmul.fp32_precision) == "tf32":
        yield
        return
    # This sets both of torch's flags. After setting fp32_precision alone, code that reads this one raises.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


def _checked_variants(peer: str, trial: Trial, oracle: Judge) -> Variants:
    """Those that run and are right. A peer's failure is reported, and does not end the run."""
    working, failure = {}, None
    try:
        variants = trial.variants_of(peer)
    except Exception as error:
        variants, failure = {}, f"{type(error).__name__}: {error}"
    for label, run in variants.items():
        try:
            y = run(0)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            continue
        if peer in LINES or oracle.accepts_peer(y):
            working[label] = run
        else:
            failure = (
                f"its result is wrong, with an error of {oracle.error(y).relative:.2e} ({oracle.yardstick()})"
            )
    if failure:
        outcome = f": {len(working)} of {len(variants)} configurations ran" if working else " is left out"
        tqdm.write(f"{peer}{outcome}; {failure.splitlines()[0]}")
    return working


def measure(case: Case, dtype: torch.dtype, device: str, peers: Sequence[str], rounds: int) -> Result:
    with allowing_tf32() if case.tf32 else nullcontext():
        return _check_and_time(case, trial_of(case, dtype, device), device, peers, rounds)


def _check_and_time(case: Case, trial: Trial, device: str, peers: Sequence[str], rounds: int) -> Result:
    oracle, y, route = trial.oracle(), trial.ours(0), trial.route()
    if not oracle.accepts(y, route.backend):
        raise RuntimeError(f"wrong result for {case}: {oracle.error(y)} ({oracle.yardstick()})")

    entrants: dict[str, Variants] = {OURS: {"": trial.ours}}
    for peer in peers:
        variants = _checked_variants(peer, trial, oracle)
        if len(variants) > _FINALISTS:
            heats = race(variants, trial.rotation, device, rounds=3, window_ms=10)
            variants = {label: variants[label] for label in sorted(heats, key=heats.__getitem__)[:_FINALISTS]}
        if variants:
            entrants[peer] = variants

    contenders = {name + label: run for name, variants in entrants.items() for label, run in variants.items()}
    launched = waiting_for_gpu(contenders, device) if case.experts else []
    times = race(contenders, trial.rotation, device, rounds, launched=launched)
    best = {
        name: min((times[name + label], label) for label in variants) for name, variants in entrants.items()
    }
    return Result(
        case,
        route.kernel or route.backend,
        y.nbytes + trial.bytes_read,
        {name: time for name, (time, _) in best.items()},
        {
            name: oracle.error(entrants[name][label](0)).relative
            for name, (_, label) in best.items()
            if name not in LINES
        },
        {name: label for name, (_, label) in best.items() if label},
        launched,
    )
