"""Letting Ctrl-C, and the signals that end a job, wait until a run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

# Schedulers send the first, a terminal that closes the second, and Ctrl-Break on Windows the third.
_ENDINGS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, n)]


class Interruption:
    """The signal that has come, if any. A second one breaks out at once, unless `is_shielded`."""

    def __init__(self) -> None:
        self.number = 0
        self.is_shielded = False
        self._pid = os.getpid()
        self._usual: dict[int, Any] = {}

    @contextmanager
    def deferring(self, endings: bool) -> Iterator[None]:
        """Catch Ctrl-C and, with `endings`, those that end a job. The user's own handlers stay."""
        self._usual = {signal.SIGINT: signal.default_int_handler}
        self._usual |= dict.fromkeys(_ENDINGS if endings else (), signal.SIG_DFL)
        is_main = threading.current_thread() is threading.main_thread()
        ours = [n for n, usual in self._usual.items() if is_main and signal.getsignal(n) is usual]
        for number in ours:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, self._usual[number])

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a forked worker inherits the handler, but has no run
            signal.signal(number, self._usual[number])
            signal.raise_signal(number)
        is_second, self.number = bool(self.number), number
        if is_second and not self.is_shielded:
            self.end()

    def end(self) -> NoReturn:
        """Raise what the signal stands for. 128 plus its number is the shell's status for it."""
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)
