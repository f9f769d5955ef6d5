"""Checks of scale and endurance that are too slow for the tests.

python benchmarks/endurance.py [huge] [steps] [sizes] [trainers] [passes]

Each prints what it measured, and the exit code says whether all held. `huge` needs 5 GB of memory,
and `passes`, the only one that is timed, a quiet machine. Memory is read from Linux's /proc.
"""

import argparse
import gc
import mmap
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gradsmith as gs
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.simplify import simplify

op = gs.op
FLAT_MEGABYTES = 4
MOST_RATIO = 12


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def stays_flat(what: str, turn: Callable[[int], object], turns: int) -> bool:
    """Whether `turns` more turns add no memory, after a tenth as many to warm up."""
    for number in range(turns // 10):
        turn(number)
    before = resident_megabytes()
    for number in range(turns):
        turn(number)
    growth = resident_megabytes() - before
    print(f"{turns:,} {what}: {growth:+.1f} MB")
    return growth < FLAT_MEGABYTES


def tiny_trainer() -> gs.Trainer:
    x, w, b = (
        gs.Var(name, gs.TensorType(shape, "float32"))
        for name, shape in [("x", ("n", 10)), ("w", (10, 5)), ("b", (5,))]
    )
    functions = {"backbone": gs.Function([x, w, b], op.nn.relu(x @ w + b))}
    module = gs.IRModule(functions, attrs={"param_num": 2, "state_num": 0})
    return gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.Adam(0.01))


def batch(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones((rows, 10), "float32"), np.ones((rows, 5), "float32")


def huge() -> bool:
    rows, columns = 2**16 + 1, 2**15 + 3
    x, at = gs.Var("x", gs.TensorType(("n", "m"), "int8")), gs.const([rows - 1, 0])
    results = gs.ir.Tuple([op.flip(x, 0), op.sum(x.astype("int64")), op.take(x, at, 0)])
    data = np.zeros((rows, columns), "int8")
    data[0, 1], data[-1, -1] = 3, 7
    flipped, total, taken = gs.VirtualMachine(gs.compile(gs.Function([x], results)))["main"](data)
    found = [flipped[-1, 1], flipped[0, -1], np.count_nonzero(flipped), total, *taken.sum(1)]
    right = found == [3, 7, 2, 10, 7, 3]
    print(f"{data.size:,} elements: {'right' if right else found}")
    return right


def steps() -> bool:
    trainer, data = tiny_trainer(), batch(1)
    return stays_flat("steps", lambda _: trainer.update(*data), 1_000_000)


def sizes() -> bool:
    trainer = tiny_trainer()
    return stays_flat("batch sizes", lambda number: trainer.update(*batch(number + 1)), 1000)


def trainers() -> bool:
    return stays_flat("trainers", lambda _: tiny_trainer().update(*batch(1)), 200)


def passes() -> bool:
    def seconds(bindings: int) -> dict[str, float]:
        x = y = gs.Var("x", gs.TensorType(("n", 8), "float32"))
        for _ in range(bindings // 2):
            y = op.sigmoid(y) + x
        loss, plain, times = op.sum(y), expand(y), {}
        for name, run in [
            ("gradients", lambda: gradients(loss, [x])),
            ("expand", lambda: expand(y)),
            ("simplify", lambda: simplify(plain)),
        ]:
            start = time.process_time()
            run()
            times[name] = time.process_time() - start
        return times

    small, large = seconds(10_000), seconds(100_000)
    for name in small:
        print(f"{name}: {large[name]:.1f} s, {large[name] / small[name]:.1f}x on 10x the bindings")
    return all(large[name] <= MOST_RATIO * small[name] for name in small)


def main() -> int:
    checks = {check.__name__: check for check in (huge, steps, sizes, trainers, passes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", metavar="|".join(checks))
    names = parser.parse_args().checks or list(checks)
    if unknown := set(names) - set(checks):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    failed = [name for name in names if not checks[name]()]
    print(f"failed: {', '.join(failed)}" if failed else "all held")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
