"""The built-in functions that code may call. Each rule takes the reader, and then their arguments."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from .values import (
    Bound,
    Cursor,
    Function,
    Held,
    MissingError,
    Rule,
    Super,
    Symbol,
    UnreadableError,
    label_of,
)

if TYPE_CHECKING:
    from .reader import Reader

_PURE = (abs, divmod, float, int, max, min, pow, range, round, str, sum, operator.index, *vars(math).values())
_OPERATORS = ("add", "sub", "mul", "truediv", "neg", "pow", "getitem")


def _getattr(reader: "Reader", owner: Any, name: str, *default: Any) -> Any:
    if type(name) is not str:
        raise TypeError
    try:
        return reader.attribute(owner, name)
    except MissingError:
        if not default:
            raise
    reader.observe(f"{label_of(owner)}.{name}")
    return default[0]


def _hasattr(reader: "Reader", owner: Any, name: str) -> bool:
    return _getattr(reader, owner, name, absent := object()) is not absent


def _class_of(reader: "Reader", value: Any) -> type:
    if isinstance(value, Held):
        return reader.type_of(value)
    if type(value) in (*reader.constant_types, tuple, list, dict, slice):
        return type(value)
    raise UnreadableError(f"tests the type of {label_of(value)}")


def _type(reader: "Reader", value: Any) -> Held:
    if isinstance(value, Held) and reader.guard.is_root(value):  # Patching changes that.
        raise UnreadableError("depends on its own exact type")
    return reader.held(kind := _class_of(reader, value), kind.__name__)


def _given_class(reader: "Reader", given: Any) -> type:
    if not (isinstance(given, Held) and issubclass(type(given.value), type)):
        raise TypeError
    kind: type = reader.guard.same(given.variable)
    return kind


def _isinstance(reader: "Reader", value: Any, given: Any) -> bool:
    if type(given) is tuple:
        return any(_isinstance(reader, value, item) for item in given)
    wanted = _given_class(reader, given)
    if isinstance(value, Symbol):
        return reader.symbol_is_instance(value, wanted)
    kind = _class_of(reader, value)
    if any(base is wanted for base in reader.ancestors(kind)):
        return True
    # Either side can claim more than the bases show.
    claims = (reader.member(type(wanted), "__instancecheck__"), reader.member(kind, "__class__"))
    if any(claim is None or not hasattr(type(claim.value), "__objclass__") for claim in claims):
        raise UnreadableError(f"tests for {given.label}, which has a test of its own")
    return False


def _len(reader: "Reader", value: Any) -> Any:
    if method := reader.special(value, "__len__"):
        return reader.call(method, (), {})
    if isinstance(value, Held) and any(
        reader.is_stock(value, base, "__len__") for base in (dict, list, tuple)
    ):
        reader.observe(value.label)
        return reader.guard.equal(f"len({value.variable})")
    return len(value) if type(value) is range else len(reader.items(value))


def _callable(reader: "Reader", value: Any) -> bool:
    if isinstance(value, Bound | Function | Rule):
        return True
    return reader.member(_class_of(reader, value), "__call__") is not None


def _super(reader: "Reader", *args: Any) -> Super:
    if not args:
        frame = reader.frames[-1]
        args = frame.variable("__class__"), frame.variable(frame.code.co_varnames[0])
    after, owner = args
    if not isinstance(owner, Held):
        raise TypeError
    return Super(_given_class(reader, after), owner)


def _through_items(function: Callable[..., Any], count: int | None) -> Callable[..., Cursor]:
    """For a function of `count` iterables, and then of constants."""

    def rule(reader: "Reader", *args: Any, **kwargs: Any) -> Cursor:
        iterables = [reader.cursor(item).items for item in args[:count]]
        if not reader.is_constant((*args[len(iterables) :], *kwargs.values())):
            raise TypeError
        return Cursor(function(*iterables, *args[len(iterables) :], **kwargs))

    return rule


def _next(reader: "Reader", cursor: Any, *default: Any) -> Any:
    if not isinstance(cursor, Cursor):
        raise TypeError
    return next(cursor.items, *default)


def _get(reader: "Reader", table: Any, key: Any, default: Any = None) -> Any:
    if isinstance(table, Held) and not reader.is_stock(table, dict, "__contains__", "__getitem__"):
        raise TypeError
    return reader.operate("getitem", table, key) if reader.truth(reader.is_in(key, table)) else default


def _pop(reader: "Reader", table: dict[Any, Any], key: Any, *default: Any) -> Any:
    if not reader.is_constant(key):
        raise TypeError
    return table.pop(key, *default)


_DICT_READERS: dict[str, Callable[..., Any]] = {
    "get": _get,
    "keys": lambda reader, table: reader.items(table),
    "values": lambda reader, table: [*reader.mapping(table).values()],
    "items": lambda reader, table: [*reader.mapping(table).items()],
}
# Of containers that the function itself has built, which it may therefore change.
METHODS: dict[tuple[Any, str], Callable[..., Any]] = {
    (dict, name): rule for name, rule in (*_DICT_READERS.items(), ("pop", _pop))
}
METHODS[list, "append"] = lambda _, items, item: items.append(item)


def _computed(function: Callable[..., Any], reader: "Reader", *args: Any) -> Any:
    return reader.compute(function, *args)


def _operated(name: str, reader: "Reader", *operands: Any) -> Any:
    return reader.operate(name, *operands)


_RULES: dict[Any, Callable[..., Any]] = {
    **{function: partial(_computed, function) for function in _PURE if callable(function)},
    **{getattr(operator, name): partial(_operated, name) for name in _OPERATORS},
    **{getattr(kind, name): rule for kind in (dict, OrderedDict) for name, rule in _DICT_READERS.items()},
    getattr: _getattr,
    hasattr: _hasattr,
    object.__getattribute__: lambda reader, owner, name: reader.stored_attribute(owner, name),
    type: _type,
    isinstance: _isinstance,
    callable: _callable,
    super: _super,
    len: _len,
    bool: lambda reader, value: reader.truth(value),
    tuple: lambda reader, value=(): tuple(reader.items(value)),
    list: lambda reader, value=(): reader.items(value),
    iter: lambda reader, value: reader.cursor(value),
    next: _next,
    enumerate: _through_items(enumerate, 1),
    itertools.islice: _through_items(itertools.islice, 1),
    zip: _through_items(zip, None),
}
_BY_IDENTITY = {id(function): rule for function, rule in _RULES.items()}  # Hashing could run a user's code.


def rule_for(function: object) -> Callable[..., Any] | None:
    return _BY_IDENTITY.get(id(function))
