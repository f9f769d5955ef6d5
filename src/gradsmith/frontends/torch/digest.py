"""A digest of all that a trace depends on, which is the same in another process if they are.

It is taken in two parts. The first covers the model and the example, whole. The second covers the
code, and the globals that an earlier trace of such a model was seen to read.
"""

import builtins
import contextvars
import copy
import functools
import hashlib
import inspect
import logging
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch

from gradsmith.frontends.torch.memo import once_for_each_type
from gradsmith.frontends.torch.reads import Reads, is_machinery, module_of
from gradsmith.frontends.torch.snapshot import INSTALLED, LARGEST_COPY, is_users, slots_of

_MOST_OBJECTS = 1 << 20  # a model that reaches more holds a data set
_PLAIN = {
    type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented),
    torch.dtype, torch.device, torch.layout, torch.memory_format, types.MethodDescriptorType,
    types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType,
    types.ClassMethodDescriptorType, types.UnionType, types.GenericAlias,
}  # fmt: skip
# What these hold is no part of a trace, or is covered where it is read.
_IGNORED = (logging.Logger, type(threading.Lock()), type(threading.RLock()), type(os.environ))
_NAMED = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_BOOKKEEPING = {
    "__dict__", "__weakref__", "__doc__", "__annotations__", "__slotnames__", "_abc_impl",
    "__builtins__", "__loader__", "__spec__", "__warningregistry__", "__dataclass_transform__",
}  # fmt: skip
_MEMO = "__dynamo_disable"  # PyTorch leaves it on some functions when they are first called
_IMMUTABLE, _HEAP = 1 << 8, 1 << 9  # among the flags of a type


class OpaqueError(Exception):
    """Something that the trace may depend on cannot be read."""


class Digest:
    """Of `weights`, only the types count. Other tensors are constants of the graph."""

    def __init__(self, weights: Iterable[torch.Tensor], *roots: Any) -> None:
        self.modules: set[str] = set()  # that it has looked into
        self._weights = set(map(id, weights))
        self._numbers: dict[int, tuple[int, Any]] = {}  # each object is kept, and so its id
        self._spaces: list[Any] = []  # classes and modules, which wait for the names in use
        self._salted: list[tuple[str, int]] = []  # attributes that hold a hash, which wait too
        self._hash = hashlib.sha256()
        self._add(*roots, _settings())

    @property
    def key(self) -> bytes:
        return self._hash.digest()

    @property
    def objects(self) -> list[Any]:
        """What it covers. Under an equal key, objects at one position play the same part."""
        return [value for _, value in self._numbers.values()]

    @property
    def hashes(self) -> list[int]:
        """Python's hashes that those objects keep, likewise by position."""
        return [value for _, value in self._salted]

    def with_reads(self, reads: Reads) -> Self:
        """This and the present values of `reads`."""
        more = copy.copy(self)
        more.modules, more._hash = set(reads.globals), self._hash.copy()
        more._numbers, more._spaces = dict(self._numbers), list(self._spaces)
        more._salted = list(self._salted)
        more._add_reads(reads)
        return more

    def _add_reads(self, reads: Reads) -> None:
        self._add(sorted(reads.names), [(x, os.environ.get(x)) for x in sorted(reads.environment)])
        for name in sorted(reads.settings):
            with suppress(TypeError):  # it takes arguments, so it is no setting
                self._add(name, repr(getattr(torch._C, name)()))
        self._add([sys.modules.get(name) for name in sorted(reads.imports)])
        for name, loaded in sorted(reads.globals.items()):
            if (module := sys.modules.get(name)) is None:
                raise OpaqueError(name)
            self._add(name, _source(module), _globals(vars(module), sorted(loaded)))
        for space in self._spaces:  # which grows
            self._add(*self._entries(space, reads.names))
        self._add([each for each in self._salted if each[0] in reads.names])

    def _entries(self, space: Any, names: Collection[str]) -> list[Any]:
        """Of a class or a module: whatever may have been named, and an outline of the rest."""
        is_class = isinstance(space, type)
        module = str(space.__module__ if is_class else space.__name__)
        found: list[Any] = [space.__bases__, type(space)] if is_class else []
        entries = {key: x for key, x in vars(space).items() if key not in _BOOKKEEPING}
        if space is sys:
            found += [[x for x in sorted(names) if x in sys.modules], "argv" in names and sys.argv]
        if is_machinery(module):  # whose functions may have been replaced
            return [*found, {k: x for k, x in entries.items() if k in names and _is_foreign(x)}]
        self.modules.add(module)
        is_own = is_users(module)
        for key in sorted(entries):
            value = entries[key]
            is_named = is_own or key in names or (is_class and key.startswith("__"))
            if is_named or type(value) in _PLAIN:
                found += key, value
            elif type(value) is types.FunctionType:
                found += key, value.__code__.co_filename, value.__code__.co_firstlineno
        return found

    def _add(self, *roots: Any) -> None:
        numbers, pending = self._numbers, list(roots)
        said: list[Any] = []
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind is int and value in numbers:  # the id of an object, as a wrapper may keep
                said.append(["id", numbers[value][0]])
            elif kind in _PLAIN:
                said.append(value)
            elif kind is not tuple and id(value) in numbers:
                said.append([numbers[id(value)][0]])
            elif kind in (dict, OrderedDict, set) and not value:  # a layer has a dozen of these
                numbers[id(value)] = len(numbers), value
                said.append((kind.__name__, 0))
            else:
                if kind is not tuple:
                    numbers[id(value)] = len(numbers), value
                if len(numbers) + len(pending) > _MOST_OBJECTS:
                    raise OpaqueError("too many objects")
                parts = self._parts(value)
                said.append((kind.__name__, len(parts)))
                pending += parts
        self._hash.update(ascii(said).encode())

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (tuple, list, dict) and value is not sys.modules:
            return [*value, *value.values()] if kind is dict else list(value)
        if issubclass(kind, _IGNORED) or value is sys.modules or kind.__name__ == "PyCapsule":
            return []
        if issubclass(kind, _NAMED) or kind.__module__ == "typing":
            return [str(value)]
        if issubclass(kind, types.ModuleType) and kind.__module__ == "torch._ops":
            return [value.__name__]  # it gains an attribute for each op that is looked up
        if issubclass(kind, type):
            self._spaces += [] if _native_base(value) is value else [value]
            return [str(value.__module__), value.__qualname__]
        if issubclass(kind, types.ModuleType):
            self._spaces.append(value)
            return [value.__name__]
        parts = self._tensor(value) if issubclass(kind, torch.Tensor) else _native_parts(value)
        with suppress(AttributeError):
            parts.append(self._attributes(object.__getattribute__(value, "__dict__")))
        parts += ([getattr(value, name)] if hasattr(value, name) else [] for name in slots_of(kind))
        return [*parts, kind]

    def _attributes(self, table: dict[str, Any]) -> dict[str, Any]:
        """Python's hashes differ in each process, so one that is kept counts only if it is read."""
        salted = {k: x for k, x in table.items() if type(x) is int and str(k).endswith("_hash")}
        self._salted += salted.items()
        if not salted and _MEMO not in table:
            return table
        return {k: x for k, x in table.items() if k not in salted and k != _MEMO}

    def _is_weight(self, x: torch.Tensor) -> bool:
        return id(x) in self._weights

    def _tensor(self, x: torch.Tensor) -> list[Any]:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            raise OpaqueError("a special tensor")
        parts = [x.dtype, x.device, tuple(x.shape), x.stride(), x.requires_grad]
        parts += x._backward_hooks, x._post_accumulate_grad_hooks
        if self._is_weight(x):
            return parts
        if not x.is_cpu or x.nbytes > LARGEST_COPY:
            raise OpaqueError("a large tensor")
        data = x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return [*parts, hashlib.sha256(data.numpy().data).digest()]


def _function(value: Any) -> list[Any]:
    code, table = value.__code__, value.__globals__
    # The globals of a module are covered if the function runs.
    own = _globals(table, code.co_names) if module_of(table) is None else table["__name__"]
    return [_code(code), own, value.__defaults__, value.__kwdefaults__, value.__closure__]


def _cell(value: Any) -> list[Any]:
    with suppress(ValueError):
        return [value.cell_contents]
    return []


def _generator(value: Any) -> list[Any]:
    """A context manager that serves as a decorator holds one, and never starts it."""
    if inspect.getgeneratorstate(value) != inspect.GEN_CREATED:
        raise OpaqueError("a generator")
    return [_code(value.gi_code), dict(value.gi_frame.f_locals)]


def _array(value: Any) -> list[Any]:
    if value.dtype.hasobject or value.nbytes > LARGEST_COPY:
        raise OpaqueError("a large array")
    return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]


def _memoized(value: Any) -> list[Any]:
    """What it has kept is hidden. In a library that is such as whether a package is installed."""
    if is_users(value.__module__):
        raise OpaqueError("a cached function")
    return []


def _members(items: Any) -> list[Any]:
    """A set in an order of its own. Members that tie here cost only a miss."""
    return sorted(items, key=lambda x: repr(x) if isinstance(x, str | int | type) else "")


# The state that the interpreter keeps for an object, by the native class that it is of.
_NATIVE: dict[type, Callable[[Any], list[Any]]] = {
    object: lambda x: [],
    types.SimpleNamespace: lambda x: [],
    threading.local: lambda x: [x.__dict__],
    dict: lambda x: list(dict.items(x)),
    OrderedDict: lambda x: list(OrderedDict.items(x)),
    defaultdict: lambda x: [*dict.items(x), x.default_factory],
    types.MappingProxyType: lambda x: list(x.items()),
    list: lambda x: list(list.__iter__(x)),
    tuple: lambda x: list(tuple.__iter__(x)),
    deque: lambda x: [*deque.__iter__(x), x.maxlen],
    set: _members,
    frozenset: _members,
    str: lambda x: [str.__repr__(x)],
    int: lambda x: [int.__repr__(x)],
    float: lambda x: [float.__repr__(x)],
    types.FunctionType: _function,
    types.CodeType: lambda x: [_code(x)],
    types.CellType: _cell,
    types.GeneratorType: _generator,
    types.MethodType: lambda x: [x.__func__, x.__self__],
    types.BuiltinFunctionType: lambda x: [x.__qualname__, x.__module__, _owner(x)],
    staticmethod: lambda x: [x.__func__],
    classmethod: lambda x: [x.__func__],
    property: lambda x: [x.fget, x.fset, x.fdel],
    functools._lru_cache_wrapper: _memoized,
    contextvars.ContextVar: lambda x: [x.name, x.get(None)],
    weakref.ref: lambda x: [x()],
    np.ndarray: _array,
}


def _owner(function: Any) -> Any:
    """The object of a native method. pybind11 keeps a record of its own there."""
    owner = function.__self__
    return (
        None if "pybind11" in type(owner).__name__ or "Capsule" in type(owner).__name__ else owner
    )


def _native_parts(value: Any) -> list[Any]:
    base = _native_base(type(value))
    if base in _NATIVE:
        return _NATIVE[base](value)
    try:
        recipe = base.__reduce_ex__(value, 4)
    except Exception as error:  # native code may refuse with any error
        raise OpaqueError(base.__name__) from error
    return [recipe]


@once_for_each_type
def _native_base(kind: type) -> Any:
    def is_python(each: type) -> bool:
        makes_own = isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)
        is_bound = type(each).__module__ == "pybind11_builtins"
        return each.__flags__ & (_IMMUTABLE | _HEAP) == _HEAP and not (makes_own or is_bound)

    return next(each for each in kind.__mro__ if not is_python(each) and each.__name__ != "Generic")


def _code(code: types.CodeType) -> bytes:
    def spelled(x: Any) -> Any:
        if isinstance(x, tuple | frozenset):
            return sorted(map(ascii, x)) if isinstance(x, frozenset) else tuple(map(spelled, x))
        return _code(x) if isinstance(x, types.CodeType) else x

    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    body = code.co_code, code.co_exceptiontable, spelled(code.co_consts)
    return hashlib.sha256(ascii((counts, names, body)).encode()).digest()


def _globals(table: dict[str, Any], names: Iterable[str]) -> list[Any]:
    scopes = (vars(builtins), table)
    return [(name, [each[name] for each in scopes if name in each][-1:]) for name in names]


def _is_foreign(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    return is_users(value.__globals__.get("__name__"))


def _source(module: types.ModuleType) -> bytes | None:
    try:
        with open(vars(module)["__file__"], "rb") as file:
            return hashlib.sha256(file.read()).digest()
    except (KeyError, TypeError, OSError):  # as in a notebook, whose functions are covered anyway
        return None


def _settings() -> list[Any]:
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        raise OpaqueError("a mode")
    packages = []
    for folder in dict.fromkeys(
        [*INSTALLED, *(x for x in sys.path if str(x).endswith("-packages"))]
    ):
        with suppress(OSError):  # the names of these folders have the versions
            packages += sorted(x for x in os.listdir(folder) if x.endswith(("-info", ".egg")))
    flags = torch.is_autocast_enabled("cpu"), torch.are_deterministic_algorithms_enabled()
    return [sys.version, str(torch.__version__), packages, torch.get_default_dtype(), flags]
