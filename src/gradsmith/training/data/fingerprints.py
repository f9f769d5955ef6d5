"""Telling data sets apart cheaply: by their sizes and an even sample of their values."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gradsmith.errors import Error
from gradsmith.ir import Array
from gradsmith.runtime.arrays import as_array

# How many values of an array are read: about a millisecond's worth for a whole data set, and for
# a batch, which is read at every step, next to nothing.
SET_VALUES, BATCH_VALUES = 1 << 18, 1 << 10
_SAMPLED_ITEMS = 64  # of a list, so that a long one costs no more than a short one
_SAMPLED_ROWS = 4096  # each may cost a read from the disk


def checksum(values: Iterable[Any], most: int) -> int:
    """A number that depends on the arrays' shapes and values, but not their dtypes or layouts."""
    total = 0
    for array in map(as_array, values):
        with np.errstate(all="ignore"):
            sample = _sample(np.atleast_1d(array), most).astype(np.float32, order="C")
        total = zlib.crc32(sample.data, zlib.crc32(repr(array.shape).encode(), total))
    return total


def _sample(array: Array, most: int) -> Array:
    """Whole rows, so that few pages of a memory-mapped array are touched."""
    if array.size <= most:
        return array
    return array[:: max(array.size // most, len(array) // _SAMPLED_ROWS)]


def of_arrays(rows: int, arrays: Iterable[Any]) -> str:
    return f"{rows} rows, {checksum(arrays, SET_VALUES):08x}"


def of_batches(count: int | None, arrays: Iterable[Any]) -> str:
    """`arrays` are those of some of the batches."""
    return f"{count or 'some'} batches, {checksum(arrays, BATCH_VALUES):08x}"


def sample_of(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: max(len(items) // _SAMPLED_ITEMS, 1)]


def of_loader(loader: Any) -> str:
    """A DataLoader's data. No item is asked for, which may draw random numbers or take long."""
    dataset, sampler = loader.dataset, getattr(loader, "sampler", None)
    rows, chosen = len(dataset), [np.sort(as_array(getattr(sampler, "indices", ())))]
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        chosen.append(np.sort(as_array(dataset.indices)))
        dataset = dataset.dataset
    held = dataset if isinstance(dataset, list | tuple) or hasattr(dataset, "shape") else None
    arrays = _arrays_in(getattr(dataset, "__dict__", {}) if held is None else held, depth=3)
    return of_arrays(rows, [*filter(len, chosen), *arrays])


def _arrays_in(value: Any, depth: int) -> Iterator[Array]:
    """The numeric arrays in `value`, or in a sample of its items."""
    # Anything else with a shape, such as an HDF5 data set, would be read whole.
    if isinstance(value, np.ndarray) or hasattr(value, "__dlpack__"):
        with suppress(Error):
            yield as_array(value)
    elif depth and isinstance(value, list | tuple | dict):
        for item in sample_of(list(value.values()) if isinstance(value, dict) else value):
            yield from _arrays_in(item, depth - 1)
