"""Times contenders against each other."""

import itertools
import math
import random
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

import torch
from torch.profiler import ProfilerActivity, profile

from .reference import Tensors

Contender: TypeAlias = Callable[[int], object]  # Runs on the input set with this index.

ROUNDS = 12
WINDOW_MS = 50.0  # A shorter one ends before the power limiter has settled.
_MAX_ROTATION = 256


def sets_to_exceed_cache(size: int, device: torch.device) -> int:
    """How many input sets of `size` bytes it takes to exceed L2 several times over."""
    if device.type != "cuda":
        return 1
    cache: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(math.ceil(4 * cache / size), _MAX_ROTATION)


def rotation_length(layer: Tensors, in_float8: bool = False) -> int:
    size = layer.bytes_read(in_float8)
    return max(2 if layer.x.is_cuda else 1, sets_to_exceed_cache(size, layer.x.device))


def waiting_for_gpu(contenders: Mapping[str, Contender], device: str) -> list[str]:
    """Those that read a result on the host, which no graph can hold."""

    def waits(contender: Contender) -> bool:
        contender(0)  # Only a first call may wait, to load or tune a kernel.
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                contender(0)
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                return True
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return False

    return [name for name, contender in contenders.items() if device == "cuda" and waits(contender)]


def _gpu_milliseconds(run: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # Keeps the GPU busy while the timed runs are queued.
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def _gpu_timer(run: Callable[[], object], calls: int, window_ms: float) -> Callable[[], float]:
    """Each `run` makes `calls` calls."""
    repeats = math.ceil(window_ms / _gpu_milliseconds(run, 1))

    def microseconds() -> float:
        nonlocal repeats
        while (elapsed := _gpu_milliseconds(run, repeats)) < window_ms:
            repeats = math.ceil(1.1 * repeats * window_ms / elapsed)
        return 1e3 * elapsed / (repeats * calls)

    return microseconds


def _eager_timer(contender: Contender, rotation: int, window_ms: float) -> Callable[[], float]:
    indices = itertools.cycle(range(rotation))
    return _gpu_timer(lambda: contender(next(indices)), 1, window_ms)


def _graph_timer(
    contender: Contender, rotation: int, window_ms: float, pool: tuple[int, int]
) -> Callable[[], float]:
    def capture(calls: int) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which empties the allocator's cache and so takes longer than a short race.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool)  # type: ignore[arg-type]
        try:
            for call in range(calls):
                contender(call % rotation)
        finally:
            graph.capture_end()
        return graph

    contender(0)
    calls, graph = rotation, capture(rotation)
    # A graph must be long enough that starting it is no part of the time.
    if (repeats := math.ceil(0.4 / _gpu_milliseconds(graph.replay, 1))) > 1:
        calls *= repeats
        graph = capture(calls)
    return _gpu_timer(graph.replay, calls, window_ms)


def _wall_timer(contender: Contender, rotation: int, window_ms: float) -> Callable[[], float]:
    def microseconds() -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < window_ms / 1e3 or calls == 0:
            contender(calls % rotation)
            calls += 1
        return 1e6 * elapsed / calls

    contender(0)
    return microseconds


def _medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


_capture_streams: dict[int, torch.cuda.Stream] = {}  # One a device: cuBLAS keeps a workspace for each stream.


def race(
    contenders: Mapping[str, Contender],
    rotation: int,
    device: str,
    rounds: int = ROUNDS,
    window_ms: float = WINDOW_MS,
    graphs: bool = True,
    launched: Collection[str] = (),
) -> dict[str, float]:
    """Median microseconds a call, over shuffled rounds.

    On a GPU these are by default CUDA-graph replays, but for the contenders named in `launched`.
    """
    if device != "cuda" or not graphs:
        timer = _eager_timer if device == "cuda" else _wall_timer
        return _medians({name: timer(run, rotation, window_ms) for name, run in contenders.items()}, rounds)
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_streams.setdefault(torch.cuda.current_device(), torch.cuda.Stream())):
        pool = torch.cuda.graph_pool_handle()
        timers = {
            name: _eager_timer(run, rotation, window_ms)
            if name in launched
            else _graph_timer(run, rotation, window_ms, pool)
            for name, run in contenders.items()
        }
        times = _medians(timers, rounds)
    del timers
    torch.cuda.empty_cache()  # Returns the graphs' pool.
    return times


def host_race(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median microseconds of wall time a call, for a problem so small that the GPU keeps up with the host."""
    timers = {name: _wall_timer(lambda _, call=call: call(), 1, WINDOW_MS) for name, call in calls.items()}  # type: ignore[misc]
    return _medians(timers, rounds)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length


def busy_microseconds(contender: Contender, rotation: int, calls: int) -> float:
    """For how long, in each call, the GPU runs anything. A slow host adds nothing to that."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for call in range(calls):
            contender(call % rotation)
        torch.cuda.synchronize()
    spans = [event.time_range for event in trace.events() if event.device_type.name == "CUDA"]
    return covered((span.start, span.end) for span in spans) / calls


def peak_bandwidth() -> float:
    """Bytes a microsecond: the better of a large copy and a large read."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    times = race({"copy": lambda _: target.copy_(source), "read": lambda _: source.sum()}, 1, "cuda", 3)
    return max(2 * source.nbytes / times["copy"], source.nbytes / times["read"])
