"""One launch of any GEMM kernel, whose inputs are all windows of one matrix."""

from functools import cache

import pytest
import torch
from support import EXPERT_GRADIENT_PASSES, EXPERT_PASSES, KERNELS, kernels_for

from cutlass_glu import Float8Weight, gated_mlp, glu, moe
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import experts, passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._engine.library import native
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._spec.layer import Layer
from cutlass_glu._spec.routed import Routed

K = 512  # Enough for the widest split. Float8 needs twice that.


def runs_here(kernel):
    return not kernel.startswith("sm90") or torch.cuda.get_device_capability() == (9, 0)


def require(kernel):
    if not runs_here(kernel):
        pytest.skip("this kernel needs Hopper")


def pass_of(kernel):
    return Pass(native.KERNEL_PASSES[KERNELS.index(kernel)])


def takes_low_rank(kernel):
    return ("pingpong" in kernel or "flexible" in kernel) and kernel in kernels_for(*Pass)


def pool_shape(m, n):
    return 2 * max(m, n, K) + 2, max(n + -n % 8, 2 * K)


@cache
def expert_ids(m, device):
    """For four experts, and one that is absent."""
    return (torch.arange(2 * m).view(m, 2) % 5).to(device)


def launch_experts(purpose, pool, m):
    """With the ids at hand, no kernel of torch's comes between the pool's writer and ours."""
    rows = pool[: 12 * 64].view(3, 4, 64, -1)
    w, v, down = rows[0, ..., :K], rows[1, ..., :K], rows[2, ..., :64]
    if purpose is Pass.EXPERT_UP_BY_K:
        w, v = (part.unflatten(0, (4, 128))[..., :64].mT for part in pool[:1024].chunk(2))
    down = down.mT if purpose in (Pass.EXPERT_DOWN_BY_K, Pass.EXPERT_BRANCHES) else down
    x, biases = pool[-m:, : w.shape[2]], rows[:, :, 0, :64]
    routing = expert_ids(m, pool.device), pool[-4:].view(-1)[: 2 * m].view(m, 2)
    if purpose in EXPERT_PASSES:
        return moe(x, w, v, down, *routing, *biases)
    routed = Routed(Layer(x, w, v, *biases[:2], down, biases[2], "silu"), *routing)
    needs = [tensor is not None and tensor.is_floating_point() for tensor in routed.tensors()]
    found = experts.gradients(routed, pool[:m, :64], None, needs, "dual_gemm")
    return torch.cat([gradient.flatten() for gradient in found])


@cache
def float8_data(device):
    """The pool's own bytes would hold NaN."""
    return torch.randn(4096, 1024, device=device).to(torch.float8_e4m3fn)


def launch_float8(purpose, pool, m, n, by_block):
    """The scales are the pool's too."""

    def weight(rows, columns, *experts):
        data = float8_data(pool.device)[: rows * max([1, *experts]), :columns].unflatten(0, (*experts, rows))
        height, width = (-(-rows // 128), -(-columns // 128)) if by_block else (rows, 1)
        return Float8Weight(data, pool[:height, :width].expand(*experts, -1, -1))

    x = pool[-m:, : 2 * K]
    if purpose is Pass.FORWARD:
        return glu(x, *[weight(n, 2 * K)] * 2, pool[0, :n], activation="sigmoid")
    if purpose is Pass.LINEAR:
        return gated_mlp(
            x, *[weight(2 * K, 2 * K)] * 2, weight(n, 2 * K), None, None, pool[0, :n], activation="sigmoid"
        )
    routing = expert_ids(m, pool.device), pool[-4:].view(-1)[: 2 * m].view(m, 2)
    return moe(x, *[weight(200, 2 * K, 4)] * 2, weight(264, 200, 4), *routing, activation="sigmoid")


def launch_tf32(purpose, pool, m, n):
    """It needs torch to allow TF32. Two of the pool's numbers make one."""
    wide = pool.view(torch.float32)
    layer = Layer(wide[-m:, :K], wide[:n, :K], wide[1 : n + 1, :K], activation="sigmoid")
    found = passes.forward(layer, "dual_gemm", saves=purpose is Pass.SAVE)
    return torch.stack(found) if purpose is Pass.SAVE else found


def launch(kernel, pool, m, n):
    """Its results, stacked. A kernel that can take a low-rank term gets one."""
    purpose, activation = pass_of(kernel), find_activation("silu")
    if "float8" in kernel:
        with forced_kernel(kernel):
            return launch_float8(purpose, pool, m, n, by_block="pingpong" not in kernel)
    if "tf32" in kernel:
        with forced_kernel(kernel):
            return launch_tf32(purpose, pool, m, n)
    if purpose in EXPERT_PASSES + EXPERT_GRADIENT_PASSES:
        with forced_kernel(kernel):
            return launch_experts(purpose, pool, m)
    first, second = pool[2:].chunk(2)
    if purpose is Pass.LINEAR:
        weights = first[:K, :K], second[:K, :K], first[:n, :K]
        with forced_kernel(kernel):
            return gated_mlp(first[-m:, :K], *weights, down_bias=pool[0, :n], activation="sigmoid")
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
