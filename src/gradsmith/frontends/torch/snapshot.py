"""Everything that a model's Python can change, so that changes can be found and undone."""

import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from numbers import Number
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsmith.frontends.torch.draws import GENERATORS, GLOBAL_GENERATORS, set_state, state_of
from gradsmith.frontends.torch.memo import once_for_each_type

ABSENT: Any = object()
_PLAIN = (Number, str, bytes, type(None), torch.dtype, torch.device)
LARGEST_COPY = 1 << 26  # bytes. A larger array is a data set, and too costly to copy.
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_RECORDS = ("types", "argparse", "collections")  # the standard modules whose objects hold data
_CACHED_FUNCTION = type(cache(len))
_MACHINERY = {"gradsmith", "sympy", *sys.stdlib_module_names}

Contents = dict[Any, Any]


@dataclass
class _Holder:
    """A mutable object, seen as a table."""

    name: Callable[[Any], str]  # of an entry
    read: Callable[[], Contents]
    write: Callable[[Contents], Any]
    source: Any = None  # a list, deque or set, whose items are named and undone as one

    def __post_init__(self) -> None:
        self.saved = self.read()


class ModelPlace(NamedTuple):
    """An attribute, an item or a variable."""

    holder: _Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name(self.key)

    def get(self) -> Any:
        return self.holder.read().get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        contents = self.holder.read() | {self.key: value}
        self.holder.write({key: each for key, each in contents.items() if each is not ABSENT})

    def changed(self) -> bool:
        if self.holder.source is not None:
            return bool(_changed_keys(self.holder))
        return not _same(self.get(), self.holder.saved.get(self.key, ABSENT))

    def undo(self) -> None:
        if self.holder.source is not None:
            self.holder.write(self.holder.saved)
        else:
            self.set(self.holder.saved.get(self.key, ABSENT))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and bool(a == b))


class ModelSnapshot:
    """What can be reached from `roots` by attributes and items, and through the classes, closures
    and globals of the user's own code. The elements of tensors are not included."""

    def __init__(self, *roots: Any) -> None:
        self._holders: list[_Holder] = []
        self._empty: list[tuple[str, Contents]] = []  # a layer has a dozen tables of no hooks
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.has_iterator = False  # whose place can be neither seen nor put back
        seen: dict[int, Any] = {}
        pending = deque(("", root) for root in (*roots, *GLOBAL_GENERATORS))
        while pending:
            path, value = pending.popleft()
            if id(value) in seen or _is_plain(type(value)):
                continue
            seen[id(value)] = value
            if type(value) in (dict, OrderedDict) and not value:
                self._empty.append((path, value))
                continue
            if isinstance(value, torch.Tensor):
                self.tensors.append((path, value))
            self.has_iterator |= isinstance(value, Iterator)
            pending += _fixed_parts(path, value)
            for holder in _holders(path, value):
                self._holders.append(holder)
                parts = holder.saved.items()
                pending += ((holder.name(k), v) for k, v in parts if not _is_plain(type(v)))

    def changes(self) -> list[ModelPlace]:
        holders = self._all_holders()
        return [ModelPlace(holder, key) for holder in holders for key in _changed_keys(holder)]

    def restore(self) -> None:
        for holder in self._all_holders():
            if _changed_keys(holder):
                holder.write(holder.saved)

    def _all_holders(self) -> list[_Holder]:
        filled = [holder for path, x in self._empty if x for holder in _holders(path, x)]
        for holder in filled:
            holder.saved = {}
        return [*self._holders, *filled]


@once_for_each_type
def _is_plain(kind: type) -> bool:
    return issubclass(kind, _PLAIN)


def _changed_keys(holder: _Holder) -> list[Any]:
    old, new = holder.saved, holder.read()
    if len(old) == len(new) and all(map(is_, [*old, *old.values()], [*new, *new.values()])):
        return []
    return [key for key in old | new if not _same(old.get(key, ABSENT), new.get(key, ABSENT))]


def is_users(module: Any) -> bool:
    """Whether the module of this name is the user's own, and not an installed library."""
    package = str(module).partition(".")[0]
    if package in _MACHINERY:
        return False
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(INSTALLED)


def _fixed_parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        yield from ((f"{path}[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, staticmethod | classmethod):
        yield path, value.__func__
    elif isinstance(value, partial):
        yield path, (value.func, value.args, value.keywords)
    elif isinstance(value, torch.Tensor):
        yield path, tuple((value._backward_hooks or {}).values())
    elif isinstance(value, np.random.Generator):
        yield path, value.bit_generator
    elif isinstance(value, FunctionType):
        yield path, getattr(value, "__wrapped__", None)
        if is_users(value.__globals__.get("__name__")):
            yield path, value.__defaults__
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    kinds = value.__mro__ if isinstance(value, type) else (type(value),)
    yield from ((kind.__name__, kind) for kind in kinds)


def _holders(path: str, value: Any) -> Iterator[_Holder]:
    def whole(_: Any) -> str:
        return path

    def attribute(key: Any) -> str:
        return f"{path}.{key}".removeprefix(".")

    if isinstance(value, dict):
        # A module's tables hold what the user knows as its attributes.
        owner, _, table = path.rpartition(".")
        direct = table in ("_modules", "_parameters", "_buffers")
        yield _Holder(
            lambda key: f"{owner}.{key}".removeprefix(".") if direct else f"{path}[{key!r}]",
            lambda: dict(_base_of(value).items(value)),
            partial(_refill, value),
        )
    elif isinstance(value, list | deque | set):
        yield _Holder(whole, lambda: dict(enumerate(value)), partial(_refill, value), value)
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.nbytes <= LARGEST_COPY and not value.dtype.hasobject:
            yield _Holder(whole, lambda: {0: value.tobytes()}, partial(_refill, value))
    elif isinstance(value, torch.Generator):
        yield _Holder(
            whole,
            lambda: {0: bytes(value.get_state().tolist())},
            lambda saved: value.set_state(torch.tensor(list(saved[0]), dtype=torch.uint8)),
        )
    elif isinstance(value, GENERATORS):
        yield _Holder(whole, lambda: {0: state_of(value)}, lambda saved: set_state(value, saved[0]))
    elif isinstance(value, _CACHED_FUNCTION):  # it may come to hold the tracer's tensors
        yield _Holder(whole, lambda: {0: value.cache_info().misses}, lambda _: value.cache_clear())
    elif isinstance(value, CellType):
        yield _attributes(whole, value, ["cell_contents"])
    elif isinstance(value, torch.Tensor):
        if value.is_leaf:
            yield _attributes(attribute, value, ["requires_grad", "grad"])
    elif isinstance(value, FunctionType):
        if is_users(value.__globals__.get("__name__")):
            scope, names = value.__globals__, _names_in(value.__code__)
            yield _Holder(str, lambda: {n: scope[n] for n in names if n in scope}, scope.update)
    elif isinstance(value, type):
        if is_users(value.__module__):
            yield _Holder(attribute, lambda: _class_attributes(value), partial(_reassign, value))
    elif not isinstance(value, ModuleType) and _holds_data(type(value)):
        if hasattr(value, "__dict__"):
            yield _Holder(attribute, lambda: dict(vars(value)), partial(_refill, vars(value)))
        if slots := slots_of(type(value)):
            yield _attributes(attribute, value, slots)


def _holds_data(kind: type) -> bool:
    """Loggers, queues, files and the like belong to the process, not to a model."""
    package = str(kind.__module__).partition(".")[0]
    if str(kind.__module__).startswith("torch._"):
        return False
    return package in _RECORDS or package not in _MACHINERY


@once_for_each_type
def slots_of(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for each in members for name, x in each if isinstance(x, MemberDescriptorType)]


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _attributes(name: Callable[[Any], str], value: Any, keys: list[str]) -> _Holder:
    def read() -> Contents:
        contents = {}
        for key in keys:
            with suppress(AttributeError, ValueError):  # an empty slot or cell
                contents[key] = getattr(value, key)
        return contents

    def write(contents: Contents) -> None:
        for key in read().keys() - contents.keys():
            object.__delattr__(value, key)
        for key, each in contents.items():
            object.__setattr__(value, key, each)

    return _Holder(name, read, write)


def _class_attributes(kind: type) -> Contents:
    return {key: x for key, x in vars(kind).items() if key == "__call__" or key[:2] != "__"}


def _reassign(kind: type, contents: Contents) -> None:
    present = _class_attributes(kind)
    for key in present.keys() - contents.keys():
        delattr(kind, key)
    for key, value in contents.items():
        if present.get(key, ABSENT) is not value:
            setattr(kind, key, value)


def _base_of(table: Contents) -> Any:
    """The methods of a subclass may do more, such as loading entries, or refuse."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


def _refill(container: Any, contents: Contents) -> None:
    if isinstance(container, np.ndarray):
        container[...] = np.frombuffer(contents[0], container.dtype).reshape(container.shape)
    elif isinstance(container, dict):
        base = _base_of(container)
        base.clear(container)
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents.values())
