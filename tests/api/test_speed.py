"""Wall time with Python, on a GPU that nothing else is using."""

import time

import pytest
import torch
from support import layer

from cutlass_glu import glu
from cutlass_glu._bench.reference import eager
from cutlass_glu._bench.timing import race

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("m", [1, 8, 64, 1789, 2012])
def test_small_and_odd_batches_are_no_slower_than_eager(m):
    layers = [layer(m, 2048, 8192, "cuda", bias=False) for _ in range(4)]
    contenders = {"ours": lambda i: glu(*layers[i]), "eager": lambda i: eager(layers[i], "silu")}
    times = race(contenders, len(layers), "cuda", rounds=3, graphs=False)
    print(f"M = {m}: {times['ours']:.1f} microseconds, and eager {times['eager']:.1f}")
    assert times["ours"] <= times["eager"]


def test_a_new_m_does_not_stall(dual_gemm):
    x, *weights = layer(2048, 2048, 8192, "cuda", bias=False)
    glu(x, *weights)
    longest = 0
    for m in range(1, 2048, 13):
        torch.cuda.synchronize()
        start = time.perf_counter()
        glu(x[:m], *weights)
        torch.cuda.synchronize()
        longest = max(longest, time.perf_counter() - start)
    print(f"The longest call took {1e3 * longest:.1f} ms")
    assert longest < 0.1  # The driver may load a kernel. Tuning or compiling one takes seconds.
