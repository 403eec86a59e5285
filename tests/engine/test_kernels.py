"""Every kernel of the forward, forced in turn."""

import itertools

import pytest
import torch
from launches import require
from support import (
    ACTIVATIONS,
    HALVES,
    KERNELS,
    LAYOUTS,
    assert_accurate,
    assert_rounded_once,
    kernels_for,
    layer,
    poison_next_output,
)

from cutlass_glu import explain, glu
from cutlass_glu._bench.reference import Oracle, converted, eager
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel

pytestmark = pytest.mark.gpu


@pytest.fixture(params=kernels_for(Pass.FORWARD))
def kernel(request):
    require(request.param)
    with forced_kernel(request.param):
        assert explain(*layer(300, 512, 520, "cuda")).kernel == request.param
        yield request.param


def splits_k(kernel):
    return int(kernel[-1]) if "cluster" in kernel else 1


def test_every_activation_dtype_layout_and_bias(kernel):
    k = max(256, 64 * splits_k(kernel))
    for dtype, bias, activation in itertools.product(HALVES, (False, True), ACTIVATIONS):
        tensors = layer(300, k, 520, "cuda", dtype, bias)
        oracle = Oracle(tensors, activation)
        for layout in LAYOUTS:
            assert_accurate(tensors, activation, layout, oracle)


EDGES = [
    (1, 512, 8),
    (1, 520, 1),
    (7, 576, 1365),
    (17, 1000, 2730),
    (129, 584, 100),
    (385, 512, 3416),
    (65, 517, 97),
]


def test_ragged_edges(kernel):
    for (m, k, n), dtype in zip(EDGES, itertools.cycle(HALVES)):
        tensors = layer(m, k, n, "cuda", dtype)
        exact = eager(converted(tensors, torch.float64), "silu")
        poison_next_output(exact.to(dtype))
        assert_rounded_once(glu(*tensors), exact)


@pytest.mark.parametrize("kernel", [name for name in KERNELS if "flexible" in name], indirect=True)
def test_every_width_of_a_flexible_tile(kernel):
    for m in range(39, 200, 8):
        tensors = layer(m, 136, 200, "cuda")
        assert_rounded_once(glu(*tensors), eager(converted(tensors, torch.float64), "silu"))


@pytest.mark.parametrize("kernel", [name for name in KERNELS if "flexible" in name], indirect=True)
def test_a_short_last_wave_of_flexible_tiles(kernel):
    """It is cut into tiles of fewer tokens."""
    sms = torch.cuda.get_device_properties().multi_processor_count
    for m, waves, left_over in itertools.product((131, 272, 395), (1, 2), (5, 700)):
        tile_rows = -(-m // int(kernel.split("_")[2].partition("x")[0]))
        tensors = layer(m, 200, waves * sms // tile_rows * 64 + left_over, "cuda")
        tensors.x[-1] = tensors.x[0]
        exact = eager(converted(tensors, torch.float64), "silu")
        poison_next_output(exact.bfloat16())
        assert_rounded_once(y := glu(*tensors), exact)
        assert torch.equal(y[-1], y[0])


def test_many_waves_give_the_same_bits_wherever_a_token_stands(kernel):
    tensors = layer(4500, 520, 3000, "cuda")
    tensors.x[[1111, 4499]] = tensors.x[0].clone()
    y = assert_accurate(tensors)
    assert torch.equal(y[[1111, 4499]], y[[0, 0]])
    assert all(torch.equal(glu(*tensors), y) for _ in range(3))


def test_each_bias_alone(kernel):
    tensors = layer(70, 512, 264, "cuda")
    assert_accurate(tensors._replace(b=None))
    assert_accurate(tensors._replace(c=None))


def test_a_single_k_tile(kernel):
    tensors = layer(3000, 8, 1600, "cuda")
    if splits_k(kernel) == 1:
        assert_accurate(tensors)
    else:
        with pytest.raises(RuntimeError, match="forced kernel cannot run this shape"):
            glu(*tensors)


def test_neighbouring_memory_is_not_read(kernel):
    """Each operand is a window of a matrix of NaN."""

    def framed(tensor):
        frame = tensor.new_full((tensor.shape[0] + 2, 544), torch.nan)
        return frame[1:-1, 8:525].copy_(tensor)

    tensors = layer(37, 517, 203, "cuda")
    windows = tensors._replace(x=framed(tensors.x), w=framed(tensors.w), v=framed(tensors.v))
    assert explain(*windows).copies == ()
    assert_accurate(windows)
