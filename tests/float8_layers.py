"""Layers with float8 weights. Their oracle is float64 on `data * scale`, and eager is 16 bits on that."""

import torch
import torch.nn.functional as F
from experts import WEIGHTS, Mixture, loop, merge

from cutlass_glu import Float8Weight, gated_mlp, glu
from cutlass_glu._bench.float8_reference import is_within_rounding
from cutlass_glu._bench.quantising import E4M3, LARGEST, round_activations
from cutlass_glu._bench.reference import Judge, gated

FORMS = ("tensor", "row", "block")


def spread(scale, shape, form):
    """A scale for each element."""
    if form == "block":
        scale = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    return scale.double().expand(shape)


def quantised(weight, form):
    """And what it stands for. Scales differ, in sign too, so that one in the wrong place shows."""
    *experts, n, k = weight.shape
    sizes = {"tensor": (1, 1), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[form]
    scale = (1 + 3 * torch.rand(*experts, *sizes, device=weight.device)) * 8 / 448 / max(k, 1) ** 0.5
    scale *= 2 * torch.randint_like(scale, 2) - 1
    each = spread(scale, weight.shape, form)
    data = (weight / each).float().to(E4M3)
    return Float8Weight(data, scale), data.double() * each


def in_float8(tensors, form, names=WEIGHTS):
    """The tensors with float8 weights, and the same in float64."""
    pairs = {name: quantised(one, form) for name, one in tensors.given().items() if name in names}
    floats = {name: one.double() for name, one in tensors.given().items() if one.is_floating_point()}
    return (
        tensors._replace(**{name: pair[0] for name, pair in pairs.items()}),
        tensors._replace(**floats | {name: pair[1] for name, pair in pairs.items()}),
    )


def merged(given, layout):
    """Scales for tensors become those for branches."""
    if layout is None:
        return given
    parts = [(getattr(given.w, part), getattr(given.v, part)) for part in ("data", "scale")]
    data = merge(*(one.view(torch.uint8) for one in parts[0]), layout, -2).view(E4M3)
    b = None if given.b is None else merge(given.b, given.c, layout, -1)
    return given._replace(w=Float8Weight(data, merge(*parts[1], layout, -2)), v=None, b=b, c=None)


def ours(given, **options):
    if isinstance(given, Mixture):
        return given.run(**options)
    return (glu if given.down is None else gated_mlp)(**{"v": None, **given.given()}, **options)


def plainly(given, activation="silu", rounded=lambda tensor, weight: tensor):
    if isinstance(given, Mixture):
        return loop(given._replace(x=rounded(given.x, "w")), activation, lambda y: rounded(y, "down"))
    x = rounded(given.x, "w")
    y = gated(activation, F.linear(x, given.w, given.b), F.linear(x, given.v, given.c))
    return y if given.down is None else F.linear(rounded(y, "down"), given.down, given.down_bias)


def narrowed(exact, dtype):
    kept = ("expert_ids", "expert_weights", "offsets")
    return exact._replace(**{name: one.to(dtype) for name, one in exact.given().items() if name not in kept})


def in_layout(tensors, form, layout, names=WEIGHTS):
    """As `in_float8`, with the first of the two merged."""
    given, exact = in_float8(tensors, form, names)
    if "w" not in names:
        b = None if given.b is None or not layout else merge(given.b, given.c, layout, -1)
        both = {"w": merge(given.w, given.v, layout, -2), "v": None, "b": b, "c": None} if layout else {}
        return given._replace(**both), exact
    if (form, layout) != ("block", "interleaved"):
        return merged(given, layout), exact
    w, whole = quantised(merge(tensors.w, tensors.v, layout, -2), form)  # Its blocks hold rows of both.
    return merged(given, layout)._replace(w=w), exact._replace(w=whole[..., 0::2, :], v=whole[..., 1::2, :])


def assert_right(out, exact, dtype, activation="silu", roundings=None):
    """Within twice eager's error, or 1.1 times that of rounding the input of each weight in `roundings`.

    Those map to the form of the weight's scales.
    """
    judge = Judge(plainly(exact, activation), plainly(narrowed(exact, dtype), activation))
    assert (out.shape, out.dtype, out.is_contiguous()) == (judge.exact.shape, dtype, True)
    if judge.is_within(out, 2):
        return
    assert roundings, (judge.error(out), judge.eager_error)

    def rounded(tensor, weight):
        scales = "blocks" if roundings.get(weight) == "block" else "rows"
        return round_activations(tensor, scales) if weight in roundings else tensor

    allowed = judge.error(plainly(exact, activation, rounded))
    assert is_within_rounding(judge, out, allowed), (judge.error(out), allowed)


def without_loss(x):
    """Random numbers of order one that rounding by groups leaves as they are, and by rows nearly so."""
    values = (torch.randn_like(x, dtype=torch.float32) * 100).clamp(-LARGEST, LARGEST).to(E4M3).float()
    values[..., ::128] = LARGEST * values[..., ::128].sign().add(0.5).sign()
    powers = torch.randint_like(values[..., ::128], -9, -6).exp2()
    return (values * powers.repeat_interleave(128, -1)[..., : x.shape[-1]]).to(x.dtype)


def passing_x_on(tensors):
    """With the activation `none`, its y is its x. That needs an N that equals K."""
    eye = torch.eye(tensors.x.shape[-1]).to(tensors.x).expand_as(tensors.w).contiguous()
    return tensors._replace(w=eye, v=0 * eye, b=0 * eye[..., 0], c=1 + 0 * eye[..., 0])


def framed_in_nan(weight):
    """Its data can be read in place, and has NaN around it. So have its scales."""
    if not isinstance(weight, Float8Weight):
        return weight
    columns = weight.shape[-1]
    data = F.pad(weight.data.view(torch.uint8), (16, 16 + -columns % 16, 1, 1), value=0x7F).view(E4M3)
    scale = F.pad(weight.scale, (1, 2, 1, 1), value=torch.nan)
    return Float8Weight(data[..., 1:-1, 16 : 16 + columns], scale[..., 1:-1, 1:-2])
