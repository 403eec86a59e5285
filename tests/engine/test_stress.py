"""Drawn cases of every kind: as many as `--stress` asks for on a GPU, and a few on the CPU.

A failure names its case's seed. A block has the same cases whatever `--stress` is.
"""

import math
import time
from contextlib import nullcontext

import pytest
import stress_report
import torch
from experts import require_expert_kernels
from stress_blocks import Block
from stress_kinds import KINDS
from verdicts import Verdicts

from cutlass_glu._bench.measure import allowing_tf32

BLOCK_CASES = {"cuda": 100, "cpu": 10}
SEEDS_FOR_A_KIND = 10**8


def pytest_generate_tests(metafunc):
    """The kinds take turns, so that a run that is cut short still has the whole mix."""
    blocks = []
    for name, kind in KINDS.items():
        count = max(
            2, math.ceil(metafunc.config.getoption("stress") * kind.percent / 100 / BLOCK_CASES["cuda"])
        )
        blocks += [(number / count, name, number) for number in range(count)]
    on_cpu = [("cpu", name, number) for name in KINDS for number in range(2)]
    on_gpu = [pytest.param("cuda", *block, marks=pytest.mark.gpu) for _, *block in sorted(blocks)]
    metafunc.parametrize(("where", "name", "number"), on_cpu + on_gpu)


def test_a_block(where, name, number, record_property):
    kind, count, is_replayed = KINDS[name], BLOCK_CASES[where], number % 8 == 1
    if where == "cuda" and kind.needs_hopper:
        require_expert_kernels()
    first, start = [*KINDS].index(name) * SEEDS_FOR_A_KIND + number * count, time.perf_counter()
    precision = allowing_tf32() if name == "tf32" else nullcontext()
    # A kernel is forced for one thread, so the backward must run there too.
    with Verdicts() as verdicts, precision, torch.autograd.set_multithreading_enabled(False):
        block = Block(kind, range(first, first + count), where)
        block.judge_in_a_graph() if is_replayed else block.judge_inside_guard_bands()
        tally = {
            "device": where,
            "kind": name,
            "cases": count,
            "chained": sum(link.follows or link.case.is_passed_on for link in block.links),
            "replayed": count * is_replayed,
            "kernels": sorted({link.case.kernel for link in block.links} - {None}),
        }
        try:
            verdicts.read()
        finally:
            measured = {"share": verdicts.largest_share, "seconds": time.perf_counter() - start}
            record_property(stress_report.PROPERTY, tally | measured)
