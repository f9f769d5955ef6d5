"""The quantized form of weights that come from files: made once, and then mapped from the disk.

An entry is the arrays one after another, and a checksum. Whatever goes wrong costs only time.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from gradsmith.driver.cache import cache_folder, evict, megabytes_in
from gradsmith.files import make_folder, replacing
from gradsmith.ir import Array
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.runtime.mapped import FileBytes, place_of, release, sources_of
from gradsmith.training.quantize.encoder import Encoding, empty_parts, encode

Chosen: TypeAlias = Mapping[str, tuple[Array, Encoding]]

_VERSION = 1  # of the encoder and of an entry's layout
_DEFAULT_MEGABYTES = 16384  # a few bases of the sizes that a CPU can tune
_SEAL_BYTES = 4
_CHECKED_BYTES = 1 << 26  # at a time, so that checking an entry does not make all of it resident


def quantized(weights: Chosen) -> dict[str, tuple[Array, Array]]:
    """The codes and the scales of each weight."""
    filed = {name: pair for name, pair in weights.items() if sources_of(pair[0])}
    found = _Entry(filed).parts() if filed else {}
    return {name: found.get(name) or encode(name, *pair) for name, pair in weights.items()}


class _Entry:
    def __init__(self, weights: Chosen) -> None:
        self.weights, self.size = weights, 0
        self.places: dict[str, list[tuple[Any, Any, int]]] = {}
        for name, (weight, format_) in weights.items():
            for part in empty_parts(weight.shape, format_):
                self.places.setdefault(name, []).append((part.shape, part.dtype, self.size))
                self.size += part.nbytes + -part.nbytes % ALIGNMENT
        described = [(place_of(weight), format_) for weight, format_ in weights.values()]
        self.key = hashlib.sha256(ascii((_VERSION, described)).encode()).hexdigest()

    def parts(self) -> dict[str, tuple[Array, Array]]:
        if (pages := self._on_disk()) is None:
            pages = FileBytes(-1, self.size)
            for piece in self._pieces():
                pages.write(piece)
        sources = (each for weight, _ in self.weights.values() for each in sources_of(weight))
        pages.sources = tuple(dict.fromkeys(sources))
        return {name: (pages.array(*a), pages.array(*b)) for name, (a, b) in self.places.items()}

    def _pieces(self) -> Iterator[Any]:
        for name, pair in self.weights.items():
            for part in encode(name, *pair):
                yield part.reshape(-1).view("uint8")
                yield bytes(-part.nbytes % ALIGNMENT)

    def _on_disk(self) -> FileBytes | None:
        most_bytes = megabytes_in("GRADSMITH_WEIGHT_CACHE_MB", _DEFAULT_MEGABYTES) << 20
        if (folder := cache_folder()) is None or self.size + _SEAL_BYTES > most_bytes:
            return None
        path = folder / "weights" / f"{self.key}.gradsmith"
        if (pages := self._read(path)) is None:
            with suppress(OSError):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                evict(make_folder(path.parent), most_bytes - self.size - _SEAL_BYTES)
                self._write(path)
            pages = self._read(path)
        return pages

    def _write(self, path: Path) -> None:
        seal = zlib.crc32(self.key.encode())
        with replacing(path) as draft, draft.open("wb") as file:
            for piece in self._pieces():
                file.write(piece)
                seal = zlib.crc32(piece, seal)
            file.write(seal.to_bytes(_SEAL_BYTES))

    def _read(self, path: Path) -> FileBytes | None:
        try:
            if path.stat().st_size != self.size + _SEAL_BYTES:
                return None
            pages = FileBytes.of(path)
        except OSError:
            return None
        seal, content = zlib.crc32(self.key.encode()), pages.array((self.size,), "uint8", 0)
        for start in range(0, self.size, _CHECKED_BYTES):
            seal = zlib.crc32(content[start : start + _CHECKED_BYTES].data, seal)
            release(content)
        with suppress(OSError):
            os.utime(path)
        return pages if pages[self.size :] == seal.to_bytes(_SEAL_BYTES) else None
