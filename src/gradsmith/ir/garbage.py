"""Keeping Python's collector out of work that makes many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM, _NEVER = 20_000, 1 << 30


@contextmanager
def young_collections_only() -> Iterator[None]:
    """Put off older collections, which on a large graph or beside a framework double the time."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young and max(young, _SELDOM), _NEVER, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else an outer call or another thread will put it back
            gc.set_threshold(young, middle, old)
