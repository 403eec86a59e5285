"""One launch of a TF32 kernel, against float64 on inputs that TF32 holds exactly."""

import torch
import torch.nn.functional as F
from experts import framed
from launches import pass_of
from support import layer, poison_next_output

from cutlass_glu._bench.reference import gated, merged
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._spec.layer import Layer


def assert_tf32_is_right(kernel, m, k, n, activation="silu", layout=None, bias=True):
    drawn = layer(m, k, n, "cuda", torch.float16, bias)
    x, w, v, b, c = (None if one is None else one.double() for one in drawn)
    branches = F.linear(x, w, b), F.linear(x, v, c)
    expected = gated(activation, *branches)
    stored = [None if one is None else one.float() for one in merged(drawn, layout)]
    stored[:3] = [None if one is None else framed(one) for one in stored[:3]]
    saves = pass_of(kernel) is Pass.SAVE
    poison_next_output(expected.float())
    with forced_kernel(kernel):
        found = passes.forward(Layer(*stored, activation=activation, layout=layout), "dual_gemm", saves)
    exact = (expected, *branches) if saves else expected
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4, check_dtype=False)
