"""Test on an emulated host: `python -m tests.hosts.emulated windows --short`.

What a host needs is set up on first use, in GRADSMITH_HOSTS_DIR or else in the user's cache folder.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.hosts.emulated import qemu, wine
from tests.hosts.emulated.setup import ROOT, call

RESUMING = "tests/hosts/test_portability.py::test_a_checkpoint_from_any_host_resumes"
POOL = "tests/runtime/threads/test_pool.py"
THREADS = f"{POOL}::test_any_number_of_threads_gives_the_same_bits[3]"
# What differs from host to host. Mach-O differs from ELF only in how code is built and loaded.
SHORT = {
    "windows": [
        "tests/hosts", POOL, "tests/runtime/test_loader.py", "tests/driver/test_cache.py",
        "tests/test_files.py", "tests/test_target.py", "tests/training/files/test_checkpoint.py",
    ],
    "aarch64": [RESUMING, THREADS, "tests/hosts/test_system.py"],
    "macho": [RESUMING, THREADS],
}  # fmt: skip
PROGRAMS, SHORT_PROGRAMS = 200, {"windows": 10, "aarch64": 0, "macho": 0}


def check(host, short, folder):
    variables = host.variables | {"GRADSMITH_TEST_CHECKPOINTS": folder}
    variables["GRADSMITH_CACHE_DIR"] = folder / "cache"
    selection = SHORT[host.name] if short else ["tests"]
    pytest = ["-m", "pytest", "-q", "-p", "tests.hosts.portable", "-p", "no:cacheprovider"]
    print(f"--- {host.name}", flush=True)
    call(*host.python, *pytest, *selection, **variables)
    if programs := SHORT_PROGRAMS[host.name] if short else PROGRAMS:
        call(*host.python, "-m", "tests.fuzz", f"--programs={programs}", "--rotate", **variables)


def main():
    parser = argparse.ArgumentParser("python -m tests.hosts.emulated", description=__doc__)
    parser.add_argument("host", choices=["windows", "aarch64"])
    parser.add_argument("--short", action="store_true", help="only what differs between hosts")
    options = parser.parse_args()
    os.environ.pop("CI", None)  # this machine's C compilers are of no use there, so tests may skip
    hosts = (wine if options.host == "windows" else qemu).hosts(options.short)
    compileall.compile_dir(ROOT / "src", quiet=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for host in hosts:
            check(host, options.short, folder)
        assert len(list(folder.glob("*.safetensors"))) == len(hosts)
        print("--- their checkpoints, here", flush=True)
        call(sys.executable, "-m", "pytest", "-q", RESUMING, GRADSMITH_TEST_CHECKPOINTS=folder)
        if options.host == "windows":
            wine.check_wheel(hosts[0], folder)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
