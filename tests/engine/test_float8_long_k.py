"""The accuracy of the float8 kernels over a long K."""

import pytest
from experts import mixture, require_expert_kernels
from float8_layers import FORMS, assert_right, in_float8, ours
from support import each_half, mlp

pytestmark = pytest.mark.gpu


@each_half
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("k", [4096, 8192, 16384])
def test_a_long_k(dual_gemm, dtype, form, k):
    require_expert_kernels()
    layers = [mlp(m, k, 4096, "cuda", dtype, down=False) for m in (16, 2048)]
    layers += [mlp(512, 256, k, "cuda", dtype), mixture("cuda", dtype, tokens=300, k=k, n=k // 8, h=256)]
    for tensors in layers:
        given, exact = in_float8(tensors, form)
        assert_right(ours(given), exact, dtype, roundings={"w": form, "down": form})
