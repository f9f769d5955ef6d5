"""Moving weights in and out of a store under their users' names."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.files import PathLike
from gradsmith.ir import Array
from gradsmith.ir.routine import Role, StateVar
from gradsmith.names import listed, suggestion
from gradsmith.ops.strided import StridedView
from gradsmith.runtime.arrays import Result
from gradsmith.training.engine.store import StateStore, checked_as
from gradsmith.training.files.checkpoint import (
    RunSettings,
    read_settings,
    read_weights,
    require_omitted,
)
from gradsmith.training.quantize.encoder import FORMATS, encode
from gradsmith.training.quantize.weights import CODES, PARTS, SCALES, whole_names
from gradsmith.training.step.routines import PARAMETERS, WEIGHTS
from gradsmith.training.step.ties import UNTIE


def whole_weights(store: StateStore, entry: StateVar) -> tuple[str, ...]:
    """The names of the weight that `entry` holds, or holds the codes of."""
    names = (entry.name, *entry.aliases)
    if entry.name.endswith(SCALES) and entry.name.removesuffix(SCALES) in store.quantized:
        return ()
    is_codes = entry.name.endswith(CODES) and entry.name.removesuffix(CODES) in store.quantized
    return whole_names(names) if is_codes else names


def _whole_entries(store: StateStore, roles: Collection[Role]) -> list[StateVar]:
    """The weights as their user knows them: a quantized one is one float32 array."""
    found = []
    for entry in store.having(roles):
        if names := whole_weights(store, entry):
            type_ = entry.type if names[0] == entry.name else store.quantized[names[0]].type
            found.append(entry._replace(name=names[0], type=type_, aliases=names[1:]))
    return found


def _read(store: StateStore, name: str) -> Array:
    if name in store.entries:
        store.require_weights([name])
        return store.read(name)
    store.require_weights(parts := [name + part for part in PARTS])
    values = store.quantized[name].values({part: store.lent(part) for part in parts})
    return np.ascontiguousarray(values).view(Result)


def export_weights(
    store: StateStore, roles: Collection[Role], only: Collection[str] | None = None
) -> dict[str, Array]:
    """Copies by name. A tied weight is one array under each of its names, but for views."""
    entries = _whole_entries(store, roles)
    if only is not None:
        entries = [
            entry
            for entry in entries
            if any(name in only for name in (entry.name, *entry.aliases)) or entry.views
        ]
    exported: dict[str, Array] = {}
    with store.lock:
        for entry in entries:
            exported |= dict.fromkeys((entry.name, *entry.aliases), _read(store, entry.name))
    for view in _views(entries):
        exported[view.name] = view.of(exported[view.base]).copy().view(Result)
    # The backbone's order, in which a list of these can be loaded.
    aliases = {entry.name: entry.aliases for entry in entries}
    names = (each for name in _in_order(entries) for each in (name, *aliases.get(name, ())))
    return {name: exported[name] for name in names} | exported


def _views(entries: Sequence[StateVar]) -> list[StridedView]:
    return [view for entry in entries for view in entry.views]


def _in_order(entries: Sequence[StateVar]) -> list[str]:
    """The names by which the backbone takes these weights and their views."""
    names = [entry.name for entry in entries]
    for place, name in sorted((v.place, v.name) for v in _views(entries) if v.place is not None):
        names.insert(place, name)
    return names


def load_weights(store: StateStore, roles: Collection[Role], given: Any, what: str) -> None:
    """Set the entries of `roles`, each a `what`, from a full list or from some of them by name."""
    entries = _whole_entries(store, roles)
    if isinstance(given, list | tuple):
        names = _in_order(entries)
        if len(given) != len(names):
            raise InvalidValueError(
                f"expected {len(names)} {what}s ({listed(names)}), but got {len(given)}"
            )
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping):
        raise InvalidTypeError(f"{what}s come in a list or a dict, not a {type(given).__name__}")
    known = {entry.name: entry for entry in (*entries, *store.having(roles))}
    owners = {name: x.name for x in known.values() for name in (x.name, *x.aliases)}
    views = {view.name: view for view in _views(entries)}
    if unknown := [name for name in given if name not in owners and name not in views]:
        raise InvalidValueError(
            f"the model has no {what} named {listed(unknown)}",
            hint=suggestion(unknown[0], [*owners, *views]),
        )
    arrays: dict[str, Array] = {}
    spelled: dict[str, str] = {}
    for name, value in given.items():
        if name in views:
            continue
        owner = owners[name]
        array = checked_as(value, known[owner].type, name)
        if owner in arrays and not np.array_equal(arrays[owner], array, equal_nan=True):
            raise InvalidValueError(
                f"{spelled[owner]} and {name} are one tied weight, but were given different values"
            )
        arrays[owner], spelled[owner] = array, name
    parts = {views[n]: store.checked_view(views[n], given[n]) for n in given if n in views}
    with store.lock:
        store.write(_in_parts(store, _with_views(store, arrays, parts)))


def _in_parts(store: StateStore, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """`arrays`, with the quantized weights encoded. One that is as it was keeps its codes."""
    parts = {name: array for name, array in arrays.items() if name in store.entries}
    for name in (each for each in arrays if each not in store.entries):
        names = [name + part for part in PARTS]
        if store.unset.intersection(names) or not np.array_equal(_read(store, name), arrays[name]):
            dtype = store.entries[name + CODES].type.dtype
            format_ = next(each for each in FORMATS.values() if each.dtype == dtype)
            parts |= zip(names, encode(name, arrays[name], format_), strict=True)
    return parts


def _with_views(
    store: StateStore, arrays: Mapping[str, Array], parts: Mapping[StridedView, Array]
) -> dict[str, Array]:
    """`arrays`, and each base that is not among them with the values of its views put in."""
    bases = dict(arrays)
    for view, part in parts.items():
        if view.base not in bases:
            bases[view.base] = view.laid_out(store.read(view.base))
        if view.base not in arrays:
            view.of(bases[view.base])[...] = part
    for view, part in parts.items():
        if not view.agrees(part, bases[view.base]):
            raise InvalidValueError(
                f"{view.name} shares memory with {view.base}, but was given values that disagree",
                hint=UNTIE,
            )
    return bases


def copy_frozen(source: StateStore, destination: StateStore) -> None:
    """Give `destination` its frozen weights, of which `source` may keep some as views."""
    names = [each.name for each in destination.having([Role.FROZEN])]
    views = export_weights(source, PARAMETERS, only=())
    destination.write({name: views[name] if name in views else source.lent(name) for name in names})


def load_weights_file(store: StateStore, path: PathLike, lora_alpha: float | None) -> RunSettings:
    """Set the parameters and states that the file holds, and return its settings."""
    settings = read_settings(path)
    settings.require_alpha(lora_alpha, path)
    require_omitted(store, settings.omitted, path)
    weights = read_weights(path)
    if not weights:
        raise InvalidValueError(f"{path} holds no weights")
    try:
        load_weights(store, WEIGHTS, weights, "weight")
    except Error as error:
        error.where = str(path)
        raise
    return settings
