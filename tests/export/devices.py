"""Building and running exported libraries, here and under emulators."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest


def _cross(architecture):
    compiler, emulator = f"{architecture}-linux-gnu-gcc", f"qemu-{architecture}"
    return (compiler, emulator), (f"CC={compiler}", "LDFLAGS=-static", f"RUN={emulator}")


# For each target: the programs that it needs, and what to tell its Makefile.
EMULATED = {
    "aarch64-linux-gnu": _cross("aarch64"),
    "riscv64-linux-gnu": _cross("riscv64"),
    "wasm32-wasi": (("clang", "wasm-ld", "node"), ()),
    "cortex-m4": (("arm-none-eabi-gcc", "qemu-system-arm"), ()),
    "cortex-m7": (("arm-none-eabi-gcc", "qemu-system-arm"), ()),
}


def require(*programs):
    """Skip the test without these programs. In CI, where they are installed, fail it."""
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def run(*command, folder=None):
    require(command[0])
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(folder, target="native", *variables):
    """Build and run the folder's example, with warnings as errors."""
    programs, settings = EMULATED.get(target, (("cc",), ()))
    require(*programs)
    strict = "CFLAGS=-std=c99 -O1 -Wall -Wextra -pedantic -Werror"
    return run("make", "-s", strict, *settings, *variables, folder=folder)


class Outcome(NamedTuple):
    losses: np.ndarray
    final_loss: float
    output: np.ndarray


def train_here(trainer, batches):
    losses = np.array([float(trainer.update(x, y)) for x, y in batches])
    x, y = batches[-1]
    return Outcome(
        losses, trainer.evaluate(x, y, batch_size=len(x))["loss"], np.asarray(trainer.predict(x))
    )


def train_there(folder, target, trainer, batches, output, *variables):
    """Run driver.c in place of the example. `output` is like the last batch's prediction."""
    with open(folder / "batches.bin", "wb") as file:
        file.write(np.uint32(len(batches)).tobytes())
        for x, y in batches:
            declared = [size for var in (*trainer.inputs, *trainer.targets) for size in var.shape]
            pairs = zip(map(str, declared), (*x.shape, *y.shape), strict=True)
            dims = np.array(list({k: n for k, n in pairs if k.isidentifier()}.values()), np.uint32)
            sizes = np.array([dims.nbytes, x.nbytes, y.nbytes, output.nbytes], np.uint32)
            file.write(b"".join(array.tobytes() for array in (sizes, dims, x, y)))
    shutil.copy(Path(__file__).with_name("driver.c"), folder / "example.c")
    make(folder, target, *variables)
    results = (folder / "results.bin").read_bytes()
    losses = np.frombuffer(results, np.float64, len(batches) + 1)
    predicted = np.frombuffer(results[losses.nbytes :], output.dtype).reshape(output.shape)
    return Outcome(losses[:-1], losses[-1], predicted)
