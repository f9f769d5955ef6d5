"""Traces on disk, so that a later process need not run a large step's Python.

The key is a digest of all that the step can reach. Equal digests number their objects alike, so an
entry names the program's objects by those numbers. Its guards then check them like any others.
"""

from __future__ import annotations

import inspect
import io
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsmith.capture.history import TraceHistory
from gradsmith.capture.optimizers import initial_state
from gradsmith.capture.python.places import MISSING, Access, Reading, is_plain
from gradsmith.capture.trace import StepTrace
from gradsmith.capture.variant import Interface
from gradsmith.driver.cache import cache_folder
from gradsmith.errors import Error
from gradsmith.frontends.torch.digest import Digest, OpaqueError
from gradsmith.frontends.torch.entries import find_entry, keep_entry
from gradsmith.frontends.torch.reads import module_of
from gradsmith.ir import postorder
from gradsmith.ir.routine import Routine
from gradsmith.ops.definition import has_replaced_rules

LEAST_NODES = 2000  # a smaller step is traced about as quickly as it is looked up

_BY_VALUE = {str, int, float, bool, bytes, tuple, type(None)}
_BY_NAME = (  # pickle finds these very objects again, or fails
    type, FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType,
    types.MemberDescriptorType,
)  # fmt: skip
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, RecursionError, Error)


class StoredTrace(NamedTuple):
    routine: Routine
    interface: Interface
    history: TraceHistory  # as the trace left it


class _StepDigest(Digest):
    """Of tensors and arrays only the types count. The step reads them anew, or guards them."""

    def _is_weight(self, x: torch.Tensor) -> bool:
        return True

    def _parts(self, value: Any) -> list[Any]:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape]
        if type(value).__module__ == f"{__package__}.function":  # its variants only come and go
            return [value.__wrapped__]
        return super()._parts(value)


class TraceCache:
    """The entry for a call of `arguments[0]`, under `settings` and with the `history` so far."""

    def __init__(self, arguments: Sequence[Any], settings: Any, history: TraceHistory) -> None:
        code = getattr(inspect.unwrap(arguments[0]), "__code__", None)
        place = code and (code.co_filename, code.co_firstlineno)
        self._outline = ascii((place, settings, history.spelled())).encode()
        self._arguments, self._created = arguments, len(history.created)

    def _digest(self) -> Digest:
        return _StepDigest((), tuple(self._arguments), torch.is_grad_enabled())

    def load(self) -> StoredTrace | None:
        """It also makes the optimizer state that the trace would have."""
        if has_replaced_rules() or (found := find_entry(self._outline, self._digest)) is None:
            return None
        file = io.BytesIO(found.data)
        stored = StoredTrace(pickle.load(file), *_Unpickler(file, found.digest).load())
        for optimizer, group, param in stored.history.created:
            optimizer.state[param] = initial_state(optimizer, group, param)
        return stored

    def store(self, trace: StepTrace, routine: Routine, interface: Interface) -> None:
        # The Python behind a custom op runs where nothing watches it.
        if not cache_folder() or has_replaced_rules() or trace.tensors.namespaces - {"aten"}:
            return
        if len(postorder([routine.roots])) < LEAST_NODES:
            return
        if not (reads := trace.watch.finish()).is_complete:
            return
        reads = replace(reads, names=reads.names | trace.snapshot.loaded_names())
        history = replace(trace.history, created=trace.history.created[self._created :])
        with suppress(OpaqueError, *_UNPICKLABLE), _before_creating(history):
            digest = self._digest().with_reads(reads)
            pickle.dump(routine, file := io.BytesIO())
            _Pickler(file, digest, trace).dump((interface, history))
            keep_entry(self._outline, reads, digest, file.getvalue())


@contextmanager
def _before_creating(history: TraceHistory) -> Iterator[None]:
    """A block in which the optimizers are as the next process will have them."""
    states = [(x.optimizer.state, x.param, x.optimizer.state.pop(x.param)) for x in history.created]
    try:
        yield
    finally:
        for table, param, state in states:
            table[param] = state


class _Pickler(pickle.Pickler):
    """It refuses to copy an object of the program's, since the guards would then watch the copy."""

    def __init__(self, file: io.BytesIO, digest: Digest, trace: StepTrace) -> None:
        super().__init__(file)
        objects = digest.objects
        # The numbers that differ in each process: the ids that wrappers keep, and hashes.
        self._numbers = {id(x): ("id", n) for n, x in enumerate(objects)}
        self._numbers |= {x: ("hash", n) for n, x in enumerate(digest.hashes) if abs(x) >> 32}
        self._names: dict[int, Any] = {id(x): n for n, x in enumerate(objects)}
        for number, each in enumerate(objects):
            if type(each) is FunctionType:
                self._names[id(each.__code__)] = "__code__", number
                self._names.setdefault(id(each.__globals__), ("__globals__", number))
        self._names[id(MISSING)] = "missing", None
        self._snapshot = trace.snapshot
        held = (x.value for x in trace.snapshot.places if x.access is Access.ROOT)
        self._held = {id(x) for x in held if type(x) is not Reading and not is_plain(x)}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BY_VALUE:
            return self._numbers.get(value) if kind is int else None
        if (name := self._names.get(id(value))) is not None:
            return name
        if issubclass(kind, ModuleType) and sys.modules.get(name := value.__name__) is value:
            return "module", name
        if kind is dict and module_of(value):
            return "globals", value["__name__"]
        if issubclass(kind, _BY_NAME):
            return None
        if kind in (MethodType, BuiltinMethodType):
            owner = value.__self__
            if owner is None or isinstance(owner, ModuleType | type) or self._is_named(owner):
                return None
        elif id(value) not in self._held and self._snapshot.place_of(value) is None:
            return None
        raise OpaqueError(kind.__name__)

    def _is_named(self, value: Any) -> bool:
        return self.persistent_id(value) is not None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, digest: Digest) -> None:
        super().__init__(file)
        self._objects, self._hashes = digest.objects, digest.hashes

    def persistent_load(self, name: Any) -> Any:
        match name:
            case "__code__" | "__globals__" as attribute, number:
                return getattr(self._objects[number], attribute)
            case "id", number:
                return id(self._objects[number])
            case "hash", number:
                return self._hashes[number]
            case "module", module:
                return sys.modules[module]
            case "globals", module:
                return vars(sys.modules[module])
            case "missing", None:
                return MISSING
        return self._objects[name]
