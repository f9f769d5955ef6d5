"""Locks that survive a fork.

Only the thread that forks lives on in the child. A lock that another thread held would stay locked
there, and the memory under it would hold half a step. So a fork first waits for every `Lock`.
"""

import _thread
import sys
import threading
import weakref
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import llvmlite.binding as llvm

from gradsmith.hosts import system
from gradsmith.ir.dims.polynomial import interning

_every: set[weakref.ref[Any]] = set()
_gate = threading.RLock()  # held from before a fork until after it
_held = ExitStack()


class _Listed(_thread.RLock):  # type: ignore[misc]
    """It inherits its methods, so that `with` runs no Python code."""

    def __init__(self) -> None:
        _every.add(weakref.ref(self, _every.discard))


class Lock(_Listed):  # type: ignore[misc]
    """A reentrant lock that a fork waits for. Its holder must not wait for the user's code."""


class LongLock(_Listed):  # type: ignore[misc]
    """A reentrant lock that may be held for any time. In the child of a fork, it is free."""


def _living(kind: type[_Listed]) -> list[Any]:
    return [lock for ref in _every.copy() if isinstance(lock := ref(), kind)]


def _enter_through_gate(lock: Lock) -> bool:
    # A thread that holds a lock must go on, so that it can release that one.
    if not any(each._is_owned() for each in _living(Lock)):
        with _gate:
            pass
    return lock.acquire()


def _take_every_lock() -> ExitStack:
    """Threads nest locks in any order, so this never waits for one while it holds another."""
    while True:
        with ExitStack() as taken:
            for lock in _living(Lock):
                if not lock.acquire(blocking=False):
                    break
                taken.callback(lock.release)
            else:
                return taken.pop_all()
        lock.acquire()
        lock.release()


def _before_fork() -> None:
    _held.enter_context(_gate)
    # Locks are not fair, and a training loop would take its own back before a waiter woke. The gate
    # stops it, and stands in the way only now, so that steps pay nothing for it.
    Lock.__enter__ = _enter_through_gate  # type: ignore[assignment]
    _held.callback(delattr, Lock, "__enter__")
    _held.enter_context(_take_every_lock())
    # Whoever holds one of these waits for none of the above.
    _held.enter_context(interning)
    _held.enter_context(llvm.ffi.lib._lock)


def _after_fork() -> None:
    _held.pop_all().close()


def _in_child() -> None:
    _after_fork()
    for lock in (_gate, *_living(_Listed), *_property_locks()):
        if not lock._is_owned():  # type: ignore[union-attr]
            lock._at_fork_reinit()  # type: ignore[union-attr]


def _property_locks() -> list[Any]:
    """Before Python 3.12, a `cached_property` has one lock for all the instances of its class."""
    modules = [each for name, each in sys.modules.items() if name.startswith("gradsmith.")]
    kinds = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    members = (each for kind in kinds for each in vars(kind).values())
    return [m.lock for m in members if isinstance(m, cached_property) and hasattr(m, "lock")]


system.at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
