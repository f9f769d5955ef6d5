"""Places: the values that existed before a call, each with the way to find it again."""

from __future__ import annotations

import enum
import numbers
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from gradsmith.frontends.torch.memo import once_for_each_type

MISSING: Any = object()

_PLAIN = (
    type(None), bool, str, bytes, numbers.Number, np.generic, range, PurePath, torch.dtype,
    torch.device, torch.memory_format, torch.layout, np.dtype, type(...), enum.Enum,
    types.UnionType, types.GenericAlias,
)  # fmt: skip


class PlaceKind(enum.Enum):
    PLAIN = "compared by value"
    NUMBER = "a number that is read at each call"
    TENSOR = "tensor"
    ARRAY = "array"
    SEQUENCE = "a list, a tuple or a deque"
    MAPPING = "a dict"
    SET = "set"
    OBJECT = "its attributes are followed by name"
    NAMESPACE = "the __dict__ of an object or a class, or a module's globals"
    SINK = "only given things, such as a list that is appended to or a logger"
    OPAQUE = "compared by identity"
    ALIAS = "the same object as at another place"


class Access(enum.Enum):
    """How a value is found from its holder. The guards spell these out."""

    ROOT = "the guards hold it"
    ARGUMENTS = "by position, among the arguments of the call"
    ELEMENT = "by position, in a sequence or among a dict's values"
    KEY = "by position, among a dict's keys"
    ITEM = "by name, in a namespace"
    ATTRIBUTE = "by name"
    CELL = "by position, in a function's closure"


@dataclass(eq=False, slots=True)
class Place:
    value: Any
    kind: PlaceKind
    path: str  # as the user would write it
    holder: Place | None
    access: Access
    key: Any = None
    is_input: bool = False  # part of the batch, as opposed to the model and its optimizer
    stand_in: Any = MISSING  # what the traced function sees, if not `value`
    original: Place | None = None  # of an alias
    entries: dict[Any, Any] = field(default_factory=dict)  # what it held before the function ran
    children: dict[Any, Place] = field(default_factory=dict)

    @property
    def seen(self) -> Any:
        return self.value if self.stand_in is MISSING else self.stand_in

    @property
    def is_replaceable(self) -> bool:
        """Whether the function would find a stand-in here. A bound method's object is fixed."""
        if self.holder is None:
            return self.access is Access.ARGUMENTS
        if self.access is Access.ATTRIBUTE:
            return self.key not in fixed_attributes(self.holder.value)
        if isinstance(self.holder.value, tuple):
            return self.holder.is_replaceable
        return self.access is not Access.KEY

    @property
    def entry(self) -> Any:
        """Its key among the entries of its holder."""
        if self.holder is not None and self.access is Access.ELEMENT:
            return list(self.holder.entries)[self.key]
        return self.key


class Reading:
    """State that no attribute or item leads to. The guards ask `read` for it again."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @property
    def value(self) -> Any:
        return self._read()


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_plain, value))
    return type(value) in (str, int) or isinstance(value, _PLAIN)


def kind_of(value: Any) -> PlaceKind:
    if (found := _kind_of_type(type(value))) is not None:  # a stand-in may mislead isinstance
        return found
    has_parts = hasattr(value, "__dict__") or fixed_attributes(value) or slots_of(type(value))
    return PlaceKind.OBJECT if has_parts or isinstance(value, types.CellType) else PlaceKind.OPAQUE


@once_for_each_type
def _kind_of_type(type_: type) -> PlaceKind | None:
    kinds: tuple[tuple[Any, PlaceKind], ...] = (
        (torch.Tensor, PlaceKind.TENSOR),
        (np.ndarray, PlaceKind.ARRAY),
        ((*_PLAIN, frozenset), PlaceKind.PLAIN),
        (list | tuple | deque, PlaceKind.SEQUENCE),
        (dict, PlaceKind.MAPPING),
        (set | bytearray, PlaceKind.SET),
        (type | types.ModuleType, PlaceKind.OPAQUE),
    )
    return next((kind for types_, kind in kinds if issubclass(type_, types_)), None)


def fixed_attributes(value: Any) -> tuple[str, ...]:
    """The attributes that the interpreter reads of `value`, with no name in any bytecode."""
    if isinstance(value, types.MethodType):
        return "__func__", "__self__"
    if isinstance(value, types.BuiltinMethodType):
        return () if isinstance(value.__self__, types.ModuleType | None) else ("__self__",)
    if isinstance(value, types.FunctionType):
        return "__defaults__", "__kwdefaults__"
    if isinstance(value, staticmethod | classmethod):
        return ("__func__",)
    if isinstance(value, property):
        return "fget", "fset"
    if isinstance(value, slice):
        return "start", "stop", "step"
    return ("func", "args", "keywords") if isinstance(value, partial) else ()


@once_for_each_type
def slots_of(kind: type) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    classes = (each for each in kind.__mro__ if "__slots__" in vars(each))
    members = (item for each in classes for item in vars(each).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def entries_of(place: Place) -> dict[Any, Any]:
    """What the value at `place` holds now, by the keys that `store` takes."""
    value = place.value
    if place.kind is PlaceKind.OBJECT:
        found = {name: _attribute(value, name) for name in slots_of(type(value))}
        return {name: each for name, each in found.items() if each is not MISSING}
    if place.kind in (PlaceKind.NAMESPACE, PlaceKind.MAPPING):
        if isinstance(value, OrderedDict):  # which keeps an order of its own
            return dict(OrderedDict.items(value))
        return dict(dict.items(value) if isinstance(value, dict) else value.items())
    return dict(enumerate(value))


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


def store(holder: Any, by_attribute: bool, key: Any, value: Any) -> None:
    """Set an attribute or an item of `holder`, or with `MISSING` delete it."""
    if not by_attribute:
        holder.__delitem__(key) if value is MISSING else holder.__setitem__(key, value)
        return
    base = type if isinstance(holder, type) else object  # past any __setattr__ of the user's
    base.__delattr__(holder, key) if value is MISSING else base.__setattr__(holder, key, value)


def refill(container: Any, items: Any) -> None:
    """Give a list, a deque or a set other contents."""
    container.clear()
    container.update(items) if isinstance(container, set) else container.extend(items)
