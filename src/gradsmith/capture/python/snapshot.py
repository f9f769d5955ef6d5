"""Finding what a function can read, just before it does.

A container is visited whole. An attribute, a closure cell or a global is visited when a line that
mentions its name is about to run, so the guards cover all that was read, and little else.
"""

from __future__ import annotations

import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsmith.capture.python.bytecode import Author, author_of
from gradsmith.capture.python.places import (
    MISSING,
    Access,
    Place,
    PlaceKind,
    Reading,
    entries_of,
    fixed_attributes,
    is_plain,
    kind_of,
    refill,
    store,
)
from gradsmith.frontends.torch.memo import once_for_each_type

_LONG = 64  # plain elements from which a container is compared whole, and none is followed
_HOLDERS = (torch.nn.Module, torch.optim.Optimizer)  # what lies in these is never the batch
_TABLE_TYPES = (dict, OrderedDict)
_TABLES = ("_modules", "_parameters", "_buffers")  # which a path leaves out, as the user does


class Change(NamedTuple):
    """`key` of `holder` became `value`, which may be MISSING. A key of None is all the contents."""

    holder: Place
    key: Any
    value: Any


class HeapSnapshot:
    """`choose` sees each new place first, and may change its kind or give it a stand-in.

    `visited` sees an object last, once its attributes are on record.
    """

    def __init__(self, choose: Callable[[Place], None], visited: Callable[[Place], None]) -> None:
        self.places: list[Place] = []
        self.attributes: set[str] = set()  # that the program has loaded by name
        self._names: set[str] = set()  # all that it may have loaded
        self._choose, self._visited = choose, visited
        self._by_identity: dict[int, Place] = {}
        self._torch_names: set[str] = set()  # these matter only in objects of PyTorch's classes
        self._stored: set[str] = set()
        self._stored_globals: defaultdict[Place, set[str]] = defaultdict(set)
        self._waiting: defaultdict[str, list[Callable[[], Any]]] = defaultdict(list)
        self._waiting_for_torch: defaultdict[str, list[Callable[[], Any]]] = defaultdict(list)
        self._globals: set[Place] = set()
        self._modules: set[Place] = set()  # those of `_globals` that are reached as attributes
        self._bare: set[Place] = set()  # functions with no attributes, which need no guard so far
        self._arrays: dict[Place, Any] = {}  # as they were
        self._follows_all = False

    def place_of(self, value: Any) -> Place | None:
        """The place of an object that has been visited, or of its stand-in."""
        return self._by_identity.get(id(value))

    def root(self, value: Any, path: str) -> Place:
        """The place of an object, which the guards themselves hold if nothing else does."""
        known = self.place_of(value)
        return known or self._visit(Place(value, kind_of(value), path, None, Access.ROOT))

    def argument(self, position: int, value: Any, path: str, is_input: bool) -> Place:
        place = Place(value, kind_of(value), path, None, Access.ARGUMENTS, position)
        place.is_input = is_input and not isinstance(value, _HOLDERS)
        return self._visit(place)

    def attribute(self, holder: Place, name: str, path: str | None = None) -> Place:
        """An attribute that no table lists, such as a tensor's `grad`."""
        if name not in holder.children:
            value = getattr(holder.value, name)
            self._child(holder, Access.ATTRIBUTE, name, value, path or f"{holder.path}.{name}")
        return holder.children[name]

    def reading(self, read: Callable[[], Any], path: str) -> Any:
        """`read()`, which every later call must give too."""
        holder, value = Place(Reading(read), PlaceKind.OPAQUE, path, None, Access.ROOT), read()
        kind = PlaceKind.PLAIN if is_plain(value) else PlaceKind.OPAQUE
        self.places += holder, Place(value, kind, path, holder, Access.ATTRIBUTE, "value")
        if kind is PlaceKind.OPAQUE:
            self.root(value, path)
        return value

    def pin(self, value: Any) -> None:
        """Have the place of `value` hold that very object in every call, and not just its like."""
        if (known := self.place_of(value)) is not None:
            pinned = Place(value, PlaceKind.ALIAS, known.path, None, Access.ROOT, original=known)
            self.places.append(pinned)

    def watch_attributes(self, function: Any) -> None:
        """For a function that had none, and is given one or asked for one."""
        if (place := self.place_of(function)) in self._bare:
            self._bare.remove(place)
            self._namespace(place, vars(function)).entries = {}

    def adopt(self, mapping: Place, key: Any) -> None:
        """Take an entry that has just been set as one that `mapping` had before the call."""
        mapping.entries[key] = mapping.value[key]
        self._visit_element(mapping, [id(each) for each in mapping.entries].index(id(key)), key)

    # What the running code is about to use

    def load(self, names: Iterable[str], author: Author = Author.PROGRAM) -> None:
        known = self._torch_names if author is Author.TORCH else self._names
        for name in [name for name in names if name not in known]:
            known.add(name)
            waiting = self._waiting_for_torch.pop(name, [])
            waiting += [] if author is Author.TORCH else self._waiting.pop(name, [])
            for follow in waiting:
                follow()

    def load_everything(self) -> None:
        """For code that lists an object's attributes."""
        self._follows_all = True
        self.load([*self._waiting, *self._waiting_for_torch])

    def note_stored(self, names: Iterable[str]) -> None:
        self._stored.update(names)
        self._stored.discard("__annotations__")  # which every decorator gives its new function

    def use_globals(
        self, table: dict[str, Any], loaded: Iterable[str], stored: Iterable[str]
    ) -> None:
        space = self._namespace_of_module(table)
        self._stored_globals[space].update(stored)
        for name in loaded:
            self._item(space, name, name)

    def loaded_names(self) -> frozenset[str]:
        return frozenset(self._names | self._torch_names)

    def is_globals(self, place: Place) -> bool:
        return place in self._globals

    # The walk

    def _visit(self, place: Place) -> Place:
        value = place.value
        self.places.append(place)
        has_identity = place.kind is not PlaceKind.PLAIN and not isinstance(value, tuple)
        if has_identity and (known := self.place_of(value)) is not None:
            place.kind, place.original, place.stand_in = PlaceKind.ALIAS, known, known.stand_in
            if place.holder is not None and place.holder.key in _TABLES:  # the name that users know
                known.path = min(known.path, place.path, key=lambda path: ("[" in path, len(path)))
            return place
        self._choose(place)
        if has_identity:
            self._by_identity[id(value)] = self._by_identity[id(place.seen)] = place
        if place.kind in (PlaceKind.SEQUENCE, PlaceKind.MAPPING, PlaceKind.SET):
            self._visit_container(place)
        elif isinstance(value, types.ModuleType):
            self._visit_module(place)
        elif isinstance(value, type):
            self._visit_class(place)
        elif isinstance(value, weakref.ref):
            self.reading(value, f"{place.path}()")
        elif isinstance(value, ContextVar):
            self.reading(partial(value.get, None), f"{place.path}.get()")
        elif place.kind is PlaceKind.ARRAY and place.seen is value:
            self._arrays[place] = np.array(value)
        if place.kind in (PlaceKind.OBJECT, PlaceKind.SEQUENCE, PlaceKind.MAPPING):
            self._visit_attributes(place)
            self._visited(place)
        elif place.kind is PlaceKind.TENSOR and place.seen is value:
            self._visit_attributes(place)  # some optimizers keep their state on the parameter
        return place

    def _child(self, holder: Place, access: Access, key: Any, value: Any, path: str) -> Place:
        place = Place(value, kind_of(value), path, holder, access, key)
        place.is_input = (
            holder.is_input and place.is_replaceable and not isinstance(value, _HOLDERS)
        )
        holder.children[("key", key) if access is Access.KEY else key] = place
        return self._visit(place)

    def _entry(self, holder: Place, access: Access, key: Any, at: Any, path: str) -> None:
        """Visit the entry `at` of `holder`, and put its stand-in there if it gets one."""
        place = self._child(holder, access, key, holder.entries[at], path)
        if place.stand_in is not MISSING and not isinstance(holder.value, tuple):
            store(*writable(holder), at, place.stand_in)

    def _visit_container(self, place: Place) -> None:
        value = place.value
        place.entries = entries = entries_of(place)
        if not entries:
            return
        contents = [*entries, *entries.values()]
        if place.kind is PlaceKind.SET or (len(entries) >= _LONG and all(map(is_plain, contents))):
            return
        for position, key in enumerate(entries):
            self._visit_element(place, position, key)
        if isinstance(value, tuple):
            items = [place.children[n].seen for n in range(len(place.children))]
            if any(new is not old for new, old in zip(items, value, strict=False)):
                place.stand_in = tuple.__new__(type(value), items)

    def _visit_element(self, place: Place, position: int, key: Any) -> None:
        if not is_plain(key):
            self._child(place, Access.KEY, position, key, f"a key of {place.path}")
        label = repr(key) if is_plain(key) else (self.place_of(key) or place).path
        path = f"{place.path}.{key}" if place.key in _TABLES else f"{place.path}[{label}]"
        self._entry(place, Access.ELEMENT, position, key, path)

    def _visit_attributes(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if kind in (dict, list, tuple) or _is_idle_hooks(place):
            return
        is_torch = _is_of_torch(kind)
        if place.kind is PlaceKind.OBJECT:
            place.entries = entries_of(place)
            for name in fixed_attributes(value):
                if getattr(value, name) is not None:
                    self._child(place, Access.ATTRIBUTE, name, getattr(value, name), place.path)
            for name in place.entries:
                self._when_loaded(name, is_torch, partial(self._slot, place, name))
        if isinstance(value, types.CellType) and place.entries:
            self._slot(place, "cell_contents")
        if isinstance(value, types.FunctionType):
            is_torch = author_of(value.__globals__.get("__name__")) is Author.TORCH
            for position, name in enumerate(value.__code__.co_freevars):
                self._when_loaded(name, is_torch, partial(self._cell, place, position))
        table = getattr(value, "__dict__", None)
        if isinstance(value, types.FunctionType) and not table:
            self._bare.add(place)
        elif type(table) is dict:
            self._follow(self._namespace(place, table), place.path, is_torch)
        if author_of(kind.__module__) is Author.PROGRAM:
            self.root(kind, kind.__name__)

    def _visit_class(self, place: Place) -> None:
        kind = place.value
        if author_of(kind.__module__) is Author.PROGRAM:
            self._follow(self._namespace(place, vars(kind)), place.path, is_torch=True)
            for base in kind.__bases__:
                if author_of(base.__module__) is Author.PROGRAM:
                    self.root(base, base.__name__)

    def _visit_module(self, place: Place) -> None:
        if author_of(place.value.__name__) is Author.PROGRAM:
            self._modules.add(space := self._namespace_of_module(vars(place.value)))
            self._follow(space, place.path, is_torch=False)

    def _namespace(self, holder: Place, table: Any) -> Place:
        space = Place(table, PlaceKind.NAMESPACE, holder.path, holder, Access.ATTRIBUTE, "__dict__")
        space.entries, space.is_input = entries_of(space), holder.is_input
        holder.children["__dict__"] = space
        self.places.append(space)
        return space

    def _namespace_of_module(self, table: dict[str, Any]) -> Place:
        if (space := self.place_of(table)) is None:
            space = Place(table, PlaceKind.NAMESPACE, str(table.get("__name__")), None, Access.ROOT)
            self._by_identity[id(table)], space.entries = space, dict(table)
            self.places.append(space)
            self._globals.add(space)
        return space

    def _follow(self, space: Place, path: str, is_torch: bool) -> None:
        if "__wrapped__" in space.entries:  # which a decorator calls from native code, or from ours
            self._item(space, "__wrapped__", path)
        for name, value in space.entries.items():
            if not isinstance(name, str) or name == "_abc_impl":
                continue
            if name.startswith("__") and _has_closure(value):  # an operator, which no line names
                self._item(space, name, path)
            elif not name.startswith("__") or name == "__call__":
                label = path if name in _TABLES else f"{path}.{name}"
                self._when_loaded(name, is_torch, partial(self._item, space, name, label))

    def _when_loaded(self, name: str, is_torch: bool, follow: Callable[[], Any]) -> None:
        if name in self._names or (name in self._torch_names if is_torch else self._follows_all):
            follow()
        else:
            (self._waiting_for_torch if is_torch else self._waiting)[name].append(follow)

    def _item(self, space: Place, name: str, path: str) -> None:
        # If the function has stored something else there first, the old value does not matter.
        old = space.entries.get(name, MISSING)
        if name not in space.children and old is not MISSING and space.value.get(name) is old:
            self._entry(space, Access.ITEM, name, name, path)

    def _slot(self, place: Place, name: str) -> None:
        if name not in place.children and entries_of(place).get(name) is place.entries[name]:
            path = place.path if name == "cell_contents" else f"{place.path}.{name}"
            self._entry(place, Access.ATTRIBUTE, name, name, path)

    def _cell(self, function: Place, position: int) -> None:
        name = function.value.__code__.co_freevars[position]
        function.is_input = False
        self._child(function, Access.CELL, position, function.value.__closure__[position], name)

    # After the function has run

    def _watch_new_attributes(self) -> None:
        for place in [each for each in self._bare if vars(each.value)]:
            self.watch_attributes(place.value)

    def _touched(self) -> list[Place]:
        """The places whose entries may have changed: most tables are empty, and stay so."""
        return [
            place
            for place in self.places
            if place.entries or type(place.value) not in _TABLE_TYPES or place.value
        ]

    def changes(self) -> list[Change]:
        self._watch_new_attributes()
        return [change for place in self._touched() for change in self._changes(place)]

    def changed_arrays(self) -> list[Place]:
        arrays = self._arrays.items()
        return [place for place, old in arrays if place.value.tobytes() != old.tobytes()]

    def array_under(self, address: int) -> Place | None:
        """The place of the array whose memory holds `address`."""
        for place in self._arrays:
            start, end = np.lib.array_utils.byte_bounds(place.value)
            if start <= address < end:
                return place
        return None

    def undo(self) -> None:
        """Put everything back as it was."""
        self._watch_new_attributes()
        for place in self.changed_arrays():
            place.value[...] = self._arrays[place]
        for place in self._touched():
            if place.kind in (PlaceKind.SEQUENCE, PlaceKind.SET) and not isinstance(
                place.value, tuple
            ):
                if _differs(place.entries, entries_of(place)):
                    refill(place.value, place.entries.values())
            elif place.kind in (PlaceKind.MAPPING, PlaceKind.NAMESPACE, PlaceKind.OBJECT):
                now = entries_of(place)
                for key in self._watched(place, now):
                    if now.get(key, MISSING) is not (old := place.entries.get(key, MISSING)):
                        store(*writable(place), key, old)

    def guard_idle_stores(self) -> None:
        """Storing the value that is there already shows as no change, so it must stay there."""
        for place in list(self.places):
            stored = self._stored_globals[place] if place in self._globals else self._stored
            if place.kind is PlaceKind.OBJECT:
                for name in stored.intersection(place.entries):
                    self._slot(place, name)
            elif place.kind is PlaceKind.NAMESPACE:
                stored = stored | self._stored if place in self._modules else stored
                for name in stored.intersection(place.entries):
                    self._item(place, name, f"{place.path}.{name}")

    def _watched(self, place: Place, now: dict[Any, Any]) -> Iterable[Any]:
        if place not in self._globals:
            return [*now, *(key for key in place.entries if key not in now)]
        # Other threads and imports change a module too.
        return {*place.children, *self._stored_globals[place], *self._stored.intersection(now)}

    def _changes(self, place: Place) -> Iterator[Change]:
        if place.kind not in (
            PlaceKind.SEQUENCE,
            PlaceKind.SET,
            PlaceKind.MAPPING,
            PlaceKind.NAMESPACE,
            PlaceKind.OBJECT,
        ):
            return
        if isinstance(place.value, tuple):
            return
        expected, now = dict(place.entries), entries_of(place)
        keys = list(place.entries)
        for child in place.children.values():
            at = keys[child.key] if child.access is Access.ELEMENT else child.key
            if child.access is not Access.KEY and child.stand_in is not MISSING and at in expected:
                expected[at] = child.stand_in
        if place.kind in (PlaceKind.SEQUENCE, PlaceKind.SET):
            if _differs(expected, now):
                yield Change(place, None, list(now.values()))
            return
        for key in self._watched(place, now):
            if (new := now.get(key, MISSING)) is not expected.get(key, MISSING):
                yield Change(place, key, new)


def writable(place: Place) -> tuple[Any, bool]:
    """The object to `store` the entries of `place` in, and whether they are its attributes."""
    if isinstance(place.value, types.MappingProxyType) and place.holder is not None:
        return place.holder.value, True
    return place.value, place.kind is PlaceKind.OBJECT


@once_for_each_type
def _is_of_torch(kind: type) -> bool:
    return any(author_of(each.__module__) is Author.TORCH for each in kind.__mro__)


def _is_idle_hooks(place: Place) -> bool:
    """Whether `place` is an empty table of hooks, of which a layer has many."""
    return type(place.value) is OrderedDict and not place.value and place.path.endswith("_hooks")


def _has_closure(value: Any) -> bool:
    return type(value) is types.FunctionType and bool({*value.__code__.co_freevars} - {"__class__"})


def _differs(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return len(old) != len(new) or any(old[key] is not new[key] for key in old)
