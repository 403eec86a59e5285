from pathlib import Path

import pytest
import torch
from support import mlp, run_python, step

from cutlass_glu._bench.reference import GradientOracle

RANKS = Path(__file__).parents[1] / "ranks.py"


def test_two_ranks_on_gloo():
    assert run_python(RANKS, "cpu", ranks=2).count("passed") == 2


@pytest.mark.gpu
def test_one_rank_on_nccl(dual_gemm):
    assert "passed" in run_python(RANKS, "cuda", ranks=1)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1024, 1366])
def test_each_of_two_shards_through_the_kernel(dual_gemm, n):
    tensors = mlp(300, 256, n, "cuda")._replace(down_bias=None)
    dims, dout = {"w": 0, "v": 0, "b": 0, "c": 0, "down": 1}, torch.randn_like(tensors.x)
    first, last = (
        step(
            tensors._replace(
                **{name: getattr(tensors, name).chunk(2, dim)[rank] for name, dim in dims.items()}
            ),
            dout,
        )
        for rank in range(2)
    )
    joined = {
        name: torch.cat([first[name], last[name]], dims[name]) if name in dims else first[name] + last[name]
        for name in first
    }
    assert GradientOracle(tensors, "silu", dout).faults(joined) == []
