"""How much faster a step is on several one-thread ranks than on one.

    python benchmarks/parallel.py [--ranks 2] [--steps 20] [gpt lm_head]

`gpt` splits its batch over data ranks, and `lm_head` its classes over model ranks. The whole batch
is the same either way, so the losses must agree. Use a quiet machine with a core for each rank.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gradsmith as gs

SPLITS = {"gpt": "data_parallel", "lm_head": "model_parallel"}
WARM_UP_STEPS = 2


def measure(name: str, ranks: int, steps: int) -> None:
    """One rank's work. Rank 0 prints the figures as JSON."""
    import torch
    from mpi4py import MPI
    from workloads import WORKLOADS, instantiate

    torch.set_num_threads(1)
    gs.set_num_threads(1)
    workload, config = WORKLOADS[name], gs.ParallelConfig(**{SPLITS[name]: ranks})
    model, batches = instantiate(workload)
    trainer = gs.Trainer.create(
        gs.from_torch(model, batches[0][:1]),
        gs.loss.CrossEntropyLoss(),
        gs.optimizer.AdamW(workload.lr, weight_decay=0.01),
        parallel_config=config,
    )
    rank, rows = MPI.COMM_WORLD.rank, len(batches[0][0])
    index = rank // config.model_parallel
    low, high = (rows * at // config.data_parallel for at in (index, index + 1))
    own = [[x.numpy()[len(x) // rows * low : len(x) // rows * high] for x in b] for b in batches]
    seconds, losses = [], []
    for step in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        losses.append(float(trainer.update(*own[step % len(own)])))
        seconds.append(time.perf_counter() - start)
    memory = trainer.summary().memory
    if rank == 0:
        median, kept = statistics.median(seconds[WARM_UP_STEPS:]), ("parameters", "optimizer")
        print(
            json.dumps({"seconds": median, "losses": losses, "bytes": sum(map(memory.get, kept))})
        )


def launch(name: str, ranks: int, steps: int) -> dict:
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    options = [name, "--ranks", str(ranks), "--steps", str(steps), "--as-rank"]
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=1800)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(SPLITS)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - SPLITS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    if args.as_rank:
        return measure(args.workloads[0], args.ranks, args.steps)
    print(f"| Workload | Split | 1 rank | {args.ranks} ranks | Speed-up | State on rank 0 |")
    print("| --- " * 6 + "|")
    for name in args.workloads or SPLITS:
        one, many = (launch(name, ranks, args.steps) for ranks in (1, args.ranks))
        np.testing.assert_allclose(many["losses"], one["losses"], rtol=1e-4)
        times = " | ".join(f"{each['seconds'] * 1000:.1f} ms" for each in (one, many))
        ratios = f"{one['seconds'] / many['seconds']:.2f}x | {many['bytes'] / one['bytes']:.1%}"
        print(f"| {name} | {SPLITS[name]} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
