"""Seeded cases."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    """A call, apart from its check. Neither makes the host wait."""

    x: torch.Tensor
    run: Callable  # From x to the results by name.
    check: Callable  # Of x and those results. It reads its inputs anew each time.
    kernel: str | None = None  # To be forced.
    per_token: tuple = ()  # Other inputs whose rows go with those of x.
    offsets: torch.Tensor | None = None
    width: int = 0  # Of the result `out`, if that may be the next case's x.
    is_passed_on: bool = False  # Whether `run` first sends x through another call.

    def judge(self):
        self.check(self.x, self.run(self.x))


def size(draw, limit):
    """Half of them lie at or beside the edge of some tile."""
    edge = draw.choice([8, 64, 96, 128]) * draw.randint(1, 4) + draw.randint(-1, 1)
    return min(limit, draw.choice([edge, round(limit ** draw.random())]))


def seeded(seed, device):
    """`torch.manual_seed` would record a traceback for each kind of device that is not in use."""
    (torch.cuda.manual_seed if device == "cuda" else torch.default_generator.manual_seed)(seed)
    return random.Random(seed)
