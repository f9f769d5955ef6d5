"""A line on a terminal or in a notebook that says what is taking long, and then goes away."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

PATIENCE_SECONDS = 1.5  # shorter work shows nothing
_TICK_SECONDS = 0.5

_line = threading.Lock()  # the outermost work has it


def _is_watched(stream: Any) -> bool:
    if hasattr(stream, "rich_proxied_file"):  # under the bar of `fit`, which says so itself
        return False
    with suppress(AttributeError, ValueError):  # there is no stream, or it is closed
        return type(stream).__module__.startswith("ipykernel") or bool(stream.isatty())
    return False


@contextmanager
def working(what: str) -> Iterator[None]:
    """While the block runs, show `what` with the seconds that it has taken."""
    stream = sys.stderr
    if not _is_watched(stream) or not _line.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    clock = threading.Thread(target=_show, args=(stream, what, done), daemon=True)
    try:
        clock.start()
        yield
    finally:
        done.set()
        _line.release()
        if clock.is_alive():
            clock.join()


def _show(stream: Any, what: str, done: threading.Event) -> None:
    start, text = monotonic(), ""
    with suppress(OSError, ValueError):  # the terminal has gone
        while not done.wait(_TICK_SECONDS if text else PATIENCE_SECONDS):
            text = f"gradsmith: {what} ({monotonic() - start:.0f} s)"
            stream.write(f"\r{text}")
            stream.flush()
        if text:
            stream.write(f"\r{' ' * len(text)}\r")
            stream.flush()
