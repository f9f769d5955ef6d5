"""Frozen weights that stay in their files, and memory that reads them there.

An array's origin is found through its base, so it cannot come apart from the array's values.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gradsmith.files import PathLike, reading
from gradsmith.ir import Array
from gradsmith.ir.routine import StateLayout
from gradsmith.runtime.memory import Memory


class FileStamp(NamedTuple):
    """A file as it was when it was opened."""

    path: str
    size: int
    modified: int
    changed: int  # which, unlike `modified`, no copy or archive can preserve

    @staticmethod
    def of(path: PathLike) -> FileStamp:
        status = os.stat(path)
        times = status.st_mtime_ns, status.st_ctime_ns
        return FileStamp(os.path.realpath(path), status.st_size, *times)

    def is_current(self) -> bool:
        try:
            return FileStamp.of(self.path) == self
        except OSError:
            return False


class FileBytes(mmap.mmap):
    """Bytes that never change, and that can be had again from `sources`."""

    sources: tuple[FileStamp, ...] = ()

    @staticmethod
    def of(path: PathLike, access: int = mmap.ACCESS_READ) -> FileBytes:
        with reading(path) as source, source.open("rb") as file:
            pages = FileBytes(file.fileno(), 0, access=access)
            pages.sources = (FileStamp.of(source),)
        return pages

    def array(self, shape: Any, dtype: Any, offset: int) -> Array:
        array: Array = np.ndarray(shape, dtype, self, offset)
        array.flags.writeable = False
        return array


def _pages_under(array: Array) -> FileBytes | None:
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    is_plain = array.flags.c_contiguous and array.flags.aligned
    return base if is_plain and isinstance(base, FileBytes) else None


def sources_of(array: Array) -> tuple[FileStamp, ...]:
    """The files that `array` comes from, if compiled code can read it where it is."""
    pages = _pages_under(array)
    return () if pages is None else pages.sources


def place_of(array: Array) -> tuple[Any, ...]:
    """What tells an array that has sources from every other."""
    pages = _pages_under(array)
    assert pages is not None
    offset = array.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
    return pages.sources, offset, array.shape, array.dtype.name


def release(array: Array) -> None:
    """Stop holding the pages of the file under `array`. They come back if they are read."""
    pages = _pages_under(array)
    # Only a mapping of a file is read-only, and any other would lose its contents.
    if pages is not None and memoryview(pages).readonly and hasattr(mmap, "MADV_DONTNEED"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_DONTNEED)


class MappingMemory(Memory):
    """Memory in which a mapped slot holds only the address of an array that is never written."""

    def __init__(self, layout: StateLayout) -> None:
        super().__init__(layout)
        self.mapped: dict[str, Array] = {}

    def view(self, name: str) -> Array:
        return self.mapped[name] if self.layout.slots[name].mapped else super().view(name)

    def point(self, name: str, array: Array) -> None:
        """Make the slot read `array` in its file or, if it has none, a copy of it."""
        if not sources_of(array):
            array = np.array(array, order="C")
            array.flags.writeable = False
        address: Array = np.ndarray((), np.int64, self.frozen, self.layout.slots[name].offset or 0)
        address[...], self.mapped[name] = array.ctypes.data, array
