"""Building and running exported libraries, here and under emulators."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.hosts.emulated import wine


def _cross(architecture, abi="gnu"):
    compiler, emulator = f"{architecture}-linux-{abi}-gcc", f"qemu-{architecture}"
    return (compiler, emulator), (f"CC={compiler}", "LDFLAGS=-static", f"RUN={emulator}")


_CORTEX_M = ("arm-none-eabi-gcc", "qemu-system-arm"), ()
_RISCV32 = ("riscv64-unknown-elf-gcc", "qemu-system-riscv32"), ()
_WINDOWS = ("x86_64-w64-mingw32-gcc", "wine"), ("CC=x86_64-w64-mingw32-gcc", "RUN=wine")
# For each target: the programs that it needs, and what to tell its Makefile.
EMULATED = {
    "aarch64-linux-gnu": _cross("aarch64"),
    "riscv64-linux-gnu": _cross("riscv64"),
    "wasm32-wasi": (("clang", "wasm-ld", "node"), ()),
    "cortex-m4": _CORTEX_M,
    "cortex-m7": _CORTEX_M,
    "cortex-m0plus": _CORTEX_M,
    "cortex-m3": _CORTEX_M,
    "cortex-m33": _CORTEX_M,
    "cortex-m55": _CORTEX_M,
    "rv32imc": _RISCV32,
    "rv32imafc": _RISCV32,
    "armv7-linux-gnueabihf": _cross("arm", "gnueabihf"),
    "armv7-linux-gnueabihf:cortex-a7": _cross("arm", "gnueabihf"),
    # Android's objects run with another C library of the same calling convention.
    "aarch64-linux-android": _cross("aarch64"),
    "armv7-linux-androideabi": (
        ("arm-none-eabi-gcc", "qemu-arm"),
        (
            "CC=arm-none-eabi-gcc -march=armv7-a+simd -mthumb -mfloat-abi=softfp",
            "LDFLAGS=--specs=rdimon.specs",
            "RUN=qemu-arm",
        ),
    ),
    "x86_64-windows-gnu": _WINDOWS,
    # MinGW has the stack probe of Microsoft's C library under another name.
    "x86_64-windows-msvc": (
        _WINDOWS[0],
        (*_WINDOWS[1], "LDFLAGS=-Wl,--defsym=__chkstk=___chkstk_ms"),
    ),
}


def _is_usable(program):
    """Under QEMU, `cc` is still the real machine's, and cannot link what is native there."""
    if program == "cc" and sys.platform == "linux" and shutil.which(program):
        return subprocess.getoutput("cc -dumpmachine").startswith(platform.machine())
    return bool(shutil.which(program))


def require(*programs):
    """Skip the test without these programs. In CI, where they are installed, fail it."""
    if missing := [program for program in programs if not _is_usable(program)]:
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
    if "wine" in programs:
        settings = (*settings, *map("=".join, wine.prefix().items()))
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


def shared(folder):
    run("cc", "-shared", "model.o", "-o", "model.so", folder=folder)
    return folder


def aligned(nbytes):
    block = np.zeros(nbytes + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:nbytes]


def sized(array):
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


class Device:
    """A library with memory to run in. `fields` are those of its context."""

    def __init__(self, folder):
        self.folder, self.library = folder, ctypes.CDLL(str(folder / "model.so"))
        self.library.model_scratch_bytes.restype = c_size_t
        self.library.model_weight_bytes.restype = c_size_t
        self.library.model_weight_name.restype = ctypes.c_char_p
        self.header = (folder / "model.h").read_text()
        self.sizes = {k: int(v) for k, v in re.findall(r"#define MODEL_(\w+) (\d+)", self.header)}
        kinds = ("STATE", "FROZEN", "MAX_SCRATCH")
        self.state, self.frozen, _ = self.blocks = [
            aligned(self.sizes[f"{k}_BYTES"]) for k in kinds
        ]
        if self.frozen.size:
            self.frozen[:] = np.fromfile(folder / "model.frozen", np.uint8)
        self.fields = np.zeros(9, np.uint64)
        self.fields[:6] = [word.value for block in self.blocks for word in sized(block)]

    def __call__(self, name, *args):
        spread = [each for a in args for each in (sized(a) if isinstance(a, np.ndarray) else [a])]
        return getattr(self.library, f"model_{name}")(sized(self.fields)[0], *spread)

    def load(self, file):
        return self("load", np.frombuffer(file, np.uint8))

    def step(self, x, y, rows=None):
        return self("train_step", byref(c_size_t(len(x) if rows is None else rows)), x, y, None)
