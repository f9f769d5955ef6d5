import io
import sys
import threading

import pytest

from gradsmith import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.drawn = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.drawn.set()


def test_long_work_shows_one_line_and_wipes_it_even_if_it_fails(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    for _ in range(2):
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        with pytest.raises(KeyError), progress.working("importing"), progress.working("inner"):
            assert terminal.drawn.wait(60)
            raise KeyError
        _, first, *_, wiped, end = terminal.getvalue().split("\r")
        assert first.startswith("gradsmith: importing (")
        assert "inner" not in terminal.getvalue()
        assert (wiped.strip(), end) == ("", "") and len(wiped) >= len(first)


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 600)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.working("compiling"):
        pass
    assert terminal.getvalue() == ""


@pytest.mark.parametrize(("module", "is_shown"), [("ipykernel.iostream", True), ("logs", False)])
def test_a_notebook_is_shown_the_line_and_a_log_is_not(monkeypatch, module, is_shown):
    kind = type("Stream", (Terminal,), {"__module__": module, "isatty": lambda self: False})
    monkeypatch.setattr(sys, "stderr", kind())
    before = set(threading.enumerate())
    with progress.working("compiling"):
        assert bool(set(threading.enumerate()) - before) == is_shown
