"""Guards: one generated function that checks every place, and fetches those that a call needs.

The text holds only our own names. Keys and values of the user's are its constants.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gradsmith.capture.python.guard_code import GuardCode, GuardLine, compiled
from gradsmith.capture.python.places import Access, Place, PlaceKind, is_plain
from gradsmith.capture.python.snapshot import HeapSnapshot


def _autocast() -> Any:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


# What a trace takes from the thread, and not from any object.
_SETTINGS: dict[str, Callable[[], Any]] = {
    "the gradient mode": torch.is_grad_enabled,
    "the default dtype": torch.get_default_dtype,
    "autocast": _autocast,
}
_SINGLETONS = (type(None), bool, torch.dtype, type(...))
_CONTAINERS = (PlaceKind.SEQUENCE, PlaceKind.MAPPING, PlaceKind.SET)


def _same_array(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes())


def _is_leaf(place: Place) -> bool:
    """Whether `place` is an entry of a namespace that need only be empty, or be what it was."""
    if place.access is not Access.ITEM:
        return False
    if place.kind in _CONTAINERS:
        return not place.entries
    return place.kind in (PlaceKind.PLAIN, PlaceKind.OPAQUE)


def _differing(
    leaves: Sequence[tuple[Any, PlaceKind, str]], held: list[Any], table: Any
) -> str | None:
    """The path of the first of `leaves` that differs in `table`. The first have values in `held`.

    An equal value takes the old one's place, so that the next call need only compare identities.
    """
    for position, (key, kind, path) in enumerate(leaves):
        new = table[key]
        if kind in _CONTAINERS:
            if len(new):
                return path
        elif new is not (old := held[position]):
            is_like = kind is PlaceKind.PLAIN and type(new) is type(old)
            if not (is_like and (new == old if old == old else new != new)):
                return path
            held[position] = new
    return None


def _has_none_of(names: frozenset[str], known: Any, table: Any) -> bool:
    return names.isdisjoint(table.keys() - known)


class Guards:
    """Collects the checks. `variable` names the value at a place, for the caller's own lines."""

    def __init__(self, snapshot: HeapSnapshot) -> None:
        self._snapshot, self._loaded = snapshot, snapshot.loaded_names()
        self._numbers = {place: number for number, place in enumerate(snapshot.places)}
        self._constants: dict[str, Any] = {
            "same_array": _same_array,
            "differing": _differing,
            "values": dict.values,
            "is_": operator.is_,
        }
        self._names: dict[int, str] = {}  # of the constants
        self._lines: list[GuardLine] = []
        for path, read in _SETTINGS.items():
            self.require(f"{self.constant(read)}() is {self.constant(read())}", path)
        for place in snapshot.places:
            if not _is_leaf(place):
                self._fetch(place)
                self._check(place)
            if place.kind is PlaceKind.NAMESPACE:
                self._check_leaves(place)

    def variable(self, place: Place) -> str:
        if place.holder is not None and _is_leaf(place):
            return f"{self.variable(place.holder)}[{self.constant(place.key)}]"
        return f"v{self._numbers[place]}"

    def constant(self, value: Any) -> str:
        if (name := self._names.get(id(value))) is None:
            name = self._names[id(value)] = f"k{len(self._constants)}"
            self._constants[name] = value
        return name

    def require(self, condition: str, path: str) -> None:
        self._lines.append(GuardLine(f"if not ({condition}): return {self.constant(path)}", path))

    def require_none(self, finding: str, path: str) -> None:
        """`finding` is an expression for the path of what differs, or else is false."""
        self._lines.append(GuardLine(f"if path := ({finding}): return path", path))

    def assign(self, expression: str, path: str) -> str:
        """The name of a new variable."""
        name = f"w{len(self._lines)}"
        self._lines.append(GuardLine(f"{name} = {expression}", path))
        return name

    def compile(self, results: Sequence[Sequence[str]]) -> GuardCode:
        """`bind(arguments)`: a tuple for each of `results`, or the path of what differs."""
        tuples = "".join(f"({''.join(f'{each}, ' for each in group)}), " for group in results)
        return compiled(
            [*self._lines, GuardLine(f"return ({tuples})", "a tensor")], self._constants
        )

    def _fetch(self, place: Place) -> None:
        if place.access is Access.ROOT:
            self._constants[self.variable(place)] = place.value
            return
        holder = self.variable(place.holder) if place.holder else ""
        if place.access is Access.ARGUMENTS:
            source = f"arguments[{place.key}]"
        elif place.access is Access.ITEM:
            source = f"{holder}[{self.constant(place.key)}]"
        elif place.access is Access.CELL:
            source = f"{holder}.__closure__[{place.key}]"
        elif place.access is Access.ATTRIBUTE and place.key in ("__dict__", "grad"):
            source = f"{holder}.{place.key}"
        elif place.access is Access.ATTRIBUTE:
            source = f"getattr({holder}, {self.constant(place.key)})"
        else:
            return  # unpacked by its holder
        self._lines.append(GuardLine(f"{self.variable(place)} = {source}", place.path))

    def _check(self, place: Place) -> None:
        name, value, kind, k = self.variable(place), place.value, place.kind, self.constant
        is_held = place.access is Access.ROOT
        same_type = f"type({name}) is {k(type(value))}"
        conditions = [] if is_held else [same_type]
        if kind is PlaceKind.ALIAS:
            assert place.original is not None
            conditions = [f"{name} is {self.variable(place.original)}"]
        elif kind is PlaceKind.OPAQUE or isinstance(value, _SINGLETONS):
            conditions = [] if is_held else [f"{name} is {k(value)}"]
        elif kind is PlaceKind.PLAIN:
            conditions.append(f"{name} == {k(value)}" if value == value else f"{name} != {name}")
            conditions = [f"{name} is {k(value)} or {' and '.join(conditions)}"]
        elif kind is PlaceKind.ARRAY and not place.is_input:
            conditions.append(f"same_array({name}, {k(np.array(value))})")
        elif kind is PlaceKind.NAMESPACE:
            conditions = self._no_new_names(place)
        elif kind is PlaceKind.OBJECT and callable(value) and hasattr(value, "__code__"):
            conditions.append(f"{name}.__code__ is {k(value.__code__)}")
        elif kind in _CONTAINERS:
            return self._check_container(place, conditions)
        if conditions:
            self.require(" and ".join(conditions), place.path)

    def _no_new_names(self, place: Place) -> list[str]:
        if self._snapshot.is_globals(place):
            return []
        name, test = self.variable(place), partial(_has_none_of, self._loaded, tuple(place.entries))
        return [f"len({name}) == {len(place.entries)} or {self.constant(test)}({name})"]

    def _check_leaves(self, space: Place) -> None:
        """All in one line, since a layer has dozens and Python is slow to compile many lines."""
        leaves = list(filter(_is_leaf, space.children.values()))
        if not leaves:
            return
        name, k, tests = self.variable(space), self.constant, []

        def fetched(places: list[Place]) -> str:
            if len(places) == 1:
                return f"({self.variable(places[0])},)"
            return f"{k(operator.itemgetter(*(each.key for each in places)))}({name})"

        if empty := [each for each in leaves if each.kind in _CONTAINERS]:
            tests.append(f"any(map(len, {fetched(empty)}))")
        held = [each for each in leaves if each.kind not in _CONTAINERS]
        values = k([each.value for each in held])
        if len(held) == 1:
            tests.append(f"{self.variable(held[0])} is not {values}[0]")
        elif held:
            tests.append(f"not all(map(is_, {fetched(held)}, {values}))")
        described = k([(x.key, x.kind, x.path) for x in (*held, *empty)])
        finding = f"({' or '.join(tests)}) and differing({described}, {values}, {name})"
        self.require_none(finding, space.path)

    def _check_container(self, place: Place, conditions: list[str]) -> None:
        name, entries, k = self.variable(place), place.entries, self.constant
        is_mapping = place.kind is PlaceKind.MAPPING
        values = f"values({name})" if is_mapping else name
        if isinstance(place.value, OrderedDict):  # its order is not that of the dict beneath it
            values = f"{k(OrderedDict.values)}({name})"
        parts = [place.children.get(position) for position in range(len(entries))]
        if not entries:
            conditions = [f"not len({name})"]
        elif place.kind is PlaceKind.SET:
            conditions.append(f"{name} == {k(type(place.value)(entries.values()))}")
        elif None in parts:
            conditions.append(f"[*{values}] == {k(list(entries.values()))}")
        if is_mapping and entries and all(map(is_plain, entries)):
            conditions.append(f"[*{name}] == {k(list(entries))}")
        if conditions:
            self.require(" and ".join(conditions), place.path)
        if entries and None not in parts:
            self._unpack(place, parts, values)
        if is_mapping and not all(map(is_plain, entries)):
            keys = [place.children.get(("key", position)) for position in range(len(entries))]
            self._unpack(place, keys, name)
            for position, key in enumerate(entries):
                if keys[position] is None:
                    self.require(f"list({name})[{position}] == {k(key)}", place.path)

    def _unpack(self, place: Place, parts: Sequence[Place | None], source: str) -> None:
        names = "".join(f"{self.variable(part) if part else '_'}, " for part in parts)
        self._lines.append(GuardLine(f"{names}= {source}", place.path))
