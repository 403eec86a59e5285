"""Holds the reader against Python itself. `scripts/test-pythons` runs this on each version, without torch."""

import enum
import functools
import math
import random
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

try:
    from cutlass_glu._reading import frames, guard, reader, values
except ImportError:
    sys.path.append(str(Path(__file__).parents[2] / "cutlass_glu"))
    from _reading import frames, guard, reader, values

FACTOR = 3
Point = namedtuple("Point", "x y")


class Kind(enum.Enum):
    ONE, TWO = 1, 2


@dataclass(slots=True)
class Slotted:
    size: int = 5


class Renaming:
    """As transformers' configurations are."""

    names = {"width": "size"}  # noqa: RUF012

    def __init__(self):
        self.size = 7

    def __getattribute__(self, key):
        if key != "names" and key in super().__getattribute__("names"):
            key = super().__getattribute__("names")[key]
        return super().__getattribute__(key)


class Lazy(dict):
    def __getattr__(self, name):
        return self[name]


class Base:
    shared = 11

    def method(self, a, b=2, *rest, c=4, **named):
        return a, b, rest, c, named


class Thing(Base):
    def __init__(self):
        self.n, self.flag, self.nothing, self.text, self.kind = 4, True, None, "gelu_new", Kind.TWO
        self.items, self.pair, self.table = [1, 2, 3], (5, (6, 7)), OrderedDict(a=1, b=2)
        self.config, self.slotted, self.point = SimpleNamespace(scale=0.5), Slotted(), Point(8, 9)
        self.renaming, self.lazy, self.bound = Renaming(), Lazy(key=6), self.twice
        self.limit, self.names = math.nan, {"a"}
        self.partial, self.log = functools.partial(Base.method, None, 1, c=9), []

    @property
    def double(self):
        return self.n * 2

    def twice(self, value):
        return 2 * value

    @staticmethod
    def static(value):
        return value + 1

    @classmethod
    def of_class(cls):
        return cls.shared

    def method(self, *args, **kwargs):
        return super().method(*args, **kwargs), super(Thing, self).method(0)  # noqa: UP008

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __iter__(self):
        return iter(self.table.values())

    def __call__(self, value):
        return -value


def read(function, thing):
    """The result, the objection and the guard."""
    found = reader.Reader(guard.Guard(function=function, thing=thing))
    result = found.call(found.read("function", "function"), (found.read("thing", "thing"),), {})
    holds = found.guard.compile()
    return result, found.objection, lambda: holds(function, thing)


def loops(t):
    total = 0
    for index, (a, b) in enumerate(zip(t.items, range(9), strict=False), start=1):
        if a == 1:
            continue
        for item in t:
            if item > 1:
                break
            total += a * b + index
        else:
            total -= 100
    while total > 5:
        total //= 2
    for item in t.items:
        if item == 2:
            return total, item
    return None


def closures(t):
    count = t.n

    def add(step=1, *, times: int = 2) -> int:
        nonlocal count
        count += step * times
        return count + t.n

    return add(), add(3, times=1), count, [item * count for item in t.items if item != 2]


def unpacks(t):
    first, *middle, last = [*t.items, *t.pair]
    a, (b, c) = t.pair
    a, b = b, a
    a, b, c = c, a, b
    *most, final = t.items
    del first
    return middle, last, a, b, c, most, final


def builds(t):
    items, table = [], {"a": t.n, "b": 2}
    items.append(t.n)
    same = items
    same += [1]
    assert items, "it is not empty"
    return items, table.pop("a"), table.get("z", 0), [*table.items()], {t.text: 1}


def shadows(t):
    item = 10
    return [item for item in t.items], (lambda: item)(), [(lambda: n)() for n in t.items]


def may_catch(t):
    if t.flag:
        return [item for item in t.items]
    try:
        return t.absent
    except AttributeError:
        return 0


READABLE = {
    "arithmetic": lambda t: (t.n + 1, -t.n, +t.n, ~t.n, t.n**2 / 3, t.n % 3, t.n << 1, t.n & 6 | 1 ^ 2),
    "comparisons": lambda t: (1 < t.n <= 4, 5 < t.n < 9, t.n != 4, not t.flag, t.text in {"a", "gelu_new"}),
    "choices": lambda t: (
        t.nothing or t.n,
        t.flag and t.n,
        1 if t.nothing is None else 2,
        t.config is not None,
    ),
    "NaN and sets": lambda t: (math.isnan(t.limit), "a" in t.names),
    "globals": lambda t: FACTOR * math.sqrt(2 / math.pi) * max(t.n, 2),
    "attributes": lambda t: (t.config.scale, t.slotted.size, t.point.y, t.double, t.shared, Thing.shared),
    "custom lookups": lambda t: (t.renaming.width, getattr(t.renaming, "absent", 1), t.lazy.key),
    "absence": lambda t: (hasattr(t, "n"), hasattr(t, "absent"), getattr(t.config, "absent", None)),
    "methods": lambda t: (t.twice(2), t.static(1), t.of_class(), t.bound(3), t(4), t.partial(5)),
    "arguments": lambda t: (t.method(1), t.method(1, 2, 3, c=5, d=6), t.method(*t.pair, **t.lazy)),
    "items": lambda t: (
        t.items[-1],
        t.items[1:],
        t.pair[::-1],
        t.pair[t.n - 4 : 1],
        t.table["b"],
        t[0],
        len(t),
    ),
    "tables": lambda t: (
        t.table.get("z"),
        "a" in t.table,
        2 not in t.items,
        list(t.table.keys()),
        bool(t.log),
    ),
    "types": lambda t: (isinstance(t, (int, Base)), isinstance(t.n, float), type(t.slotted) is Slotted),
    "enums": lambda t: (t.kind == Kind.TWO, t.kind is Kind.ONE, t.kind in (Kind.ONE, Kind.TWO)),
    "text": lambda t: (t.text.startswith("gelu"), t.text.split("_"), "new" in t.text, callable(t.bound)),
    **{function.__name__: function for function in (loops, closures, unpacks, builds, shadows, may_catch)},
}


@pytest.mark.parametrize("case", READABLE)
def test_reading_gives_what_running_gives(case):
    result, objection, holds = read(READABLE[case], thing := Thing())
    assert (repr(result), objection, holds()) == (repr(READABLE[case](thing)), None, True)


CHANGES = {
    "a number": lambda t, _: setattr(t, "n", 5),
    "its type": lambda t, _: setattr(t, "n", 4.0),
    "NaN": lambda t, _: setattr(t, "limit", 1.0),
    "a flag": lambda t, _: setattr(t, "flag", False),
    "None": lambda t, _: setattr(t, "nothing", 8),
    "text": lambda t, _: setattr(t, "text", "relu"),
    "a nested number": lambda t, _: setattr(t.config, "scale", 2),
    "a slot": lambda t, _: setattr(t.slotted, "size", 2),
    "a renamed attribute": lambda t, _: setattr(t.renaming, "size", 2),
    "a new attribute": lambda t, _: setattr(t, "absent", 2),
    "a lost attribute": lambda t, _: delattr(t, "text"),
    "an item": lambda t, _: t.items.__setitem__(-1, 9),
    "a length": lambda t, _: t.items.append(9),
    "a key": lambda t, _: t.table.update(z=9),
    "an order": lambda t, _: t.table.move_to_end("a"),
    "an enum": lambda t, _: setattr(t, "kind", Kind.ONE),
    "a partial's keyword": lambda t, _: t.partial.keywords.update(c=1),
    "a shadowed method": lambda t, _: setattr(t, "twice", abs),
    "a global": lambda _, patch: patch.setitem(globals(), "FACTOR", 4),
    "a shadowed builtin": lambda _, patch: patch.setitem(globals(), "max", min),
    "a module's attribute": lambda _, patch: patch.setattr(math, "pi", 3),
    "a base's attribute": lambda _, patch: patch.setattr(Base, "shared", 0),
    "an override": lambda _, patch: patch.setattr(Thing, "shared", 0, raising=False),
    "a new property": lambda _, patch: patch.setattr(Base, "n", property(lambda _: 1), raising=False),
    "a method": lambda _, patch: patch.setattr(Thing, "twice", lambda _, value: value),
    "a method's code": lambda _, patch: patch.setattr(Thing.twice, "__code__", Thing.__call__.__code__),
    "a default": lambda _, patch: patch.setattr(Base.method, "__defaults__", (0,)),
    "a keyword's default": lambda _, patch: patch.setitem(Base.method.__kwdefaults__, "c", 0),
}


def outcome(function, thing):
    try:
        return repr(function(thing))
    except (AttributeError, TypeError) as error:
        return repr(error)


@pytest.mark.parametrize("change", CHANGES)
def test_a_guard_fails_whenever_the_result_changes(change, monkeypatch):
    thing = Thing()
    before = [
        (function, outcome(function, thing), read(function, thing)[2]) for function in READABLE.values()
    ]
    CHANGES[change](thing, monkeypatch)
    guards = [holds() for function, result, holds in before if outcome(function, thing) != result]
    assert guards
    assert not any(guards)


def test_a_captured_variable_is_guarded():
    number = 1
    *_, holds = read(lambda _: number, None)
    assert holds()
    number = 2
    assert not holds()


def sets_an_attribute(t):
    t.n = 5


def sets_an_item(t):
    t.items[0] = 5


def sets_a_global(t):
    global FACTOR
    FACTOR = 5


def extends_in_place(t):
    items = t.items
    items += [1]


def catches(t):
    try:
        return t.n
    except AttributeError:
        return 0


def never_ends(t):
    while t.flag:
        pass


def recurses(t):
    return recurses(t)


UNREADABLE = {
    "appends": lambda t: t.log.append(1),
    "pops": lambda t: t.table.pop("a"),
    "draws": lambda t: random.random(),
    "constructs": lambda t: Thing(),
    "generates": lambda t: sum(item for item in t.items),
    "advances": lambda t: next(t.lazy, 0),
    "fails": lambda t: t.n / 0,
    "asks its own type": lambda t: type(t) is Thing,
    **{f.__name__: f for f in (sets_an_attribute, sets_an_item, sets_a_global, extends_in_place)},
    **{f.__name__: f for f in (catches, never_ends, recurses)},
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_anything_else_is_objected_to_and_not_run(case):
    thing = Thing()
    before = repr(vars(thing)), FACTOR, random.getstate()
    assert read(UNREADABLE[case], thing)[1].startswith("it ")
    assert (repr(vars(thing)), FACTOR, random.getstate()) == before


def test_a_later_python_is_not_read(monkeypatch):
    monkeypatch.setattr(frames, "NEWEST_VERSION", (3, 9))
    result, objection, _ = read(lambda t: t.n + 77, Thing())
    assert isinstance(result, values.Unknown)
    assert "newer than this release" in objection


def random_expression(draw, depth):
    if depth == 0:
        return draw.choice(["a", "b", "c", "t.n", "t.flag", "t.items[1]", "FACTOR", "0", "1", "-1", "300"])
    template = draw.choice(
        [
            *("{} + {}", "{} - {}", "{} * {} % 7", "{} < {}", "{} <= {} < {}", "{} == {}", "not {}", "-{}"),
            *("{} and {}", "{} or {}", "{} if {} else {}", "{} is None", "{} in ({}, {})", "min({}, {})"),
            *("t.twice({})", "t.twice(value={})", "t.static(*[{}])", "(lambda p, q={}: p - q + a)({})"),
            *("[i + {} for i in t.items if i != {}][0]", "({}, {})[1]", "len(t.items[{}:{}])"),
        ]
    )
    return f"({template.format(*(random_expression(draw, draw.randrange(depth)) for _ in range(3)))})"


def random_statements(draw, depth, in_loop=False):
    for _ in range(draw.randint(1, 3)):
        value, kind = random_expression(draw, 3), draw.randrange(8 if depth else 5)
        if kind < 5:
            leave = draw.choice(["break", "continue"]) if in_loop else "return a, b"
            forms = ["a = {}", "b += {}", "a, c = c, {}", "a = b = {}", "if {}: " + leave]
            yield forms[kind].format(value)
            continue
        heads = [f"if {value}:", "else:"] if kind < 7 else ["for c in t.items:", "else:"]
        for index, head in enumerate(heads[: draw.randint(1, 2)]):
            yield head
            yield from (
                f"  {line}" for line in random_statements(draw, depth - 1, in_loop or (kind, index) == (7, 0))
            )


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("seed", range(8))
def test_random_functions(seed):
    draw, thing = random.Random(seed), Thing()
    for _ in range(60):
        lines = ["a, b, c = 1, 2, 3", *random_statements(draw, 2), "return a, b, c"]
        source = "def function(t):\n" + "".join(f"  {line}\n" for line in lines)
        exec(source, scope := {"FACTOR": 3})
        result, objection, holds = read(scope["function"], thing)
        assert (repr(result), objection, holds()) == (repr(scope["function"](thing)), None, True), source
