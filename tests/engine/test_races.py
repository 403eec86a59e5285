"""Kernels beside, after and among other kernels."""

import itertools
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from launches import launch, pool_shape, require, runs_here
from support import HALVES, KERNELS, layer

from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._spec.layer import Layer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tf32")]

THREADS, LAUNCHES = 4, 100_000


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_early_kernel_reads_nothing_that_is_still_being_written(kernel):
    m, n, writer = 200, 264, "sm90_pingpong_128x96x64"
    require(writer)
    rows, columns = pool_shape(m, n)
    # With a long K and few tiles, the writer leaves SMs free for the next kernel long before it writes.
    source = Layer(*layer(rows, 32768, columns, "cuda"))
    pool = source.x.new_empty(rows, columns)

    def write_and_read(between):
        pool.fill_(torch.nan)
        with forced_kernel(writer):
            assert passes.run_pass(
                source, find_activation("silu"), "dual_gemm", Pass.FORWARD, (None, None, pool)
            )
        between()
        return launch(kernel, pool, m, n)

    expected = write_and_read(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = write_and_read(lambda: None)
    assert expected.isfinite().all()
    for _ in range(3):
        graph.replay()
        assert torch.equal(results, expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def occupy_sms(stop):
    matrix = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    with torch.cuda.stream(torch.cuda.Stream()):
        while not stop.is_set():
            for _ in range(8):
                (matrix @ matrix).softmax(1)
                torch.cuda._sleep(100_000)  # Takes one SM from a persistent grid.
            torch.cuda.current_stream().synchronize()


def test_many_launches_from_several_threads_and_streams():
    cases = []
    for kernel, (m, n), dtype in itertools.product(
        filter(runs_here, KERNELS), [(37, 203), (900, 1600)], HALVES
    ):
        pool = (torch.randn(pool_shape(m, n), device="cuda") / 4).to(dtype)
        cases.append(((kernel, pool, m, n), launch(kernel, pool, m, n)))
    assert all(expected.isfinite().all() for _, expected in cases)
    streams = [[torch.cuda.Stream(), torch.cuda.Stream()] for _ in range(THREADS)]

    def mismatches(thread, count):
        draw, found = random.Random(thread + count), 0
        for stream in streams[thread]:
            with torch.cuda.stream(stream):
                differs = torch.zeros((), dtype=torch.int64, device="cuda")
                for _ in range(count // 2 // 4):
                    drawn = draw.choices(cases, k=4)  # Back to back, so that each starts early.
                    for result, (_, expected) in zip(
                        [launch(*case) for case, _ in drawn], drawn, strict=True
                    ):
                        differs += (result != expected).any()
                        result.fill_(torch.nan)  # Its memory goes to a later launch.
                found += differs.item()
        return found

    stop = threading.Event()
    with ThreadPoolExecutor(THREADS + 1) as threads:

        def run(count):
            assert [*threads.map(mismatches, range(THREADS), [count // THREADS] * THREADS)] == [0] * THREADS
            return torch.cuda.memory_allocated(), resident_bytes()

        neighbour = threads.submit(occupy_sms, stop)
        try:
            before, after = run(8000), run(LAUNCHES)
        finally:
            stop.set()
        neighbour.result()
    assert after[0] - before[0] < 32 * 2**20  # The neighbour's results come and go.
    assert after[1] - before[1] < 100 * LAUNCHES
