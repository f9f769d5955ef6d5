"""Where a node came from, in the user's terms. Errors and profiles speak through this."""

from contextvars import ContextVar
from types import TracebackType
from typing import NamedTuple

from gradsmith.errors import Error


class Origin(NamedTuple):
    name: str = ""  # the variable that held the value
    layer: str = ""  # the user's layer, such as "blocks.0.qkv"
    file: str = ""
    line: int = 0
    kind: str = ""  # the op as the user wrote it, such as "conv2d"; only for a profile
    backward: bool = False  # whether it is part of that op's gradient; only for a profile

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        subject = self.layer or self.name
        return ": ".join(part for part in (place, subject and f"in {subject}") if part)


NOWHERE = Origin()
_current: ContextVar[Origin] = ContextVar("origin", default=NOWHERE)
current_origin = _current.get


class located:
    """A context in which new nodes, and errors that have no place yet, get `origin`."""

    __slots__ = ("origin", "token")

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __enter__(self) -> None:
        self.token = _current.set(self.origin)

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        _current.reset(self.token)
        if isinstance(error, Error) and not error.where:
            error.where = str(self.origin)
