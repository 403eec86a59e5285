"""Checks against float64 that go element by element, and so suit any size."""

import torch
import torch.nn.functional as F
from draws import Case
from guard_bands import Bands, expect_intact
from support import step
from verdicts import Verdicts, expect_close, expect_equal, expect_near_largest

from cutlass_glu._bench.reference import Mlp, eager_mlp, gated, merged, merged_mlp, random_layer, trainable
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine import passes
from cutlass_glu._gates.definition import find_activation
from cutlass_glu._spec.layer import Layer

GUARD = 77.0


def window(like, m, n, fill, offset=8):
    """Rows start `offset` elements past a 16-byte boundary."""
    frame = like.new_full((m + 2, n + -n % 8 + 16), fill)
    return frame[1:-1, offset : offset + n]


def framed_in_nan(matrix):
    return window(matrix, *matrix.shape, torch.nan).copy_(matrix)


def without_down(m, k, n, device, dtype, bias):
    """In half the launches that `mlp` takes."""
    return Mlp(*random_layer(m, k, n, bias=bias, dtype=dtype, device=device))


def widened(tensors):
    return tensors._replace(**{name: tensor.double() for name, tensor in tensors.given().items()})


def exact_branches(tensors):
    x, w, v, b, c = widened(tensors.layer())
    return F.linear(x, w, b), F.linear(x, v, c)


def expect_rounded_once(found, exact, what="out"):
    expect_close(found, exact, torch.finfo(found.dtype).eps, 1e-3, what)


def _as_layer(tensors, k, layout, split):
    """The columns past k are its low-rank term."""
    x, w, v, b, c = merged(tensors.layer(), layout)

    def frames(*parts):
        pairs = zip((x, w, v), parts, strict=True)
        return [None if matrix is None else framed_in_nan(matrix[:, part]) for matrix, part in pairs]

    layer = Layer(*frames(*[slice(k)] * 3), b, c, layout=layout)
    if x.shape[1] == k:
        return layer
    low_x, low_w, low_v = frames(
        slice(k, None), slice(k, k + split if split else None), slice(k + split, None)
    )
    return layer._replace(low_x=low_x, low_w=low_w, low_v=low_v)


def pass_case(
    purpose, m, k, n, dtype, activation="silu", layout=None, bias=True, offsets=(8, 8, 8), rank=0, split=0,
    device="cuda",
):  # fmt: skip
    """An offset of None leaves that result out. `rank` more columns of K come as a low-rank term.

    With `split`, w meets that many of those, and v the rest. The purpose None is the element-wise backward.
    """
    tensors, known = without_down(m, k + rank, n, device, dtype, bias), find_activation(activation)
    if split:
        tensors.w[:, k + split :] = tensors.v[:, k : k + split] = 0
    is_dual = purpose in (Pass.FORWARD, Pass.SAVE, Pass.RECOMPUTE)
    offsets = (None, None, offsets[2]) if purpose is Pass.FORWARD else offsets
    dy = window(tensors.x, m, n, torch.nan).normal_() if purpose in (Pass.RECOMPUTE, None) else None
    if is_dual:
        layer = _as_layer(tensors, k, layout, split)
    else:
        saved = [window(tensors.x, m, n, torch.nan).copy_(branch) for branch in exact_branches(tensors)]
    if purpose is Pass.DOWN:
        dout, down = framed_in_nan(torch.randn_like(tensors.x)), framed_in_nan(tensors.w.T)

    def run(x):
        writes = [None if offset is None else window(x, m, n, GUARD, offset) for offset in offsets]
        sums = [window(x, 1, n, GUARD)[0] if bias and purpose is None else None for _ in range(2)]
        if is_dual:
            assert passes.run_pass(layer._replace(x=x), known, "dual_gemm", purpose, writes, dy)
        elif purpose is Pass.DOWN:
            assert passes.run_down(known, "dual_gemm", x, down, saved, writes)
        elif x.is_cuda:
            assert passes._try_gate("_gate_backward", known, *saved, x, *writes, *sums)
        else:
            passes.gate_backward(known, *saved, x, writes, sums)
        named = zip(("gate", "value", "y", "db", "dc"), (*writes, *sums), strict=True)
        return {name: found for name, found in named if found is not None}

    def exact_results(x):
        if is_dual:
            gate, value = exact_branches(tensors._replace(x=torch.cat([x, layer.low_x], 1) if rank else x))
        else:
            gate, value = (branch.double() for branch in saved)
        if purpose in (Pass.FORWARD, Pass.SAVE):
            return gate, {"gate": gate, "value": value, "y": gated(activation, gate, value)}
        y = gated(activation, gate.requires_grad_(), value.requires_grad_())
        exact_dy = x.double() @ down.double() if purpose is Pass.DOWN else (dy if is_dual else x).double()
        d_gate, d_value = torch.autograd.grad(y, (gate, value), exact_dy)
        return gate.detach(), {"gate": d_gate, "value": d_value, "y": y.detach()}

    def check(x, results):
        gate, exact = exact_results(x)
        # Only a gate of nearly zero can fall on the other side of relu's step.
        unsure = gate.abs() < 1e-5 if activation == "relu" else None
        for name, found in results.items():
            if name in exact:
                expected = exact[name] if unsure is None else torch.where(unsure, found, exact[name])
                expect_rounded_once(found, expected, name)
            else:
                terms = exact["gate" if name == "db" else "value"]
                expect_close(found, terms.sum(0), torch.finfo(dtype).eps, 1e-3 * m**0.5, name)
            found.fill_(GUARD)
            expect_equal(found._base, GUARD, f"something was written beside {name}")

    return Case(layer.x if is_dual else dout if purpose is Pass.DOWN else dy, run, check)


def assert_pass_is_right(*arguments, **options):
    with Verdicts():
        pass_case(*arguments, **options).judge()


def step_case(tensors, activation, layout, recompute, views, bands):
    """`views` store the tensors in turn, and the last of them stores dout."""
    tensors, stored = tensors._replace(x=tensors.x.clone()), merged_mlp(tensors, layout)
    dout = tensors.x.new_empty(
        *tensors.x.shape[:-1], len(tensors.w if tensors.down is None else tensors.down)
    )
    dout, views = dout.normal_(), views or [lambda tensor: tensor] * 8
    pairs = zip(views, stored.given().items(), strict=False)
    guarded = stored._replace(**{name: bands.around(view(tensor)) for view, (name, tensor) in pairs})
    guarded_dout = bands.around(views[-1](dout))

    def run(x):
        return step(guarded._replace(x=x), guarded_dout, activation, layout, recompute)

    def check(_, results):
        for name, tensor in stored._replace(x=tensors.x).given().items():
            expect_equal(getattr(guarded, name), tensor, f"{name} was written to")
        exact = trainable(tensors, torch.float64)
        out = eager_mlp(exact, activation)
        found = torch.autograd.grad(out, [*exact.given().values()], dout.double())
        gradients = exact._replace(**dict(zip(exact.given(), found, strict=True)))
        # Each is a sum of terms of order one, with a rounding in each.
        terms = len(tensors.x) + len(tensors.w) / max(tensors.x.shape[-1], 1)
        for name, expected in ({"out": out} | merged_mlp(gradients, layout).given()).items():
            expect_near_largest(results[name], expected, 6 * torch.finfo(dout.dtype).eps, terms**0.5, name)

    return Case(guarded.x, run, check, per_token=(tensors.x,))


def assert_close_to_float64(tensors, activation, layouts, recompute, views=None):
    for layout in layouts:
        bands = Bands()
        case = step_case(tensors, activation, layout, recompute, views, bands)
        with bands.allocating(tensors.x.device):
            results = case.run(case.x)
        with Verdicts():
            case.check(case.x, results)
            expect_intact(bands.take())
