"""The state file: a header, a description that identifies the model, then row-major arrays.

The library (storage.py) reads and writes these too. It compares the description as bytes, so the
way that `header` spells it is part of the format.
"""

import hashlib
import json
import math
import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Array
from gradsmith.ir.dtypes import DTYPES, itemsize, numpy_dtype

MAGIC, VERSION = b"GSMSTATE", 1
FIXED = struct.Struct("<8sIIQ")  # magic, version, CRC-32 of the rest, length of the description
CHECKSUM_AT, SUMMED_FROM = 12, 16
_MOST_AXES = 64  # NumPy's limit, which also keeps the product of the sizes quick


class State(NamedTuple):
    """All that training changes. Frozen weights are left out, and known by `frozen_digest`."""

    optimizer: str
    frozen_digest: str
    arrays: Mapping[str, Array]

    @property
    def order(self) -> list[str]:
        return sorted(self.arrays)


def digest(arrays: Iterable[tuple[str, Array]]) -> str:
    """A hash of named arrays that depends neither on their order nor on their layout."""
    total = hashlib.sha256()
    for name, array in sorted(arrays, key=lambda pair: pair[0]):
        total.update(_spelled([name, array.dtype.name, array.shape]))
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _spelled(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def header(state: State) -> bytes:
    """All that comes before the arrays, with a checksum of zero."""
    arrays = [[n, state.arrays[n].dtype.name, state.arrays[n].shape] for n in state.order]
    text = _spelled({"optimizer": state.optimizer, "frozen": state.frozen_digest, "arrays": arrays})
    return FIXED.pack(MAGIC, VERSION, 0, len(text)) + text


def encode(state: State) -> bytearray:
    data = bytearray(header(state))
    for name in state.order:
        data += state.arrays[name].tobytes()
    struct.pack_into("<I", data, CHECKSUM_AT, zlib.crc32(memoryview(data)[SUMMED_FROM:]))
    return data


def decode(data: bytes, source: str) -> State:
    """The inverse of `encode`. Errors call the file `source`."""
    if len(data) < FIXED.size or not data.startswith(MAGIC):
        raise InvalidValueError(f"{source} is truncated or not the state of an exported library")
    _, version, checksum, length = FIXED.unpack_from(data)
    if version != VERSION:
        raise UnsupportedError(
            f"{source} has the state format version {version}, and this gradsmith reads only "
            f"version {VERSION}",
            hint="a newer format needs a newer gradsmith",
        )
    if checksum != zlib.crc32(memoryview(data)[SUMMED_FROM:]):
        raise InvalidValueError(
            f"{source} is truncated or corrupt: its contents do not match its checksum"
        )
    start = FIXED.size + length
    try:
        match json.loads(data[FIXED.size : start]):
            case {"optimizer": str(optimizer), "frozen": str(frozen), "arrays": list(listed)}:
                return State(optimizer, frozen, _arrays(listed, memoryview(data)[start:]))
    except (ValueError, OverflowError, RecursionError):
        pass
    raise InvalidValueError(f"{source} is corrupt: its description does not fit its contents")


def _is_shape(sizes: list[Any]) -> bool:
    return len(sizes) <= _MOST_AXES and all(type(size) is int and size >= 0 for size in sizes)


def _arrays(listed: list[Any], rest: memoryview) -> dict[str, Array]:
    arrays = {}
    for each in listed:
        match each:
            case [str(name), str(dtype), list(shape)] if dtype in DTYPES and _is_shape(shape):
                nbytes = math.prod(shape) * itemsize(dtype)
                arrays[name] = np.frombuffer(rest[:nbytes], numpy_dtype(dtype)).reshape(shape)
                rest = rest[nbytes:]
    if len(arrays) != len(listed) or len(rest):
        raise ValueError("the arrays do not fill the file")
    return arrays
