import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradsmith as gs
from gradsmith.driver import cache
from gradsmith.driver.cache import cache_folder, cached, compiler_version


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_made_once_for_each_key_and_version(monkeypatch):
    assert cached(b"a", lambda: b"first") == b"first"
    assert cached(b"a", lambda: b"second") == b"first"
    assert cached(b"b", lambda: b"third") == b"third"
    monkeypatch.setattr(cache, "_VERSION", b"another")
    assert cached(b"a", lambda: b"fourth") == b"fourth"


def test_the_version_follows_the_sources(tmp_path, monkeypatch):
    assert compiler_version(tmp_path) is None
    (tmp_path / "lower").mkdir()
    versions = set()
    for name, text in [("lower/a.py", "1"), ("lower/a.py", "2"), ("pool.ll", "")]:
        (tmp_path / name).write_text(text)
        versions.add(compiler_version(tmp_path))
    monkeypatch.setattr("llvmlite.__version__", "0")
    assert len(versions | {compiler_version(tmp_path)}) == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_corrupt_entry_is_replaced(folder, damage):
    cached(b"a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(b"a", lambda: b"second") == b"second"
    assert cached(b"a", lambda: b"third") == b"second"


def test_swapped_entries_are_not_believed(folder):
    for key in (b"a", b"b"):
        cached(key, lambda: b"old")
    one, other = folder.iterdir()
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0]), one.write_bytes(contents[1])
    assert cached(b"a", lambda: b"new") == b"new"


def share(path):
    if os.name == "posix":
        return path.chmod(0o664)
    security, everyone, dacl = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;;FA;;;WD)", 1, ctypes.byref(everyone), None)
    assert security.SetFileSecurityW(str(path), dacl, everyone)


def test_an_entry_that_others_may_write_is_not_believed(folder):
    cached(b"a", lambda: b"old")
    share(next(folder.iterdir()))
    assert cached(b"a", lambda: b"new") == b"new"


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file is in the way")
    assert cached(b"a", lambda: b"made") == b"made"


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "1")
    large = bytes(400_000)
    for key in (b"a", b"b"):
        cached(key, lambda: large)
    (folder / "notes.txt").write_bytes(large)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    for key in (b"a", b"c"):
        cached(key, lambda: large)
    cached(b"too large", lambda: large * 3)
    assert [cached(key, bytes) == large for key in (b"a", b"c", b"b")] == [True, True, False]
    assert (folder / "notes.txt").exists()


def test_concurrent_writers_and_evictions_give_whole_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 3)

    def is_whole(turn):
        key = bytes([turn % 5])
        return cached(key, lambda: key * 100_000) == key * 100_000

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_whole, range(200)))
    cached(b"last", bytes)
    assert len(list(folder.iterdir())) <= 3


def test_settings(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    assert cached(b"a", lambda: b"made") == b"made" and not folder.exists()
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "lots")
    with pytest.raises(gs.Error, match="GRADSMITH_CACHE_MB"):
        cache_folder()
    monkeypatch.delenv("GRADSMITH_CACHE_MB")
    monkeypatch.delenv("GRADSMITH_CACHE_DIR")
    monkeypatch.setenv("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "gradsmith"
