import contextlib
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expressions import INTRUDERS, function_from, source, with_slopes
from support import example_gates

import cutlass_glu
from cutlass_glu import glu

BRANCHES = 3 * torch.randn(2, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def through_the_layer(gate):
    """With weights that hand the two branches through."""
    w, v = torch.eye(2, dtype=torch.float64)[:, None]
    return lambda *branches: glu(torch.stack(branches, 1), w, v, activation=gate)[:, 0]


def assert_is_the_function(function, note=None):
    found = with_slopes(through_the_layer(cutlass_glu.gate(function)), *BRANCHES)
    torch.testing.assert_close(found, with_slopes(function, *BRANCHES), rtol=1e-9, atol=1e-11, msg=note)


def statements(gate, value):
    """A docstring, a loop, and writes in place that another name sees."""
    same = gate
    for scale in (2, np.float32(0.5), math.pi):
        gate += scale
        gate /= 2
    value.mul_(3).add_(1)
    F.relu(value, inplace=True)
    return same * value


SPELLINGS = [
    statements,
    torch.mul,
    lambda g, v: +g,
    lambda g, v: v**0 + torch.zeros_like(g) - torch.ones_like(g) / 3,
    lambda g, v: F.sigmoid(g) * F.tanh(v) + torch.special.expit(g) * torch.special.erf(v),
    lambda g, v: torch.nn.GELU("tanh")(g) * torch.nn.LeakyReLU(0.3)(v) + torch.nn.Softplus(2)(g),
    lambda g, v: torch.max(g, v) - g.min(v) + g.clamp_min(1) * torch.clip(v, None, 2) + g.clamp(-math.inf, 1),
    lambda g, v: torch.sub(input=g, other=v).neg().div(3).pow(2.0) + np.float64(2) * g + 1 / v,
    lambda g, v: torch.where(torch.logical_and(g.ge(0), torch.lt(v, 1)), 1, -1) * v,
    lambda g, v: torch.relu(g).sqrt() * v,  # Infinitely steep, but only where the slope before it is zero.
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings(function):
    assert_is_the_function(function)


@pytest.mark.parametrize(
    "function", [lambda g, v: (-g * g).exp() * v, lambda g, v: F.softplus(g * v) / (1 + g * g)]
)
def test_second_derivatives_where_a_slope_is_zero(function):
    point = torch.tensor([0.0], dtype=torch.float64), torch.tensor([1.0], dtype=torch.float64)
    found, expected = (
        torch.autograd.functional.hessian(f, point)
        for f in (through_the_layer(cutlass_glu.gate(function)), function)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda g, v: g * g.exp().tanh() * v,
        lambda g, v: g * (-(-g).exp()).exp() * v,
        lambda g, v: g / (1 + (-g).exp()) * v,
        lambda g, v: (1 + g.exp()) ** -2 * v,
    ],
)
def test_large_gates_have_finite_gradients(function):
    gates = torch.tensor([-800, -400, 400, 800], dtype=torch.float64)
    found = with_slopes(through_the_layer(cutlass_glu.gate(function)), gates, torch.ones_like(gates))
    limits = with_slopes(function, gates.clamp(-60, 60), torch.ones_like(gates))
    torch.testing.assert_close(found[1], limits[1])


def test_a_name_follows_the_content():
    def scaled(gate, value):
        return gate * value * factor

    factor = 2
    first, again = cutlass_glu.gate(scaled), cutlass_glu.gate(scaled)
    factor = 3
    assert first.name == again.name != cutlass_glu.gate(scaled).name


def test_names_never_change():
    """Exported programs store them."""
    assert example_gates()["clamped_swiglu"].name == "clamped_swiglu_9cc5818fe993ac6b"


def branches_on_values(gate, value):
    if (gate > 0).all():
        return gate
    return value


def swallows_the_refusal(gate, value):
    with contextlib.suppress(Exception):
        gate = gate.round()
    return gate * value


def too_long(gate, value):
    while True:
        gate = gate + value


def no_gradient(gate, value):
    with torch.no_grad():
        return gate * value


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clamp(-1, 1))
    backward = staticmethod(lambda _, gradient: gradient)


CAPTURED = torch.tensor(2.0)
REFUSALS = [
    (lambda g, v: g - g.mean(), "`mean` is not one of the element-wise functions"),
    (lambda g, v: g / g.max(), "`max` is a reduction"),
    (lambda g, v: g if g > 0 else v, "`__bool__` branches on a tensor's values"),
    (lambda g, v: math.exp(g) * v, "`__float__` branches on a tensor's values, or turns one into a number"),
    (branches_on_values, r"`all` .*\n.*line \d+\n    if \(gate > 0\).all\(\):"),
    (lambda g, v: CAPTURED * g, "`mul` uses a tensor from outside the gate"),
    (lambda g, v: CAPTURED.item() * g, "`item`"),
    (lambda g, v: torch.add(g, v, alpha=2), "`add` is given the keyword alpha"),
    (lambda g, v: torch.relu(g, nope=2), "raises TypeError: .*nope"),
    (lambda g, v: g * g.shape[0], r"`\.shape`"),
    (lambda g, v: g**0.5, "`pow` needs an exponent that is a whole number"),
    (lambda g, v: g * (v > 0), "does arithmetic on a comparison"),
    (lambda g, v: g / 0, "divides by zero"),
    (lambda g, v: g * math.nan, "NaN"),
    (swallows_the_refusal, "`round`"),
    (lambda g, v: StraightThrough.apply(g) * v, "`clamp` runs without gradients"),
    (too_long, "after 256 operations"),
    (no_gradient, "a change of grad mode"),
]


@pytest.mark.parametrize(("function", "message"), REFUSALS)
def test_a_refusal_names_the_construct_and_its_line(function, message):
    with pytest.raises(ValueError, match=message) as refusal:
        cutlass_glu.gate(function)
    assert f'File "{__file__}", line ' in str(refusal.value)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g: g, "takes 1 positional argument"),
        (lambda g, v: (g, v), "returns a tuple"),
        (lambda g, v: CAPTURED, "its result uses a tensor from outside"),
        (lambda g, v: g > v, "returns a comparison"),
        (lambda g, v: g * random.random(), "a second call gives another result"),
    ],
)
def test_other_refusals(function, message):
    with pytest.raises(ValueError, match=message):
        cutlass_glu.gate(function)


def test_an_undecorated_function_is_refused():
    with pytest.raises(ValueError, match=r"a function with @cutlass_glu\.gate"):
        glu(*torch.ones(3, 2, 2), activation=torch.mul)


def test_every_drawn_function_is_right_or_refused():
    for seed in range(300):
        draw = random.Random(seed)
        text = source(draw, draw.choice(INTRUDERS) if seed % 2 else None)
        if seed % 2:
            with pytest.raises(ValueError, match=r"(?s)drawn cannot be a gate: .*line 4"):
                cutlass_glu.gate(function_from(text))
        else:
            assert_is_the_function(function_from(text), text)
