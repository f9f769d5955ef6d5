"""Replacing functions for the length of a trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from threading import get_ident
from typing import Any
from unittest.mock import patch


def for_this_thread(original: Any, own: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `own(original, ...)` in this thread, and `original(...)` in others."""
    thread = get_ident()

    @wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        if get_ident() != thread:
            return original(*args, **kwargs)
        return own(original, *args, **kwargs)

    return patched


@contextmanager
def in_this_thread(replacements: Iterable[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    """A block with `for_this_thread` applied to each owner's attribute of that name."""
    with ExitStack() as stack:
        for owner, name, own in replacements:
            patched = for_this_thread(getattr(owner, name), own)
            stack.enter_context(patch.object(owner, name, patched))
        yield
