"""One launch of any GEMM kernel, whose inputs are all windows of one matrix."""

import pytest
import torch
from support import KERNELS

from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._engine.library import native
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._spec.layer import Layer

K = 512  # Enough for the widest split.


def runs_here(kernel):
    return not kernel.startswith("sm90") or torch.cuda.get_device_capability() == (9, 0)


def require(kernel):
    if not runs_here(kernel):
        pytest.skip("this kernel needs Hopper")


def pass_of(kernel):
    return Pass(native.KERNEL_PASSES[KERNELS.index(kernel)])


def takes_low_rank(kernel):
    return "pingpong" in kernel


def pool_shape(m, n):
    return 2 * max(m, n, K) + 2, max(n + -n % 8, K)


def launch(kernel, pool, m, n):
    """Its results, stacked. A kernel that can take a low-rank term gets one."""
    purpose, activation = pass_of(kernel), find_activation("silu")
    first, second = pool[2:].chunk(2)
    results = pool.new_empty(1 if purpose is Pass.FORWARD else 3, m, n)
    writes = (None, None, *results)[-3:]
    with forced_kernel(kernel):
        if purpose is Pass.DOWN:
            branches = first[:m, :n], second[:m, :n]
            assert passes.run_down(activation, "dual_gemm", first[:m, :K], second[:K, :n], branches, writes)
        else:
            layer = Layer(first[-m:, :K], first[:n, :K], second[:n, :K], pool[0, :n], pool[1, :n])
            if takes_low_rank(kernel):
                layer = layer._replace(low_x=layer.x[:, 8:24], low_w=layer.w[:, 8:24], low_v=layer.v[:, 8:24])
            assert passes.run_pass(layer, activation, "dual_gemm", purpose, writes, second[:m, :n])
    return results
