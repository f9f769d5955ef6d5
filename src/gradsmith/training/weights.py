"""Moving weights in and out of a store under their users' names."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.files import PathLike
from gradsmith.ir import Array
from gradsmith.passes.names import listed, suggestion
from gradsmith.training.checkpoint import read_weights
from gradsmith.training.step import WEIGHTS, Role
from gradsmith.training.store import Store


def export_weights(store: Store, roles: Collection[Role]) -> dict[str, Array]:
    """Copies by name. A tied weight is one array under each of its names."""
    exported: dict[str, Array] = {}
    with store.lock:
        for entry in store.having(roles):
            store.require_weights([entry.name])
            exported |= dict.fromkeys((entry.name, *entry.aliases), store.read(entry.name))
    return exported


def load_weights(store: Store, roles: Collection[Role], given: Any, what: str) -> None:
    """Set the entries of `roles`, each a `what`, from a full list or from some of them by name."""
    entries = store.having(roles)
    if isinstance(given, list | tuple):
        if len(given) != len(entries):
            raise InvalidValueError(
                f"expected {len(entries)} {what}s ({listed(entry.name for entry in entries)}), "
                f"but got {len(given)}"
            )
        given = {entry.name: value for entry, value in zip(entries, given, strict=True)}
    if not isinstance(given, Mapping):
        raise InvalidTypeError(f"{what}s come in a list or a dict, not a {type(given).__name__}")
    owners = {name: entry.name for entry in entries for name in (entry.name, *entry.aliases)}
    if unknown := [name for name in given if name not in owners]:
        raise InvalidValueError(
            f"the model has no {what} named {listed(unknown)}", hint=suggestion(unknown[0], owners)
        )
    arrays: dict[str, Array] = {}
    spelled: dict[str, str] = {}
    for name, value in given.items():
        owner = owners[name]
        array = store.checked(owner, value, name)
        if owner in arrays and not np.array_equal(arrays[owner], array, equal_nan=True):
            raise InvalidValueError(
                f"{spelled[owner]} and {name} are one tied weight, but were given different values"
            )
        arrays[owner], spelled[owner] = array, name
    store.write(arrays)


def load_weights_file(store: Store, path: PathLike) -> None:
    """Set the parameters and states that the file holds."""
    weights = read_weights(path)
    if not weights:
        raise InvalidValueError(f"{path} holds no weights")
    try:
        load_weights(store, WEIGHTS, weights, "weight")
    except Error as error:
        error.where = str(path)
        raise
