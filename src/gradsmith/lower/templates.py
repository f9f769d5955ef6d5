"""Work that equal layers share. Each puts its own buffers in place of those of the first."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradsmith.loops.scalars import Buffer
from gradsmith.lower.kernel import KernelSpec, renamed
from gradsmith.lower.nests.nest import Nest

_Work = TypeVar("_Work", bound=Nest | KernelSpec, covariant=True)


@dataclass(frozen=True, eq=False)
class Template(Generic[_Work]):
    """`work`, which uses only `buffers`. Buffers that take their places have their sizes."""

    work: _Work
    buffers: tuple[Buffer, ...]

    def on(self, buffers: tuple[Buffer, ...]) -> _Work:
        if buffers == self.buffers:
            return self.work
        return renamed(self.work, dict(zip(self.buffers, buffers, strict=True)).__getitem__)


def numbered(buffers: Iterable[Buffer]) -> tuple[tuple[int, ...], tuple[Buffer, ...]]:
    """Which of `buffers` are the same, as a number for each, and the buffer of each number."""
    numbers: dict[Buffer, int] = {}
    return tuple([numbers.setdefault(each, len(numbers)) for each in buffers]), tuple(numbers)
