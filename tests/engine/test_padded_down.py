"""With an odd N and many tokens, the library pads y and a copy of `down` in one launch."""

import pytest
import torch
import torch.nn.functional as F
from elementwise_checks import framed_in_nan
from guard_bands import guard_bands
from support import assert_rounded_once, assert_same, each_half, kernels_launched, misaligned, mlp, run

from cutlass_glu import glu
from cutlass_glu._bench.reference import trainable

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dual_gemm")]

STORED = {
    "packed": lambda down: down,
    "transposed": lambda down: down.T.contiguous().T,
    "a window": framed_in_nan,
    "misaligned": misaligned,
    "one row for all": lambda down: down[:1].expand_as(down),
}


@each_half
@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(("m", "k", "n"), [(256, 8, 1), (300, 72, 131), (1031, 1024, 2730)])
def test_any_strides_of_down(dtype, stored, m, k, n):
    tensors = mlp(m, k, n, "cuda", dtype, bias=False)
    tensors = tensors._replace(down=STORED[stored](tensors.down))
    with guard_bands("cuda"):  # New memory is NaN there, so a missing zero shows.
        out = run(tensors)
    assert_rounded_once(out, F.linear(glu(*tensors.layer()).double(), tensors.down.double()))


def test_float32(hopper, tf32):
    tensors = mlp(300, 72, 131, "cuda", torch.float32, bias=False)
    with guard_bands("cuda"):
        out = run(tensors)
    assert_same(out, F.linear(F.pad(glu(*tensors.layer()), (0, 29)), F.pad(tensors.down, (0, 29))))


def test_a_step_launches_no_copy_of_torchs():
    leaves = trainable(mlp(300, 1024, 2730, "cuda", bias=False))
    dout = torch.randn_like(leaves.x)
    names = kernels_launched(lambda: torch.autograd.grad(run(leaves), [*leaves.given().values()], dout))
    assert sum("row_copy_kernel" in name for name in names) == 3
    assert not any("elementwise" in name for name in names)
