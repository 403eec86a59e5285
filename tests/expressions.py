"""Random gates, as source text."""

import torch
import torch.nn.functional as F

CONSTANTS = ["0.5", "2", "-1.25", "3.0", "0.125", "1"]
# {a}, {b} and {c} are expressions, {k} a constant, and {test} a condition. None leaves its domain.
FORMS = [
    *("({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} / (abs({b}) + 1))", "(-{a})", "({k} - {a})"),
    *("({k} * {a})", "({a} / {k})", "({k} / (1 + {a} ** 2))", "({a} + {k})", "({a}.tanh() ** 3)"),
    *("(({a}.abs() + 1) ** -2)", "torch.exp({a}.clamp(max=3))", "torch.log(1 + {a}.square())"),
    *("torch.sqrt({a} * {a} + 0.5)", "torch.tanh({a})", "{a}.erf()", "torch.sigmoid({a})", "F.relu({a})"),
    *("F.leaky_relu({a}, 0.2)", "F.silu({a})", "F.gelu({a})", "F.gelu({a}, approximate='tanh')"),
    *("F.softplus({a})", "F.softplus({a}, beta=2, threshold=1.3)", "torch.minimum({a}, {b})"),
    *("{a}.maximum({b})", "torch.clamp({a}, -0.71, 0.93)", "{a}.clamp(min={b} - 0.37)"),
    *("torch.where({test}, {a}, {b})", "{a}.where({test}, {k})", "torch.where({test}, 0.5, {a})"),
    "({a} * torch.full_like({b}, {k}))",
]
TESTS = [
    *("({a} > 0.31)", "({a} <= {b} + 0.17)", "(-0.23 >= {a})", "({a} != 0.77)", "({a} == 0.77)"),
    *("(({a} < 0.41) & ({b} > -0.53))", "(({a} < -0.41) | ~({b} < 0.53))"),
]
# Each is a way to leave the language, in a statement that has an expression {a} at hand.
INTRUDERS = [
    *(
        "{a} - {a}.mean()",
        "{a} * {a}.sum(-1, keepdim=True)",
        "{a} if {a}.max() > 0 else gate",
        "max({a}, gate)",
    ),
    *("{a} * torch.tensor(2.0)", "torch.add({a}, gate, alpha=2)", "torch.div({a}, 2, rounding_mode='floor')"),
    *("{a} // 2", "{a} % 2", "{a}.abs() ** 0.5", "2 ** {a}", "{a}.detach()", "{a}.flip(-1)", "{a}.sin()"),
    *("{a} * ({a} > 0)", "{a} * {a}.shape[-1]", "{a}.half()", "{a} + torch.randn_like(gate)", "{a}[...]"),
    *("torch.exp({a}, out=gate)", "{a} * 1j", "{a} * None", "{a}.nope()", "F.dropout({a})", "{a} * 1e39"),
]


def _fill(form, random, depth):
    parts = {name: expression(random, depth - 1) for name in "abc" if f"{{{name}}}" in form}
    test = _fill(random.choice(TESTS), random, depth - 1) if "{test}" in form else None
    return form.format(**parts, k=random.choice(CONSTANTS), test=test)


def expression(random, depth):
    return random.choice(["gate", "value"]) if depth <= 0 else _fill(random.choice(FORMS), random, depth)


def source(random, intruder=None):
    lines = [
        f"first = {expression(random, 2)} * 1",
        f"first {random.choice('+-*')}= {expression(random, 2)}",
        f"gate = {_fill(intruder, random, 2) if intruder else expression(random, 2)}",
        f"return first * {expression(random, 1)} + gate",
    ]
    return "def drawn(gate, value):\n" + "".join(f"    {line}\n" for line in lines)


def function_from(text):
    """With no file behind it, as in the REPL."""
    names = {"torch": torch, "F": F}
    exec(text, names)
    return names["drawn"]


def with_slopes(function, gate, value):
    leaves = [branch.detach().requires_grad_() for branch in (gate, value)]
    y = function(*(leaf.clone() for leaf in leaves))
    slopes = torch.autograd.grad(y.sum() + 0 * leaves[0].sum(), leaves, materialize_grads=True)
    return torch.stack([y.detach(), *slopes])
