"""Keeping Python's collector out of work that makes many objects and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM, _NEVER = 20_000, 1 << 30


@contextmanager
def young_collections_only() -> Iterator[None]:
    """Put off older collections, which on a large graph or beside a framework double the time."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # an outer call or another thread set it, and will put it back
        yield
        return
    gc.set_threshold(young and max(young, _SELDOM), _NEVER, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
