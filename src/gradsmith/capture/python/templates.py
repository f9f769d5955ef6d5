"""Templates: how to make a value of the traced function again, from the results of a call."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from gradsmith.capture.python.places import MISSING, is_plain

# Takes the list of a call's leaves: its results, and the objects that the guards fetched.
Template: TypeAlias = Callable[[Sequence[Any]], Any]

_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def constant(value: Any) -> Template:
    return lambda leaves: value


def template_of(value: Any, special: Callable[[Any], Template | None]) -> Template:
    """`special` has the templates of tensors and the like. The rest is built anew for each call.

    It raises `pickle.PicklingError` or `TypeError` if some object cannot be.
    """
    if (found := special(value)) is not None:
        return found
    if value is MISSING or (is_plain(value) and not isinstance(value, tuple)):
        return constant(value)
    if type(value) in (tuple, list):
        kind, parts = type(value), [template_of(each, special) for each in value]
        return lambda leaves: kind([part(leaves) for part in parts])
    if type(value) is dict:
        items = template_of(list(value.items()), special)
        return lambda leaves: dict(items(leaves))
    return _pickled(value, special)


def leaf(position: int) -> Template:
    return itemgetter(position)


def _pickled(value: Any, special: Callable[[Any], Template | None]) -> Template:
    """Any other object, by the protocol that classes already follow. The bytes stay in memory."""
    parts: list[Template] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            found = special(each) or (constant(each) if isinstance(each, _SHARED) else None)
            parts.extend([found] if found else [])
            return len(parts) - 1 if found else None

    class Unpickler(pickle.Unpickler):
        leaves: Sequence[Any]

        def persistent_load(self, position: int) -> Any:
            return parts[position](self.leaves)

    file = io.BytesIO()
    Pickler(file).dump(value)
    data = file.getvalue()

    def build(leaves: Sequence[Any]) -> Any:
        unpickler = Unpickler(io.BytesIO(data))
        unpickler.leaves = leaves
        return unpickler.load()

    return build
