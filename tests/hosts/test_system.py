"""The module of whichever system this runs on."""

import os
import threading

import pytest

import gradsmith as gs
from gradsmith.files import write_text
from gradsmith.hosts import system

on_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")


def test_each_allowed_cpu_is_in_one_core():
    cpus = [cpu for core in system.cores() for cpu in core.cpus]
    assert len(cpus) == len(set(cpus)) and set() < system.allowed_cpus() <= set(cpus)


def test_sizes_are_plausible():
    assert 1 << 28 < system.physical_bytes() < 1 << 48
    assert 64 << 10 <= (system.l2_bytes() or 64 << 10) <= 1 << 28


def test_a_protected_file_is_new_and_holds_its_bytes(tmp_path):
    path = tmp_path / "déjà vu"
    with open(system.create_protected(path), "wb") as file:
        file.write(b"\n\x1a\r\n")
    with path.open("rb") as file:
        assert system.is_protected(file.fileno()) and file.read() == b"\n\x1a\r\n"
    with pytest.raises(FileExistsError):
        system.create_protected(path)


@on_windows
def test_replacing_waits_for_a_reader_but_not_for_ever(tmp_path):
    path = tmp_path / "open"
    path.write_text("old")
    with path.open() as file:
        with pytest.raises(gs.Error, match="open in a program"):
            write_text(path, "new")
        assert file.read() == "old" and list(tmp_path.iterdir()) == [path]
        threading.Timer(0.2, file.close).start()
        write_text(path, "new")
    assert path.read_text() == "new"
