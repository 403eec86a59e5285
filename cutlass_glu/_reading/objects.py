"""Reads real objects' attributes and items by Python's own rules, through the guard.

A property or a `__getattr__` is read as any other function is, so none of the user's code runs.
"""

import builtins
from abc import ABC, abstractmethod
from collections import OrderedDict, namedtuple
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from .guard import Guard
from .values import Bound, Captured, Held, MissingError, Super, UnreadableError, leaves

MAX_ITEMS = 1024
NATIVE_FUNCTIONS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)

_IMMUTABLE_TYPE = 1 << 8  # Of a class's __flags__.
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("Pair", "first")).get("first")))
# Their __getattribute__ is object's, under another name.
_PLAIN_LOOKUP = (object, dict, OrderedDict, list, tuple, str, SimpleNamespace, ModuleType, FunctionType)


class Objects(ABC):
    constant_types: tuple[type, ...] = (type(None), type(...), bool, int, float, str, range)

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.names: set[Any] = set()  # Of every attribute, global and key that was looked for.
        self.settings: dict[str, Any] = {}  # Each constant that was read, by its label.

    @abstractmethod
    def call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def observe(self, label: str) -> None:  # noqa: B027 (most readers need nothing here)
        """Comes before the code learns a number, a flag, or what a container holds. It may raise."""

    def is_constant(self, value: Any) -> bool:
        return type(value) is not dict and all(type(leaf) in self.constant_types for leaf in leaves(value))

    def read(self, expression: str, label: str) -> Any:
        held = self.guard.fetch(expression, label)
        kind = type(held.value)
        if kind in (type(None), bool):
            self.guard.same(held.variable)
        elif kind in self.constant_types:
            self.type_of(held)
            self.guard.equal(held.variable)
        elif kind is tuple and len(held.value) <= MAX_ITEMS:
            self.type_of(held)
            return tuple(self._listed(held))
        elif kind is MethodType:
            self.type_of(held)
            function, owner = (f"{held.variable}.{part}" for part in ("__func__", "__self__"))
            return Bound(self.read(function, label), self.read(owner, label.rpartition(".")[0] or label))
        else:
            return held
        self.observe(label)
        self.settings[label] = held.value
        return held.value

    def type_of(self, held: Held) -> type:
        kind: type = self.guard.same(f"type({held.variable})")
        return kind

    def held(self, value: Any, label: str) -> Held:
        """For a class or a function that is known not to change."""
        return Held(value, self.guard.constant(value), label)

    def ancestors(self, kind: type) -> tuple[type, ...]:
        is_fixed = kind.__flags__ & _IMMUTABLE_TYPE
        return kind.__mro__ if is_fixed else self.guard.same(f"{self.guard.constant(kind)}.__mro__")

    def member(self, kind: type, name: str, after: type | None = None) -> Held | None:
        """What the class, or one of its bases, holds under `name`."""
        self.names.add(name)
        ancestors = self.ancestors(kind)
        for base in ancestors[ancestors.index(after) + 1 if after else 0 :]:
            label = f"{base.__name__}.{name}"
            if base.__flags__ & _IMMUTABLE_TYPE:
                if name in vars(base):
                    return self.held(vars(base)[name], label)
            elif found := self.guard.member(base, name, label):
                return found
        return None

    def _has_plain_lookup(self, kind: type) -> bool:
        lookup = self.member(kind, "__getattribute__")
        if lookup is None or type(lookup.value) is not WrapperDescriptorType:
            return False
        return self.guard.same(lookup.variable).__objclass__ in _PLAIN_LOOKUP

    def dict_of(self, owner: Held) -> Held | None:
        kind = self.type_of(owner)
        if not kind.__dictoffset__:
            return None
        if any(type(vars(base).get("__dict__")) is property for base in self.ancestors(kind)):
            raise UnreadableError(f"reads {owner.label}, whose __dict__ is a property")
        if self._has_plain_lookup(kind):
            return self.guard.fetch(f"{owner.variable}.__dict__", owner.label)
        return self.guard.fetch(f"object.__getattribute__({owner.variable}, '__dict__')", owner.label)

    def entry(self, table: Held | None, key: Any, label: str) -> Any:
        """From a real dict. Raises MissingError."""
        self.names.add(key)
        if table is not None:
            index = self.guard.constant(key)
            if key in table.value:
                return self.read(f"{table.variable}[{index}]", label)
            self.guard.test(f"{index} in {table.variable}")
        raise MissingError(label)

    def _bind(self, member: Held, owner: Held | None, kind: type, label: str) -> Any:
        """What a descriptor gives. `owner` is None if it was looked up on the class."""
        sort = self.type_of(member)
        if sort is staticmethod or sort is classmethod:
            function = self.read(f"{member.variable}.__func__", label)
            return function if sort is staticmethod else Bound(function, self.held(kind, kind.__name__))
        if sort in (FunctionType, MethodDescriptorType, WrapperDescriptorType):
            function = Held(member.value, member.variable, label)
            return function if owner is None else Bound(function, owner)
        if owner is not None and sort is property:
            return self.call(self.read(f"{member.variable}.fget", label), (owner,), {})
        if owner is not None and sort in _FIELDS:
            try:
                return self.read(f"{member.variable}.__get__({owner.variable})", label)
            except AttributeError:
                pass
        elif self.member(sort, "__get__") is None:
            return self.read(member.variable, label)
        raise UnreadableError(f"reads {label}, which is a {sort.__name__}")

    def stored_attribute(self, owner: Held, name: str) -> Any:
        """`object.__getattribute__`."""
        kind, label = self.type_of(owner), f"{owner.label}.{name}"
        if name == "__dict__" and (attributes := self.dict_of(owner)):
            return attributes
        member = self.member(kind, name)
        if member is None or not any(
            self.member(self.type_of(member), method) for method in ("__set__", "__delete__")
        ):
            try:
                return self.entry(self.dict_of(owner), name, label)
            except MissingError:
                if member is None:
                    raise
        return self._bind(member, owner, kind, label)

    def fall_back(self, owner: Held, name: str, lookup: Held) -> Any:
        """Calls the class's `__getattr__`."""
        return self.call(lookup, (owner, name), {})

    def _class_attribute(self, owner: Held, name: str) -> Any:
        kind, label = self.guard.same(owner.variable), f"{owner.label}.{name}"
        if issubclass(kind, Enum) and name in kind._member_map_:
            return self.held(kind._member_map_[name], label)
        member, lookup = self.member(kind, name), self.member(type(kind), "__getattribute__")
        if member and lookup and lookup.value is type.__getattribute__ and not self.member(type(kind), name):
            return self._bind(member, None, kind, label)
        raise UnreadableError(f"reads {label}")

    def real_attribute(self, owner: Held | Super, name: str) -> Any:
        """Raises MissingError."""
        if isinstance(owner, Super):
            kind, label = self.type_of(owner.owner), f"super().{name}"
            if member := self.member(kind, name, owner.after):
                return self._bind(member, owner.owner, kind, label)
            raise MissingError(label)
        kind = self.type_of(owner)
        if issubclass(kind, type):
            return self._class_attribute(owner, name)
        try:
            if self._has_plain_lookup(kind):
                return self.stored_attribute(owner, name)
            return self.call(self.member(kind, "__getattribute__"), (owner, name), {})
        except MissingError:
            if issubclass(kind, ModuleType) and not self.guard.test(
                f"'__getattr__' not in {owner.variable}.__dict__"
            ):
                raise UnreadableError(f"reads {owner.label}.{name}, which is made on demand") from None
            if (lookup := self.member(kind, "__getattr__")) is None:
                raise
        return self.fall_back(owner, name, lookup)

    def global_variable(self, home: Held, name: str) -> Any:
        try:
            return self.entry(self.guard.fetch(f"{home.variable}.__globals__", name), name, name)
        except MissingError:
            return self.entry(self.held(vars(builtins), name), name, name)

    def captured_variable(self, cell: Captured, name: str) -> Any:
        self.names.add("cell_contents")
        try:
            return self.read(f"{cell.function.variable}.__closure__[{cell.index}].cell_contents", name)
        except ValueError:
            raise UnreadableError(f"reads {name}, which has no value") from None

    def _listed(self, sequence: Held) -> list[Any]:
        self.observe(sequence.label)
        count = self.guard.equal(f"len({sequence.variable})")
        if count > MAX_ITEMS:
            raise UnreadableError(f"goes through {sequence.label}, which is too long")
        return [self.read(f"{sequence.variable}[{i}]", f"{sequence.label}[{i}]") for i in range(count)]

    def is_stock(self, container: Held, base: type, *methods: str) -> bool:
        """Whether it is a `base`, with those methods as Python wrote them."""
        kind = self.type_of(container)
        members = (self.member(kind, method) for method in methods)
        return issubclass(kind, base) and all(
            member and type(member.value) in NATIVE_FUNCTIONS and self.guard.same(member.variable)
            for member in members
        )

    def real_keys(self, table: Held) -> list[Any]:
        if not self.is_stock(table, dict, "__iter__", "__len__", "__contains__", "__getitem__"):
            raise UnreadableError(f"goes through {table.label}")
        if len(table.value) > MAX_ITEMS or not self.is_constant([*table.value]):
            raise UnreadableError(f"goes through {table.label}, whose keys are too many or not plain")
        self.observe(table.label)
        keys: list[Any] = self.guard.equal(f"[*{table.variable}]")
        return keys[:]

    def real_items(self, container: Held) -> list[Any]:
        if any(
            self.is_stock(container, base, "__iter__", "__len__", "__getitem__") for base in (list, tuple)
        ):
            return self._listed(container)
        return self.real_keys(container)

    def real_item(self, container: Held, key: Any) -> Any:
        label = f"{container.label}[{key!r}]"
        if self.is_stock(container, dict, "__contains__", "__getitem__"):
            try:
                return self.entry(container, key, label)
            except MissingError:
                raise UnreadableError(f"reads {label}, which is absent") from None
        if type(key) is int and self.is_stock(container, list, "__getitem__"):
            return self.read(f"{container.variable}[{key}]", label)
        return self.real_items(container)[key]
