"""How much faster a step is on several one-thread ranks than on one.

    python benchmarks/parallel.py [--ranks 2] [--rounds 20] [gpt lm_head]

`gpt` splits its batch over data ranks, and `lm_head` its classes over model ranks. The whole batch
is the same either way, so the losses must agree. In each round every rank in turn trains alone
while the others sleep, and then they train together. The median of the rounds' ratios counts.
"""

import argparse
import shutil
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

import gradsmith as gs

SPLITS = {"gpt": "data_parallel", "lm_head": "model_parallel"}
STEPS = {"gpt": 7, "lm_head": 1}  # in a round, of which the median counts


def measure(name: str, rounds: int) -> None:
    """One rank's work. Rank 0 prints a row of the table."""
    from mpi4py import MPI
    from systems import for_gradsmith
    from workloads import WORKLOADS

    gs.set_num_threads(1)
    world = MPI.COMM_WORLD
    config = gs.ParallelConfig(**{SPLITS[name]: world.size})
    create, (whole, *_) = for_gradsmith(WORKLOADS[name])
    alone, together = create(), create(parallel_config=config)
    index, rows = world.rank // config.model_parallel, len(whole[0])
    low, high = (rows * at // config.data_parallel for at in (index, index + 1))
    own = [x[len(x) // rows * low : len(x) // rows * high] for x in whole]
    for _ in range(3):
        np.testing.assert_allclose(together.update(*own), alone.update(*whole), rtol=1e-4)

    def seconds(trainer: gs.Trainer, batch: list[np.ndarray]) -> float:
        return float(
            np.median(timeit.repeat(lambda: trainer.update(*batch), number=1, repeat=STEPS[name]))
        )

    def one_round() -> tuple[float, float]:
        one = 0.0
        for rank in range(world.size):
            one += seconds(alone, whole) if rank == world.rank else 0
            barrier = world.Ibarrier()
            while not barrier.Test():
                time.sleep(0.002)
        world.Barrier()
        return world.allreduce(one) / world.size, seconds(together, own)

    times = np.array([one_round() for _ in range(rounds)])
    (one, many), speed = np.median(times, axis=0) * 1e3, np.median(times[:, 0] / times[:, 1])
    sizes = [each.summary().memory for each in (together, alone)]
    part, total = (each["parameters"] + each["optimizer"] for each in sizes)
    if world.rank == 0:
        cells = (f"{one:.1f} ms", f"{many:.1f} ms", f"{speed:.2f}x", f"{part / total:.1%}")
        print(f"| {name} | {SPLITS[name]} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(SPLITS)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - SPLITS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    if args.as_rank:
        return measure(args.workloads[0], args.rounds)
    print(f"| Workload | Split | 1 rank | {args.ranks} ranks | Speed-up | State on rank 0 |")
    print("| --- " * 6 + "|", flush=True)
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    for name in args.workloads or SPLITS:
        options = [name, "--rounds", str(args.rounds), "--as-rank"]
        subprocess.run(
            [mpiexec, "-n", str(args.ranks), sys.executable, __file__, *options], check=True
        )


if __name__ == "__main__":
    main()
