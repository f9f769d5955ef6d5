"""One symbolic step at batches of 1 and of 4,096, whichever size it was tuned for.

python benchmarks/batch_sizes.py [--workloads mlp,cnn] [--rounds 5]

The first batch gives the size hints. The systems take turns, and each figure is a best time.
"""

import argparse
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from systems import for_gradsmith, with_torch
from workloads import WORKLOADS, Workload

SIZES = (1, 4096)
LEAST_SECONDS = 0.05  # of a turn


def with_rows(workload: Workload, rows: int) -> Workload:
    def batch() -> tuple[torch.Tensor, ...]:
        return tuple(x[torch.arange(rows) % len(x)] for x in workload.batch())

    return replace(workload, batch=batch)


def best_times(steps: list[Callable[[], object]], rounds: int) -> list[float]:
    counts = [int(LEAST_SECONDS / min(timeit.repeat(x, number=1, repeat=2))) + 1 for x in steps]
    turns = [
        [timeit.timeit(step, number=n) / n for step, n in zip(steps, counts, strict=True)]
        for _ in range(rounds)
    ]
    return [min(times) for times in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default="mlp,cnn")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    columns = [*(f"first {rows}" for rows in SIZES), "PyTorch"]
    print(f"{'step ms':10}{'batch':>6}" + "".join(f"{name:>12}" for name in columns))
    for name in args.workloads.split(","):
        trainers, batches = [], {}
        for rows in SIZES:
            create, (batches[rows], *_) = for_gradsmith(with_rows(WORKLOADS[name], rows))
            trainers.append(create())
            trainers[-1].update(*batches[rows])
        for rows in SIZES:
            eager = with_torch(name, with_rows(WORKLOADS[name], rows))
            steps = [*(partial(x.update, *batches[rows]) for x in trainers), partial(eager.step, 0)]
            times = "".join(f"{each * 1e3:12.3f}" for each in best_times(steps, args.rounds))
            print(f"{name:10}{rows:6}{times}", flush=True)


if __name__ == "__main__":
    main()
