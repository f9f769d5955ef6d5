"""Watching Python run: the names that it is about to use, and effects that no step can repeat."""

from __future__ import annotations

import copy
import cProfile
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from gradsmith.capture.python.bytecode import Author, author_of, is_program, lines_of
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.frontends.torch.reads import ReadWatch

# These run once or only report, whoever calls them.
_UNWATCHED = ("importlib", "warnings", "_frozen_importlib", "linecache", "traceback", "inspect")
_OUTSIDE = {
    "time": "reads the clock",
    "datetime": "reads the clock",
    "_io": "reads or writes a file",
    "io": "reads or writes a file",
    "_socket": "uses the network",
    "_random": "draws from Python's generator",
    "_pickle": "pickles",
    "_queue": "talks to another thread",
    "posix": "calls the operating system",
    "nt": "calls the operating system",
}
_HARMLESS = ("fspath", "getpid", "cpu_count")
_REFLECTION = {"vars", "dir", "__dict__", "attrgetter", "methodcaller", "__getstate__", "format"}
_RUNNING_TEXT = {"eval", "exec", "globals", "input"}
_GLOBAL_HOOKS = "_global_"  # how PyTorch names the hooks that apply to all modules or optimizers


def _encoded_variable(key: Any) -> Any:
    return os.environ._data.get(key)  # type: ignore[attr-defined]  # far quicker than `get`


class _Code(NamedTuple):
    """What is known of some code that has run. It is found by id, since its hash is slow."""

    code: CodeType
    entered: Callable[[FrameType], None] | None
    left: Callable[[FrameType], None] | None
    shims: dict[int | None, list[str]]  # for each line that has run, those that it calls


class Observer:
    """While a line calls a builtin that is among `shims`, it finds the shim in its place.

    `on_call` and `on_return` have functions to be told of frames of some particular code.
    """

    def __init__(
        self,
        snapshot: HeapSnapshot,
        shims: Mapping[str, Any],
        refuse: Callable[[str, str], NoReturn],
        watch: ReadWatch,
    ) -> None:
        environment: Any = type(os.environ)
        self.on_call: dict[CodeType, Callable[[FrameType], None]] = {
            environment.__getitem__.__code__: self._read_environment,
            threading.Thread.start.__code__: self._start_thread,
            copy.copy.__code__: self._copy,
            copy.deepcopy.__code__: self._copy,
        }
        self.on_return: dict[CodeType, Callable[[FrameType], None]] = {}
        self._snapshot, self._shims, self._refuse = snapshot, shims, refuse
        self._watch = watch
        self._codes: dict[int, _Code] = {}
        self._installed: tuple[FrameType | None, list[str]] = (None, [])
        self._unwatched: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer: tuple[Any, Any] = sys.gettrace(), sys.getprofile()
        collects = gc.isenabled()
        gc.disable()  # its callbacks, and the finalizers that it runs, are no part of the step
        sys.setprofile(self._builtin_event)
        sys.settrace(self._call_event)
        try:
            yield
        finally:
            sys.settrace(outer[0])
            if isinstance(profiler := outer[1], cProfile.Profile):  # which is no Python function
                profiler.enable()
            else:
                sys.setprofile(profiler)
            self.install(None)
            if collects:
                gc.enable()

    def _call_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._unwatched is not None:
            return None
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("gradsmith."):
            return None
        code = frame.f_code
        if (known := self._codes.get(id(code))) is None:
            known = _Code(code, self.on_call.get(code), self.on_return.get(code), {})
            self._codes[id(code)] = known
        if module.partition(".")[0] in _UNWATCHED:
            self._unwatched, frame.f_trace_lines = frame, False
            self.install(None)
            return self._line_event
        if module != "logging":
            self._watch.entered(frame)
        if module == "logging" and is_program(frame):
            self._refuse(
                "it logs through the logging module's own functions",
                "use print, or a logger that is made outside the step",
            )
        elif known.entered is not None:
            self.install(None)
            known.entered(frame)
        return self._line_event

    def _line_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            if self._installed[0] is not None:
                self.install(None)
            lines, number = self._codes[id(frame.f_code)].shims, frame.f_lineno
            if (shims := lines.get(number)) is None:
                line = lines_of(frame.f_code).get(number)
                called = line.called_globals if line else ()
                shims = lines[number] = [name for name in called if name in self._shims]
                self._read_line(frame)
            if shims:
                self.install(frame)
        elif event == "return":
            if frame is self._unwatched:
                self._unwatched = None
            elif (left := self._codes[id(frame.f_code)].left) is not None:
                left(frame)
            self.install(frame.f_back)
        return self._line_event

    def _read_line(self, frame: FrameType) -> None:
        line = lines_of(frame.f_code).get(frame.f_lineno)
        if line is None:
            return
        snapshot, table = self._snapshot, frame.f_globals
        author = author_of(table.get("__name__"))
        snapshot.note_stored(line.stored)
        if author is Author.PROGRAM:
            if unknown := _RUNNING_TEXT.intersection(line.called_globals).difference(table):
                self._refuse(f"it calls {min(unknown)}()", "move that out of the step")
            if not _REFLECTION.isdisjoint(line.loaded_globals | line.loaded - {"format"}):
                snapshot.load_everything()
            snapshot.attributes |= line.attributes
            snapshot.use_globals(table, line.loaded_globals, line.stored_globals)
            for name in filter(sys.modules.__contains__, line.imported):
                snapshot.root(sys.modules[name], name)
        elif hooks := {name for name in line.loaded_globals if name.startswith(_GLOBAL_HOOKS)}:
            snapshot.use_globals(table, hooks, set())
        snapshot.load(line.loaded, author)

    def _read_environment(self, frame: FrameType) -> None:
        if is_program(frame):
            table, name = frame.f_locals["self"], frame.f_locals["key"]
            read = partial(_encoded_variable, table.encodekey(name))
            self._snapshot.reading(read, f"os.environ[{name!r}]")

    def _start_thread(self, frame: FrameType) -> None:
        if is_program(frame):
            self._refuse("it starts a thread", "do that outside the step")

    def _copy(self, frame: FrameType) -> None:
        if is_program(frame):  # native code takes the attributes, and names none
            self._snapshot.load_everything()

    def install(self, frame: FrameType | None) -> FrameType | None:
        """Have the shims in place that the present line of `frame` calls. Gives the last frame."""
        last, names = self._installed
        if last is not None:
            while names:
                del last.f_globals[names.pop()]
            self._installed = None, []
        if frame is None or frame.f_trace is None or self._unwatched is not None:
            return last
        known, table = self._codes.get(id(frame.f_code)), frame.f_globals
        if known is not None and (shims := known.shims.get(frame.f_lineno)):
            names = [name for name in shims if name not in table]
            table.update({name: self._shims[name] for name in names})
            self._installed = frame, names
        return last

    def _builtin_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self._unwatched is not None or function.__name__ in _HARMLESS:
            return
        self._watch.called(frame, function)
        owner = function.__self__
        module = function.__module__ or (owner if type(owner) is type else type(owner)).__module__
        if module in _OUTSIDE and is_program(frame):
            self._refuse(
                f"it {_OUTSIDE[module]} with {function.__name__}(), which a compiled step cannot",
                "return the values, and do that outside the step",
            )


class unobserved:
    """A block for the tracer's own work, which needs the real builtins and would only be slowed."""

    def __enter__(self) -> None:
        self._hooks = trace, _ = sys.gettrace(), sys.getprofile()
        self._observer: Observer | None = getattr(trace, "__self__", None)
        if isinstance(self._observer, Observer):
            sys.settrace(None)
            sys.setprofile(None)
            self._frame = self._observer.install(None)

    def __exit__(self, *_: Any) -> None:
        if isinstance(self._observer, Observer):
            self._observer.install(self._frame)
            sys.setprofile(self._hooks[1])
            sys.settrace(self._hooks[0])
