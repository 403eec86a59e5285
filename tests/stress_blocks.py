"""A block of drawn cases. All are launched before any is checked, and the host waits once."""

import os
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from draws import Case, seeded
from experts import free_buffers_of_nan
from guard_bands import Bands, expect_intact
from stress_kinds import Setting
from verdicts import expect_equal, naming

from cutlass_glu import backend
from cutlass_glu._engine.backend import forced_kernel


class Link(NamedTuple):
    name: str
    case: Case
    follows: bool  # Its x is the output of the link before.
    bands: list


@cache
def _stream_and_first_graph():
    """Later graphs share that one's pool, which lasts as long as it does."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, graph


@contextmanager
def _capturing():
    """`torch.cuda.graph` would wait for the GPU, and free all cached memory."""
    (stream, first), graph = _stream_and_first_graph(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=first.pool())
        try:
            yield graph
        finally:
            graph.capture_end()


class Block:
    """It belongs inside `Verdicts`."""

    def __init__(self, kind, seeds, device):
        self._device, self._bands, self.links = device, Bands(), []
        self._graph = None  # Kept until the verdicts have been read.
        self._backend, source = kind.backend if device == "cuda" else "auto", None
        for seed in seeds:
            draw, name = seeded(seed, device), f"the case with seed {seed}"
            is_linked = kind.chains and draw.random() < 0.35
            with naming(name):
                case = kind.draw(Setting(draw, device, self._bands, source, is_linked))
            name += f" (x of {[*case.x.shape]} in {case.x.dtype}, {case.kernel or 'no kernel forced'})"
            self.links.append(Link(name, case, source is not None, self._bands.take()))
            source = case if is_linked and case.width else None

    def _run(self):
        """The x and the results of each."""
        runs = []
        for name, case, follows, bands in self.links:
            x = runs[-1][1]["out"] if follows else case.x
            with naming(name), forced_kernel(case.kernel) if case.kernel else backend(self._backend):
                runs.append((x, case.run(x)))
            bands += self._bands.take()
        return runs

    def _run_back_to_back(self):
        # The host gets ahead, so that kernels start early. Other processes on the GPU have that effect too.
        if self._device == "cuda" and "PYTEST_XDIST_WORKER" not in os.environ:
            torch.cuda._sleep(50_000_000)
        return self._run()

    def _check(self, runs):
        for link, run in zip(self.links, runs, strict=True):
            with naming(link.name):
                link.case.check(*run)
                expect_intact(link.bands)

    def _change_inputs(self):
        for _, case, follows, _ in self.links:
            for tensor in case.per_token if follows else (case.x, *case.per_token):
                rolled = tensor.roll(1, 0)
                tensor.copy_(rolled.neg_() if tensor.is_floating_point() else rolled)
            if case.offsets is not None:
                case.offsets.sub_(1)

    def judge_inside_guard_bands(self):
        with self._bands.allocating(self._device):
            runs = self._run_back_to_back()
        self._check(runs)

    def judge_in_a_graph(self):
        """Here torch allocates, so a call gets the memory that the one before has just freed.

        A CPU has no graphs, and runs the calls again.
        """
        free_buffers_of_nan(self._device)
        runs = self._run_back_to_back()
        with _capturing() if self._device == "cuda" else nullcontext() as self._graph:
            captured = self._run()

        def replay():
            if self._graph is None:
                return self._run()
            self._graph.replay()
            return captured

        for link, (_, results), (_, again) in zip(self.links, runs, replay(), strict=True):
            with naming(link.name):
                for name, result in results.items():
                    expect_equal(again[name], result, f"{name} has other bits in a graph")
        self._change_inputs()
        self._check(replay())
