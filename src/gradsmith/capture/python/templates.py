"""Templates: how to make a value of the traced function again, from the results of a call.

They are partials and not closures, so that they can be kept on disk.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

from gradsmith.capture.python.places import MISSING, is_plain

# Takes the list of a call's leaves: its results, and the objects that the guards fetched.
Template: TypeAlias = Callable[[Sequence[Any]], Any]

_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def constant(value: Any) -> Template:
    return partial(_constant, value)


def _constant(value: Any, leaves: Sequence[Any]) -> Any:
    return value


def applied(function: Callable[..., Any], *parts: Template) -> Template:
    """The template of `function` called on what `parts` give."""
    return partial(_applied, function, parts)


def _applied(function: Callable[..., Any], parts: Sequence[Template], leaves: Sequence[Any]) -> Any:
    return function(*[part(leaves) for part in parts])


def _collected(kind: type, parts: Sequence[Template], leaves: Sequence[Any]) -> Any:
    return kind([part(leaves) for part in parts])


def template_of(value: Any, special: Callable[[Any], Template | None]) -> Template:
    """`special` has the templates of tensors and the like. The rest is built anew for each call.

    It raises `pickle.PicklingError` or `TypeError` if some object cannot be.
    """
    if (found := special(value)) is not None:
        return found
    if value is MISSING or (is_plain(value) and not isinstance(value, tuple)):
        return constant(value)
    if type(value) in (tuple, list):
        return partial(_collected, type(value), [template_of(each, special) for each in value])
    if type(value) is dict:
        return partial(_collected, dict, [template_of(each, special) for each in value.items()])
    return _pickled(value, special)


def leaf(position: int) -> Template:
    return itemgetter(position)


def _pickled(value: Any, special: Callable[[Any], Template | None]) -> Template:
    """Any other object, by the protocol that classes already follow."""
    parts: list[Template] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            found = special(each) or (constant(each) if isinstance(each, _SHARED) else None)
            parts.extend([found] if found else [])
            return len(parts) - 1 if found else None

    file = io.BytesIO()
    Pickler(file).dump(value)
    return partial(_unpickled, file.getvalue(), parts)


class _Unpickler(pickle.Unpickler):
    parts: Sequence[Template]
    leaves: Sequence[Any]

    def persistent_load(self, position: int) -> Any:
        return self.parts[position](self.leaves)


def _unpickled(data: bytes, parts: Sequence[Template], leaves: Sequence[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.parts, unpickler.leaves = parts, leaves
    return unpickler.load()
