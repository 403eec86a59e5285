"""Run one layer, check it against float64, and time it beside eager PyTorch."""

import argparse

import torch

from .. import explain, glu
from .._bench.reference import Oracle, Tensors, converted, eager, random_layer
from .._bench.timing import race, rotation_length
from .real_layer import capture_layer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="take the weights and activations of a gated layer from this Hugging Face model",
    )


def run(arguments: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    torch.manual_seed(0)
    if arguments.model:
        source, layer, activation = capture_layer(arguments.model)
        layer = converted(layer, dtype, device)
    else:
        source, activation = "random weights, in the shape of a 0.5B language model's MLP", "silu"
        layer = random_layer(4096 if on_gpu else 128, 896, 4864, bias=False, dtype=dtype, device=device)
    print(f"layer     {source}")
    print(f"problem   x {list(layer.x.shape)}, w and v {list(layer.w.shape)}, {activation}, {dtype}")
    print(f"device    {torch.cuda.get_device_name() if on_gpu else 'CPU'}")

    y = glu(*layer, activation=activation)
    route = explain(*layer, activation=activation)
    print(f"backend   {route.backend} ({route.kernel or '; '.join(route.reasons)})")

    oracle = Oracle(layer, activation)
    correct = oracle.accepts(y, route.backend)
    error, eager_error = oracle.error(y).relative, oracle.eager_error.relative
    verdict = "correct" if correct else "WRONG"
    print(f"error     {error:.2e} against float64 (eager: {eager_error:.2e}): {verdict}")

    layers = [
        Tensors._make(None if tensor is None else tensor.clone() for tensor in layer)
        for _ in range(rotation_length(layer))
    ]
    times = race(
        {
            "ours": lambda i: glu(*layers[i], activation=activation),
            "eager": lambda i: eager(layers[i], activation),
        },
        len(layers),
        device,
        rounds=5,
    )
    ours, theirs = times["ours"], times["eager"]
    print(f"time      {ours:.1f} us (eager: {theirs:.1f} us): {theirs / ours:.2f}x")
    return 0 if correct else 1
