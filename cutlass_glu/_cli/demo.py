"""Run a dense, a routed and a float8 layer, check each against float64, and time it beside eager PyTorch."""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import explain, glu, moe
from .._bench.expert_reference import ExpertOracle, ExpertTensors, eager_experts
from .._bench.float8_reference import Float8Oracle, quantised
from .._bench.measure import rotating_experts
from .._bench.reference import Judge, Oracle, Tensors, eager, eager_merged, merged, random_layer
from .._bench.suites import expert_case
from .._bench.timing import race, rotation_length, sets_to_exceed_cache
from .._engine.routing import Explanation
from .._gates.definition import DEFINED, find_activation
from .._spec.layer import Layer
from .._spec.layouts import halves
from .._spec.routed import Routed
from .real_layer import capture_layer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="run one gated layer of this transformers model instead, on its own activations",
    )


def _split(layer: Tensors, layout: str | None) -> Tensors:
    if layout is None:
        return layer
    biases = (None, None) if layer.b is None else halves(layer.b, layout)
    return Tensors(layer.x, *halves(layer.w, layout), *biases)


def _copies(layer: Tensors, in_float8: bool = False) -> list[Tensors]:
    return [
        Tensors._make(None if tensor is None else tensor.clone() for tensor in layer)
        for _ in range(rotation_length(layer, in_float8))
    ]


class _Subject(NamedTuple):
    """`ours` and `eager` take the index of one of `rotation` copies of the layer."""

    problem: str
    ours: Callable[[int], Tensor]
    eager: Callable[[int], Tensor]
    rotation: int
    route: Explanation
    oracle: Judge
    rival: str = "eager"
    graphs: bool = True


def _dense(call: Layer, activation: str) -> _Subject:
    layer, layout = Tensors(call.x, call.w, call.v, call.b, call.c), call.layout
    layers = [layer, *_copies(layer)[1:]]
    rivals = _copies(merged(_split(layer, layout), "gate_first")) if layout else layers
    return _Subject(
        _problem(call, activation),
        lambda i: glu(*layers[i], activation=activation, layout=layout),
        lambda i: (eager_merged if layout else eager)(rivals[i], activation),
        len(layers),
        explain(*layer, activation=activation, layout=layout),
        Oracle(_split(layer, layout), activation, one_gemm=bool(layout)),
    )


def _experts(call: Routed, activation: str) -> _Subject:
    (x, w, v, b, c, down, down_bias, _, layout, *_), ids, weights, *_ = call
    layer = ExpertTensors(x, w, v, down, ids, weights, b, c, down_bias)
    layers = [layer] + [
        ExpertTensors._make(None if tensor is None else tensor.clone() for tensor in layer)
        for _ in range(sets_to_exceed_cache(len(w) * layer.expert_bytes(), x.device) - 1)
    ]
    return _Subject(
        _problem(call, activation),
        lambda i: moe(*layers[i], activation=activation, layout=layout),
        lambda i: eager_experts(layers[i], activation, layout, x.dtype),
        len(layers),
        explain(layer.rows(), w, v, b, c, activation=activation, layout=layout),
        ExpertOracle(layer, activation, layout),
        rival="a loop over the experts",
        graphs=False,  # None can hold a loop over the experts that were chosen.
    )


def _float8(layer: Tensors, activation: str) -> _Subject:
    layers = quantised(_copies(layer, in_float8=True), "blocks")
    calls = [one.arguments() for one in layers]
    return _Subject(
        f"{_problem(Layer(*layer), activation)}, float8 weights with block scales",
        lambda i: glu(*calls[i], activation=activation),
        lambda i: eager(layers[i].wide, activation),
        len(layers),
        explain(*calls[0], activation=activation),
        Float8Oracle(layers[0], activation),
        rival="eager in 16 bits",
    )


def _problem(call: Layer | Routed, activation: str) -> str:
    layer = call.layer if isinstance(call, Routed) else call
    weights = (
        f"w {list(layer.w.shape)} as {layer.layout}" if layer.layout else f"w and v {list(layer.w.shape)}"
    )
    choices = f", top-k {call.expert_ids.shape[-1]}" if isinstance(call, Routed) else ""
    gate = activation if len(activation) <= 60 else f"{activation[:57]}..."
    return f"x {list(layer.x.shape)}, {weights}{choices}, {gate}, {layer.x.dtype}"


def _random_subjects(dtype: torch.dtype, device: str) -> Iterator[tuple[str, _Subject]]:
    """Each with its description."""
    tokens = 4096 if device == "cuda" else 128

    def dense(dtype: torch.dtype) -> Tensors:
        return random_layer(tokens, 896, 4864, bias=False, dtype=dtype, device=device)

    def routed() -> Routed:
        case = expert_case("demo", "random", tokens, 1024, 512, 32, 8)
        x, w, _, down, ids, weights, *_ = rotating_experts(case, dtype, device)[0]
        return Routed(Layer(x, w, None, None, None, down, layout="gate_first"), ids, weights)

    shaped = "random weights, in the shape of"
    yield f"dense: {shaped} a 0.5B language model's MLP", _dense(Layer(*dense(dtype)), "silu")
    yield f"routed: {shaped} a 1B mixture's experts", _experts(routed(), "silu")
    yield f"float8: {shaped} a 0.5B language model's MLP", _float8(dense(torch.bfloat16), "silu")


def _subject_of_model(name: str, dtype: torch.dtype, device: str) -> tuple[str, _Subject]:
    source, call = capture_layer(name, dtype, device)
    given = (call.layer if isinstance(call, Routed) else call).activation
    activation = given if given in DEFINED else find_activation(given).name
    return source, _experts(call, activation) if isinstance(call, Routed) else _dense(call, activation)


def _show(source: str, subject: _Subject, device: str) -> bool:
    """Returns whether the result is correct."""
    print(f"\nlayer     {source}")
    print(f"problem   {subject.problem}")
    y, route, oracle = subject.ours(0), subject.route, subject.oracle
    print(f"backend   {route.backend} ({route.kernel or '; '.join(route.reasons)})")

    correct = oracle.accepts(y, route.backend)
    verdict = "correct" if correct else "WRONG"
    print(f"error     {oracle.error(y).relative:.2e} against float64 ({oracle.yardstick()}): {verdict}")

    contenders = {"ours": subject.ours, "eager": subject.eager}
    times = race(contenders, subject.rotation, device, rounds=5, graphs=subject.graphs)
    ours, theirs = times["ours"], times["eager"]
    print(f"time      {ours:.1f} us ({subject.rival}: {theirs:.1f} us): {theirs / ours:.2f}x")
    return correct


def run(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    torch.manual_seed(0)
    name = arguments.model
    subjects = [_subject_of_model(name, dtype, device)] if name else _random_subjects(dtype, device)
    print(f"device    {torch.cuda.get_device_name() if on_gpu else 'CPU'}")
    verdicts = [_show(source, subject, device) for source, subject in subjects]
    return 0 if all(verdicts) else 1
