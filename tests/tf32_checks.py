"""One launch of a TF32 kernel, against float64 on inputs that TF32 holds exactly."""

import torch
from draws import Case
from elementwise_checks import exact_branches, without_down
from experts import framed
from launches import pass_of
from support import poison_next_output
from verdicts import expect_close

from cutlass_glu._bench.reference import gated, merged
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._spec.layer import Layer


def tf32_case(m, k, n, activation, layout, bias, saves, device="cuda", store_bias=lambda bias: bias):
    drawn = without_down(m, k, n, device, torch.float16, bias)
    stored = [None if one is None else one.float() for one in merged(drawn.layer(), layout)]
    stores = (framed, framed, framed, store_bias, store_bias)
    stored = [None if one is None else store(one) for store, one in zip(stores, stored, strict=True)]

    def run(x):
        layer = Layer(x, *stored[1:], activation=activation, layout=layout)
        found = passes.forward(layer, "dual_gemm" if x.is_cuda else "auto", saves)
        return dict(zip(("out", "gate", "value"), found, strict=True)) if saves else {"out": found}

    def check(x, results):
        branches = exact_branches(drawn._replace(x=x))
        exact = gated(activation, *branches), *branches
        for (name, found), expected in zip(results.items(), exact, strict=False):
            expect_close(found, expected, 1e-4, 1e-4, name)

    return Case(stored[0], run, check)


def assert_tf32_is_right(kernel, m, k, n, activation="silu", layout=None, bias=True):
    case = tf32_case(m, k, n, activation, layout, bias, saves=pass_of(kernel) is Pass.SAVE)
    poison_next_output(case.x[:1, :1].expand(m, n))
    with forced_kernel(kernel):
        case.judge()
