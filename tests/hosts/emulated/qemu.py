"""AArch64 Linux under QEMU, with its own ELF objects and with Apple's Mach-O."""

import shlex
from pathlib import Path

from tests.hosts.emulated.setup import PYTHON, ROOT, Host, foreign_python, require, test_tools

_PLATFORMS = [f"manylinux{tag}_aarch64" for tag in ("_2_34", "_2_28", "_2_27", "_2_26", "2014")]
_LIBRARIES = "/usr/aarch64-linux-gnu"  # where Debian's cross packages put them


def hosts(short):
    require("qemu-aarch64")
    python = foreign_python(
        "aarch64", "linux-aarch64", f"lib/python{PYTHON}/site-packages", _PLATFORMS
    )
    # It passes its own name on as sys.executable, so that the tests' subprocesses are emulated too.
    launcher, real = python / "bin/emulated", shlex.quote(str(python / "bin/python"))
    launcher.write_text(
        f'#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L {_LIBRARIES} -0 "$0" {real} "$@"\n'
    )
    launcher.chmod(0o755)
    path = [ROOT / "src", *([] if short else [test_tools("aarch64", _PLATFORMS)])]
    paths = {"aarch64": path, "macho": [*path, Path(__file__).with_name("macho")]}
    # Before version 8, QEMU's child of a fork can hang on a lock of GLib's own allocator.
    variables = {"G_SLICE": "always-malloc"}
    return [
        Host(name, [launcher], variables | {"PYTHONPATH": ":".join(map(str, path))})
        for name, path in paths.items()
    ]
