"""Watching which Python runs during a trace, to know what it may have read."""

import dis
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import resolve_name
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

import torch

from gradsmith.frontends.torch.frames import package_of

# These keep no state that a model's ops depend on, so their versions stand for them.
_MACHINERY = ("gradsmith", "sympy", "mpmath", "numpy", "builtins", *sys.stdlib_module_names)
_TRACING = (
    "torch._", "torch.fx.", "torch.export.", "torch.jit.", "torch.utils._", "torch.profiler",
    "torch.autograd.profiler",
)  # fmt: skip
# These run once or only report, whoever calls them.
_ASIDE = ("importlib", "_frozen_importlib", "warnings", "logging", "linecache", "inspect")
# The native functions of these modules depend on nothing but their arguments.
_PURE = {
    "builtins", "math", "cmath", "_operator", "_functools", "itertools", "_collections",
    "collections", "_abc", "_contextvars", "_weakref", "re", "_sre", "_thread", "_typing",
    "_bisect", "_heapq", "_struct", "_warnings", "sys", "torch", "numpy",
}  # fmt: skip
_NATIVE_METHODS = (MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)
_RUNNING_TEXT = {"eval", "exec", "globals", "input"}
_ENVIRONMENT: Any = type(os.environ)


def is_machinery(module: str) -> bool:
    """Whether the module of that name is known by its version alone."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's module may have such a name
        file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
        return file.startswith(sys.base_prefix)
    return package in _MACHINERY or module.startswith(_TRACING)


@dataclass
class Reads:
    """What running code may have read, apart from its arguments."""

    globals: dict[str, set[str]] = field(default_factory=dict)  # for each module that ran
    imports: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of attributes, and texts that may serve as such
    environment: set[str] = field(default_factory=set)
    settings: set[str] = field(default_factory=set)  # getters in `torch._C`
    is_complete: bool = True  # false after the clock, a file, or native code that we do not know


class ReadWatch:
    """It is told of the code that runs and of the native calls, and fills `reads` at the end."""

    def __init__(self, reads: Reads) -> None:
        self._codes: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._reads = reads
        self._aside: FrameType | None = None
        self._pure: set[tuple[Any, ...]] = set()  # native functions that have been looked at

    def event(self, frame: FrameType, event: str, function: Any) -> None:
        """A function for `sys.setprofile`."""
        if self._aside is not None:
            if frame is self._aside and event == "return":
                self._aside = None
        elif event == "call":
            if (id(frame.f_code), id(frame.f_globals)) in self._codes:
                return
            if package_of(frame) in _ASIDE:
                self._aside = frame
            else:
                self.entered(frame)
        elif event == "c_call":
            self.called(frame, function)

    def entered(self, frame: FrameType) -> None:
        if (key := (id(frame.f_code), id(frame.f_globals))) in self._codes:
            return
        if frame.f_code is _ENVIRONMENT.__getitem__.__code__:
            self._reads.environment.add(frame.f_locals["key"])
        elif frame.f_code is _ENVIRONMENT.__iter__.__code__:
            self._reads.is_complete = False
        else:
            self._codes[key] = frame.f_code, frame.f_globals

    def called(self, frame: FrameType, function: Any) -> None:
        form = function.__name__, function.__module__, type(function.__self__)
        if form in self._pure:
            return
        if self._is_pure(function):
            self._pure.add(form)
        elif not _is_for_tracer(frame):
            self._reads.is_complete = False

    def finish(self) -> Reads:
        for code, table in self._codes.values():
            if not is_machinery(module := str(table.get("__name__"))):
                _note_names(self._reads, code, module, table)
        return self._reads

    def _is_pure(self, function: Any) -> bool:
        """Whether the key can cover what a native function gives. It notes PyTorch's settings."""
        owner = function.__self__
        if owner is torch._C and function.__name__.startswith(("_get_", "get_")):
            self._reads.settings.add(function.__name__)
        module = function.__module__
        if module is None:  # a method, which belongs to the class that defines it
            kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
            defining = (x for x in kinds if type(vars(x).get(function.__name__)) in _NATIVE_METHODS)
            module = next(defining, type).__module__
        return str(module).partition(".")[0] in _PURE


def _is_for_tracer(frame: FrameType | None) -> bool:
    """Whether the nearest frame outside the standard library is of the tracer's own code."""
    while frame is not None and package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    module = "gradsmith" if frame is None else str(frame.f_globals.get("__name__"))
    return module.startswith(("gradsmith", "sympy", *_TRACING))


class _Current(threading.local):
    reads: Reads | None = None


_current = _Current()


@contextmanager
def collecting_reads() -> Iterator[Reads]:
    """What the blocks of `watched` inside this one read."""
    outer, _current.reads = _current.reads, Reads()
    try:
        yield _current.reads
    finally:
        _current.reads = outer


def note_unseen_reads() -> None:
    """The model has run where it could not be watched."""
    if _current.reads is not None:
        _current.reads.is_complete = False


@contextmanager
def watched() -> Iterator[None]:
    """A block in which the model's own Python runs."""
    if (reads := _current.reads) is None or sys.getprofile() is not None:  # one profiler at a time
        note_unseen_reads()
        yield
        return
    watch = ReadWatch(reads)
    sys.setprofile(watch.event)
    try:
        yield
    finally:
        reads.is_complete &= sys.getprofile() == watch.event
        sys.setprofile(None)
        watch.finish()


class unwatched:
    """A block for the tracer's own work, which would only be slowed."""

    def __enter__(self) -> None:
        self._profile = sys.getprofile()
        if isinstance(getattr(self._profile, "__self__", None), ReadWatch):
            sys.setprofile(None)

    def __exit__(self, *_: Any) -> None:
        if isinstance(getattr(self._profile, "__self__", None), ReadWatch):
            sys.setprofile(self._profile)


def module_of(table: dict[str, Any]) -> ModuleType | None:
    """The module whose globals these are. Code that `exec` has made may have none."""
    module = sys.modules.get(str(table.get("__name__")))
    return module if getattr(module, "__dict__", None) is table else None


def _note_names(reads: Reads, code: CodeType, module: str, table: dict[str, Any]) -> None:
    loaded = reads.globals.setdefault(module, set()) if module_of(table) else set()
    reads.names.update(code.co_names)
    constants: list[Any] = [0, 0]
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.add(each.argval)
            reads.is_complete &= each.argval not in _RUNNING_TEXT or each.argval in table
        elif each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):  # what it read is gone
            reads.is_complete = False
        elif each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(each.argval)
            texts = each.argval if isinstance(each.argval, tuple | frozenset) else (each.argval,)
            reads.names.update(x for x in texts if isinstance(x, str) and x.isidentifier())
        elif each.opname == "IMPORT_NAME":  # after its level and its list of names
            name = resolve_name("." * constants[-2] + each.argval, table.get("__package__"))
            reads.imports.update({name, name.partition(".")[0]}.intersection(sys.modules))
