"""Seeded cases, whose failure prints the seed."""

import random
from contextlib import contextmanager

import torch


def size(draw, limit):
    """Half of them lie at or beside the edge of some tile."""
    edge = draw.choice([8, 64, 96, 128]) * draw.randint(1, 4) + draw.randint(-1, 1)
    return min(limit, draw.choice([edge, round(limit ** draw.random())]))


@contextmanager
def case(seed):
    torch.manual_seed(seed)
    try:
        yield random.Random(seed)
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"the case with seed {seed} fails") from error
