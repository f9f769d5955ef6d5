"""What the emulated hosts share: a folder outside the tree, and a foreign Python in it."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from gradsmith.hosts import system

ROOT = Path(__file__).parents[3]
HOME = Path(os.environ.get("GRADSMITH_HOSTS_DIR") or Path(system.cache_home(), "gradsmith-hosts"))
PYTHON = "{}.{}".format(*sys.version_info)  # so that bytecode can be compiled here, natively
TEST_TOOLS = [
    "charset-normalizer", "duckdb", "hypothesis", "mpmath", "onnx", "pandas", "scipy",
    "tensorboardX",
]  # fmt: skip


class Host(NamedTuple):
    name: str
    python: list  # the command
    variables: dict


def require(program):
    if not shutil.which(program):
        sys.exit(f"{program} is missing: docs/hosts.md says what the emulated hosts need")


def call(*command, **variables):
    require(command[0])
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    # Through a pipe, since Python under Wine does not start if its output is a file.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, cwd=ROOT, **streams) as process:
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def made_once(name, make, *inputs):
    """The folder `name`, which `make(folder, *inputs)` fills unless it has done so already."""
    import fcntl  # Windows imports this module too, but sets nothing up

    HOME.mkdir(parents=True, exist_ok=True)
    folder, digest = HOME / name, hashlib.sha256(repr(inputs).encode()).hexdigest()
    with (HOME / f"{name}.stamp").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != digest or not folder.exists():
            print(f"setting up {folder}", flush=True)
            stamp.truncate(0)
            shutil.rmtree(folder, ignore_errors=True)
            make(folder, *inputs)
            stamp.write(digest)
    return folder


def _install(folder, platforms, requirements, python=PYTHON):
    tags = [f"--platform={platform}" for platform in platforms]
    call(
        sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:",
        f"--python-version={python}", *tags, "--target", folder, *requirements,
    )  # fmt: skip


def _make_python(folder, subdir, site, platforms, requirements, python):
    call(
        "micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", folder,
        "--root-prefix", HOME / "conda", "--platform", subdir, "--override-channels",
        "--channel", "conda-forge", f"python={python}",
    )  # fmt: skip
    shutil.rmtree(folder / site, ignore_errors=True)
    _install(folder / site, platforms, requirements)


def foreign_python(name, subdir, site, platforms, *more):
    """conda-forge's Python for `subdir`, with gradsmith's dependencies and pytest in `site`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # pip decides on colorama, which only Windows needs, by the system that it runs on.
    requirements = [*project["dependencies"], "pytest", "colorama", *more]
    return made_once(name, _make_python, subdir, site, platforms, requirements, PYTHON)


def test_tools(name, platforms):
    """A folder with the libraries that only the full selection needs."""
    return made_once(f"{name}-tools", _install, platforms, [*TEST_TOOLS, "tzdata"], PYTHON)
