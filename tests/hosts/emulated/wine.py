"""Windows, under Wine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.hosts.emulated.setup import ROOT, Host, call, foreign_python, made_once, test_tools
from tests.training.models import data, mlp

# Rust's standard library, and so safetensors, takes its random bytes from a DLL that Wine 8 lacks.
_BCRYPT = """
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long bytes);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long bytes) {
    return SystemFunction036(buffer, (unsigned long)bytes);
}
"""
_PLATFORMS = ["win_amd64"]


def _settings(folder):
    # Wine would offer to download .NET and a browser, and add menu entries to the user's desktop.
    overrides = "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe=d"
    return {"WINEPREFIX": str(folder), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides}


def _make_prefix(folder):
    call("wine", "winecfg", "-v", "win10", **_settings(folder))


def prefix():
    """The variables for running a program under Wine."""
    return _settings(made_once("wine", _make_prefix))


def _make_bcrypt(folder, text):
    folder.mkdir()
    (folder / "prng.c").write_text(text)
    library = folder / "bcryptprimitives.dll"
    call("x86_64-w64-mingw32-gcc", "-shared", "-o", library, folder / "prng.c", "-ladvapi32")


def _path(*paths):
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


def hosts(short):
    python = foreign_python("windows", "win-64", "Lib/site-packages", _PLATFORMS, "pip")
    tools = [] if short else [test_tools("windows", _PLATFORMS)]
    settings, bcrypt = prefix(), made_once("bcrypt", _make_bcrypt, _BCRYPT)
    shutil.copy(
        bcrypt / "bcryptprimitives.dll", Path(settings["WINEPREFIX"], "drive_c/windows/system32")
    )
    variables = settings | {
        "WINEPATH": _path(python, python / "Library/bin"),
        "PYTHONPATH": _path(ROOT / "src", *tools),
        "PYTHONDONTWRITEBYTECODE": "1",  # pytest's would carry Windows' paths into native runs
    }
    return [Host("windows", ["wine", python / "python.exe"], variables)]


def check_wheel(host, folder):
    """Build a wheel here. Install it there, where no compiler is, and train with its command."""
    source, home = folder / "source", folder / "Zoë's café"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, source)
    (wheel,) = folder.glob("*.whl")
    variables = host.variables | {"PYTHONPATH": "", "GRADSMITH_CACHE_DIR": _path(home / "cache")}

    def run(*command):
        options = {"env": os.environ | variables, "cwd": folder, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, check=False, capture_output=True, **options)  # see `call`
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return done.stdout

    run(*host.python, "-m", "venv", "--without-pip", "--system-site-packages", _path(home))
    python, command = (["wine", Path(home, "Scripts", f"{x}.exe")] for x in ("python", "gradsmith"))
    run(*python, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile", wheel.name)

    (folder / "net.py").write_text(mlp().script())
    np.savez(folder / "data.npz", *data(200))
    given, weights = ["net.py", "data.npz", "--json"], _path(home / "poids entraînés.safetensors")
    run(*command, "train", *given, "--epochs=20", "--lr=0.05", "--quiet", "--output", weights)
    accuracy = json.loads(run(*command, "eval", *given, "--weights", weights))["accuracy"]
    assert accuracy > 0.9 and any((home / "cache").iterdir()), accuracy
    print(f"the wheel trains to an accuracy of {accuracy:.0%}")
