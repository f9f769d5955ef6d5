"""Reading checkpoints and device states whose arrays are laid out as in the first release.

That layout has no master copies, no random counter but training's, and no sums but the gradients
and their count. It has optimizer state for masks and for parameters without a gradient. A view is a
weight of its own there, and a weight that an ONNX file stored as a copy of another is not.
"""

from collections.abc import Mapping

import numpy as np

from gradsmith.export import state_file
from gradsmith.files import PathLike
from gradsmith.ir import Array
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.routine import Role, StateVar
from gradsmith.ops.strided import StridedView
from gradsmith.training.engine.store import StateStore
from gradsmith.training.step.routines import CALLS, COUNT, MASTER, OPTIMIZER, PENDING, SEED, SUMS
from gradsmith.training.step.ties import UNTIE, TrainedApartError


def migrated(
    arrays: Mapping[str, Array], entries: Mapping[str, StateVar], source: PathLike
) -> dict[str, Array]:
    """`arrays` as `entries` have them. What does not fit is left for the caller to report."""
    result = dict(arrays)
    for entry in entries.values():
        for name in entry.spared:
            result.pop(name, None)
        if entry.is_mask and entry.role == Role.FROZEN:
            _drop_slots(result, entry.name)
        for view in entry.views:
            if _has(result, entry.name, entry.type.shape) and _has(result, view.name, view.shape):
                _fold(result, view, source)
        if entry.name not in result and (start := _made_up(entry, entries, arrays)) is not None:
            result[entry.name] = start
    if COUNT in entries and entries[COUNT].unused and np.any(arrays.get(COUNT, 0)):
        _reweigh_pending(result, entries)
    return result


def _reweigh_pending(arrays: dict[str, Array], entries: Mapping[str, StateVar]) -> None:
    """Convert calls that were accumulated as a mean over rows, for a loss that is not one.

    A sum gets back its calls' gradients. Any other loss needs totals that were not kept, so its
    unfinished step starts again.
    """
    kept = [entry for entry in entries.values() if entry.role == Role.ACCUMULATOR]
    is_sum = not any(map(_is_newer, kept))
    factor = arrays.get(PENDING, 0) / arrays[COUNT] if is_sum else 0
    for name in (entry.name for entry in kept if entry.name in arrays):
        scale = {PENDING: int(is_sum), COUNT: 0}.get(name, factor)
        arrays[name] = np.asarray(arrays[name] * scale, arrays[name].dtype)


def _made_up(
    entry: StateVar, entries: Mapping[str, StateVar], arrays: Mapping[str, Array]
) -> Array | None:
    """The value of an entry that the first layout lacks."""
    owner = entries[entry.like or entry.name]
    stored = owner.copy_of if owner.copy_of and owner.name not in arrays else owner.name
    if entry.name.startswith(MASTER):
        return arrays[stored].astype("float32") if stored in arrays else None
    if _is_newer(entry) or (entry.like and _was_state(owner, entries, arrays)):
        return np.full(tuple(map(int, entry.type.shape)), entry.start, entry.type.dtype)
    return arrays.get(entry.name.removesuffix(owner.name) + stored)


def _was_state(
    weight: StateVar, entries: Mapping[str, StateVar], arrays: Mapping[str, Array]
) -> bool:
    """Whether `weight` was merged with a running statistic, so that it had nothing to train it."""
    original = weight.copy_of or weight.name
    merged = [each for each in entries.values() if original in (each.name, each.copy_of)]
    is_apart = all(each.name in arrays for each in merged)
    return not is_apart and any(each.role == Role.STATE for each in merged)


def first_state(store: StateStore, optimizer: str) -> state_file.State:
    """A device state in the first layout. Only the names and types of its arrays count."""
    arrays = {}
    for entry in store.entries.values():
        if entry.role != Role.FROZEN and not _is_newer(entry):
            arrays[entry.name] = array = store.memory.view(entry.name)
            slot = np.broadcast_to(np.zeros((), compute_dtype(entry.type.dtype)), array.shape)
            arrays |= dict.fromkeys(entry.spared, slot)
    return state_file.State(optimizer, first_digest(store), arrays)


def first_digest(store: StateStore) -> str:
    """The hash of the frozen weights, among which the first layout counts their views."""
    arrays = {}
    for entry in store.having([Role.FROZEN]):
        arrays[entry.name] = base = store.memory.view(entry.name)
        arrays |= {view.name: view.of(base) for view in entry.views if view.place is not None}
    return state_file.digest(arrays.items())


def _is_newer(entry: StateVar) -> bool:
    if entry.role in (Role.RANDOM, Role.ACCUMULATOR):
        return entry.name not in (SEED, CALLS, PENDING, COUNT) and not entry.name.startswith(SUMS)
    return entry.name.startswith(MASTER)


def _has(arrays: Mapping[str, Array], name: str, shape: object) -> bool:
    return name in arrays and arrays[name].shape == shape


def _fold(arrays: dict[str, Array], view: StridedView, source: PathLike) -> None:
    """Leave out a view that agrees with its base. One that does not is work that would be lost."""
    is_pending = np.any(arrays.get(SUMS + view.name, 0))
    if is_pending or not view.agrees(arrays.pop(view.name), arrays[view.base]):
        raise TrainedApartError(
            f"in {source}, {view.name} and {view.base} have trained apart, but in this model they "
            "share memory",
            hint=UNTIE,
        )
    _drop_slots(arrays, view.name)


def _drop_slots(arrays: dict[str, Array], weight: str) -> None:
    arrays.pop(SUMS + weight, None)
    for name in [name for name in arrays if name.startswith(OPTIMIZER)]:
        if name.removeprefix(OPTIMIZER).partition("/")[2] == weight:
            del arrays[name]
