"""An estimate of how each program's step would scale to more cores than this machine has.

python benchmarks/many_workers.py [--programs bert,lora]

Each kernel is timed on one thread. The plan says how many tasks it would have on 16 and on 64
workers, which are taken to be equally long and to run in rounds. Memory bandwidth is left out, so
these are upper bounds. The serial share is the part of the one-thread time in kernels of one task.
"""

import argparse

import torch
from programs import PROGRAMS

import gradsmith as gs
from gradsmith.runtime.timings import MANY_WORKERS, KernelTime

BARRIER = 2e-6  # seconds, for each kernel that is shared out
FEWEST_INNER_TASKS = 16  # of a kernel that launches its own work: the parts of a fused head


def estimate(kernels: list[KernelTime], column: int) -> tuple[float, float]:
    """The speed-up and the serial share on `MANY_WORKERS[column]` workers."""
    workers, alone, shared, serial = MANY_WORKERS[column], 0.0, 0.0, 0.0
    for kernel in kernels:
        tasks = kernel.tasks[column] or (FEWEST_INNER_TASKS if kernel.flops else 1)
        rounds = -(-tasks // workers)
        alone += kernel.seconds
        shared += kernel.seconds * rounds / tasks + BARRIER * (tasks > 1)
        serial += kernel.seconds * (tasks == 1)
    return alone / shared, serial / alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", default=",".join(PROGRAMS))
    names = parser.parse_args().programs.split(",")
    gs.set_num_threads(1)
    speeds = "".join(f"{f'on {n}':>9}" for n in MANY_WORKERS)
    print(f"{'program':13}{'kernels':>8}{'serial':>8}{speeds}")
    for name in names:
        torch.manual_seed(0)
        program = PROGRAMS[name]()
        kernels = list(gs.jit(program.step).profile(*program.batch(0)).kernels)
        found = [estimate(kernels, column) for column in range(len(MANY_WORKERS))]
        speeds = "".join(f"{speed:8.1f}x" for speed, _ in found)
        print(f"{name:13}{len(kernels):8}{found[-1][1]:8.1%}{speeds}", flush=True)


if __name__ == "__main__":
    main()
