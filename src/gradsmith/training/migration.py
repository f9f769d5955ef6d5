"""Reading checkpoints and device states whose arrays are laid out as in the first release.

That layout has no master copies, no random counter but training's, and no sums but the gradients
and their count. It has optimizer state for the parameters without a gradient, and a view of a
weight as a weight of its own.
"""

from collections.abc import Mapping

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.files import PathLike
from gradsmith.ir import Array, TensorType
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops.strided import View
from gradsmith.training.step import (
    CALLS,
    COUNT,
    MASTER,
    OPTIMIZER,
    PENDING,
    SEED,
    SUMS,
    Entry,
    Role,
)
from gradsmith.training.ties import UNTIE


def migrated(
    arrays: Mapping[str, Array], entries: Mapping[str, Entry], source: PathLike
) -> dict[str, Array]:
    """`arrays` as `entries` have them. What does not fit is left for the caller to report."""
    result = dict(arrays)
    for entry in entries.values():
        for name in entry.spared:
            result.pop(name, None)
        for view in entry.views:
            if _has(arrays, entry.name, entry.type.shape) and _has(arrays, view.name, view.shape):
                _fold(result, view, source)
        if _is_newer(entry) and entry.name not in arrays:
            start = np.full(tuple(map(int, entry.type.shape)), entry.start, entry.type.dtype)
            if entry.name.startswith(MASTER) and _has(arrays, str(entry.like), entry.type.shape):
                start[...] = arrays[str(entry.like)]
            result[entry.name] = start
    return result


def first_layout(entries: Mapping[str, Entry]) -> dict[str, TensorType]:
    """The arrays of a device state in the first layout, apart from those of views."""
    layout = {}
    for entry in entries.values():
        if entry.role != Role.FROZEN and not _is_newer(entry):
            layout[entry.name] = entry.type
        type_ = TensorType(entry.type.shape, compute_dtype(entry.type.dtype))
        layout |= dict.fromkeys(entry.spared, type_)
    return layout


def _is_newer(entry: Entry) -> bool:
    if entry.role in (Role.RANDOM, Role.ACCUMULATOR):
        return entry.name not in (SEED, CALLS, PENDING, COUNT) and not entry.name.startswith(SUMS)
    return entry.name.startswith(MASTER)


def _has(arrays: Mapping[str, Array], name: str, shape: object) -> bool:
    return name in arrays and arrays[name].shape == shape


def _fold(arrays: dict[str, Array], view: View, source: PathLike) -> None:
    """Leave out a view that agrees with its base. One that does not is work that would be lost."""
    base, pending = arrays[view.base], arrays.pop(SUMS + view.name, np.zeros(()))
    if pending.any() or not view.agrees(arrays.pop(view.name), base):
        raise InvalidValueError(
            f"in {source}, {view.name} and {view.base} have trained apart, but in this model they "
            "share memory",
            hint=UNTIE,
        )
    for name in [name for name in arrays if name.startswith(OPTIMIZER)]:
        if name.removeprefix(OPTIMIZER).partition("/")[2] == view.name:
            del arrays[name]
