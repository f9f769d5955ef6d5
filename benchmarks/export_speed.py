"""The exported step, on the pthread pool of examples/threads, beside the in-process step.

    python benchmarks/export_speed.py [WORKLOAD ...] [--threads N]

The two take turns at the same steps, and every loss must agree to the bit. It needs `cc`.
"""

import argparse
import ctypes
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_double, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
from systems import for_gradsmith
from workloads import WORKLOADS

import gradsmith as gs
from gradsmith.runtime.memory import allocate

POOL = Path(__file__).resolve().parents[1] / "examples" / "threads" / "pool.c"
PAUSE = 0.02  # seconds, for the other side's workers to stop spinning

Step = Callable[[int], float]
Batches = Sequence[tuple[np.ndarray, ...]]


def sized(array: np.ndarray) -> tuple[c_void_p, c_size_t]:
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


@contextmanager
def exported(trainer: gs.Trainer, batches: Batches, threads: int) -> Iterator[Step]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trainer.export_library(folder)
        flags = ["-std=c11", "-O2", "-pthread", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, POOL, "model.o", "-o", "model.so"], cwd=folder, check=True)
        library = ctypes.CDLL(str(folder / "model.so"))
        header = (folder / "model.h").read_text()
        files = {path.suffix: np.fromfile(path, np.uint8) for path in folder.glob("model.*")}
    library.model_scratch_bytes.restype, library.pool_start.restype = c_size_t, c_void_p
    declared = [str(size) for var in (*trainer.inputs, *trainer.targets) for size in var.shape]
    given = dict(zip(declared, (n for array in batches[0] for n in array.shape), strict=True))
    dims = (c_size_t * len(given))(*(n for name, n in given.items() if name.isidentifier()))
    sizes = [int(re.search(rf"_{kind}_BYTES (\d+)", header)[1]) for kind in ("STATE", "FROZEN")]
    sizes.append(library.model_scratch_bytes(dims, c_size_t(threads)))
    blocks = [allocate(nbytes, "the library") for nbytes in sizes]  # on the trainer's kind of pages
    blocks[1][:] = files.get(".frozen", 0)
    pool = c_void_p(library.pool_start(c_size_t(threads)))
    callback = ctypes.cast(library.pool_for, c_void_p)
    fields = [word.value for block in blocks for word in sized(block)]
    context, loss = (c_void_p * 9)(*fields, threads, pool, callback), c_double()
    calls = [
        partial(library.model_train_step, context, dims, *sized(x), *sized(y), byref(loss))
        for x, y in batches
    ]

    def step(index: int) -> float:
        if status := calls[index % len(calls)]():
            raise SystemExit(f"model_train_step gave the error {status}")
        return loss.value

    try:
        if status := library.model_load(context, *sized(files[".state"])):
            raise SystemExit(f"model_load gave the error {status}")
        yield step
    finally:
        library.pool_stop(pool)


def timed(step: Step, indices: range) -> tuple[float, list[float]]:
    """The median seconds of a step, and the losses."""
    time.sleep(PAUSE)
    seconds, losses = [], []
    for index in indices:
        start = time.perf_counter()
        losses.append(step(index))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), losses


def compare(name: str, threads: int, rounds: int, seconds: float) -> str:
    gs.set_num_threads(threads)
    create, batches = for_gradsmith(WORKLOADS[name])
    trainer = create()

    def in_process(index: int) -> float:
        return float(trainer.update(*batches[index % len(batches)]))

    with exported(trainer, batches, threads) as library:
        times: dict[Step, list[float]] = {in_process: [], library: []}
        indices = range(3)  # the first round warms up, and sizes the others
        for number in range(rounds + 1):
            results = {step: timed(step, indices) for step in list(times)[:: (-1) ** number]}
            if results[library][1] != results[in_process][1]:
                raise SystemExit(f"{name}: the losses differ in steps {indices}")
            for step, (median, _) in results.items():
                times[step] += [median] if number else []
            count = max(int(seconds / results[in_process][0]), 3)
            indices = range(indices.stop, indices.stop + count)
    ratio = statistics.median(b / a for a, b in zip(*times.values(), strict=True))
    here, there = (1000 * statistics.median(each) for each in times.values())
    return f"| {name} | {threads} | {here:.3f} | {there:.3f} | {ratio:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "gpt"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=0.2, help="of each side in a round")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; there are {', '.join(WORKLOADS)}")
    print("| Workload | Threads | In process (ms) | Exported (ms) | Exported / in process |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in args.workloads:
        print(compare(name, args.threads, args.rounds, args.seconds), flush=True)


if __name__ == "__main__":
    main()
