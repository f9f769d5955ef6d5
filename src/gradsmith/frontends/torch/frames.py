"""Finding the user's line among the frames of the libraries that run a model."""

import dis
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

_LIBRARIES = {"torch", "gradsmith", "numpy", "sympy", "mpmath", *sys.stdlib_module_names}
_KEPT_MODULES = 4096


def package_of(frame: FrameType) -> str:
    return _package(str(frame.f_globals.get("__name__", "builtins")))


@lru_cache(_KEPT_MODULES)
def _package(module: str) -> str:
    return "collections" if module.startswith("namedtuple_") else module.partition(".")[0]


def site_of(frame: FrameType) -> Hashable:
    """The operation that `frame` is running, the same on every run."""
    code, offset = frame.f_code, frame.f_lasti
    if code.co_code[offset] in dis.hasjrel:  # the jumps of one condition share a span
        return code, offset
    # A call's offset moves once the interpreter has specialized it, but its span does not.
    return code, next(islice(code.co_positions(), offset // 2, None))


def _first_in_model(frames: Iterator[tuple[FrameType, int]]) -> str | None:
    for frame, line in frames:
        if package_of(frame) not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return None


def current_line() -> str | None:
    """The innermost line of the user's that is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and package_of(frame) in _LIBRARIES:
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of(error: BaseException) -> str | None:
    """The innermost line of the user's that `error` passed through."""
    return _first_in_model(reversed(list(walk_tb(error.__traceback__))))


def line_in(stack_trace: str) -> str | None:
    """The innermost line of the user's in the text that a traced node keeps."""
    roots = tuple(path for name in ("torch", "gradsmith") for path in sys.modules[name].__path__)
    places = reversed(re.findall(r'File "(.*)", line (\d+)', stack_trace))
    folders = tuple(root + os.sep for root in roots)
    return next((f"{file}:{line}" for file, line in places if not file.startswith(folders)), None)


@contextmanager
def line_that_makes(true: Callable[[], Any]) -> Iterator[list[str]]:
    """A list that gets the user's line after which `true()` first holds. This is slow."""
    found: list[str] = []
    last: str | None = None

    def step(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last
        if found or package_of(frame) in _LIBRARIES:
            return None
        if last and true():
            found.append(last)
        running = walk_stack(frame.f_back if event == "return" else frame)
        last = _first_in_model(running)
        return step

    previous = sys.gettrace()
    sys.settrace(step)
    try:
        yield found
    finally:
        sys.settrace(previous)
