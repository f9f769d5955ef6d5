import os

import pytest

import gradsmith as gs
from gradsmith.files import reading, write_text


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("模" * 85)
    write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"


@pytest.mark.posix
def test_a_name_that_is_too_long_is_our_error(tmp_path):
    with pytest.raises(gs.Error, match="too long"):
        write_text(tmp_path / ("x" * 300), "new")


def test_a_read_only_file_is_kept(tmp_path, monkeypatch):
    path = tmp_path / "best"
    path.write_text("old")
    path.chmod(0o444)
    # The owner's permission, since root may write anything.
    monkeypatch.setattr(os, "access", lambda each, _: bool(os.stat(each).st_mode & 0o200))
    with pytest.raises(gs.Error, match="best: it is read-only"):
        write_text(path, "new")
    assert path.read_text() == "old"


@pytest.mark.posix
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(gs.Error, match="not a regular file"), reading(tmp_path / "pipe"):
        pass
