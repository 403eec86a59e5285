"""The ways to train a whole gated MLP. Each gets its weights beforehand, in the form that suits it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import gated_mlp
from .reference import Mlp, eager_mlp


class Trainer(NamedTuple):
    forward: Callable[[Mlp], Any]
    layout: str | None = None


def _ours(activation: str, layout: str | None = None, recompute: bool = False) -> Trainer:
    def forward(mlp: Any) -> Tensor:
        x, w, v, b, c, down, down_bias = mlp
        return gated_mlp(
            x, w, v, down, b, c, down_bias, activation=activation, layout=layout, recompute=recompute
        )

    return Trainer(forward, layout)


def _compile(activation: str) -> dict[str, Trainer]:
    torch.compiler.reset()  # Past its limit of recompilations, torch.compile would quietly run eager.
    compiled = partial(torch.compile(eager_mlp, dynamic=False, fullgraph=True), activation=activation)
    return {"compile": Trainer(compiled), "compile, merged": Trainer(compiled, "gate_first")}


def _liger(activation: str) -> dict[str, Trainer]:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    def forward(mlp: Any) -> Tensor:
        y = LigerSiLUMulFunction.apply(F.linear(mlp.x, mlp.w, mlp.b), F.linear(mlp.x, mlp.v, mlp.c))
        return F.linear(y, mlp.down, mlp.down_bias)

    return {"liger": Trainer(forward)} if activation == "silu" else {}


def _quack(activation: str) -> dict[str, Trainer]:
    from quack.mlp import mlp_func

    def forward(mlp: Mlp) -> Any:
        return mlp_func(mlp.x, mlp.w, mlp.down, "swiglu", mlp.b, mlp.down_bias, tuned=False)

    return {"quack": Trainer(forward, "interleaved")} if activation == "silu" else {}


def our_trainers(activation: str) -> dict[str, Trainer]:
    return {
        "ours": _ours(activation),
        "ours, merged": _ours(activation, "gate_first"),
        "ours, recompute": _ours(activation, recompute=True),
    }


# By their names in PEERS.
TRAINING_PEERS: dict[str, Callable[[str], dict[str, Trainer]]] = {
    "eager": lambda activation: {"eager": Trainer(partial(eager_mlp, activation=activation))},
    "compile": _compile,
    "liger": _liger,
    "quack": _quack,
}
