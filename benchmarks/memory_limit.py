"""What `memory_limit` costs in time, on a 12-layer `gpt`.

python benchmarks/memory_limit.py [--depth 12] [--steps 20]

Each limit is the weights and optimizer state plus a share of the arena that the step takes without
one. The trainers take turns, and the median step counts.
"""

import argparse
import statistics
import time
from dataclasses import replace

from workloads import GPT, WORKLOADS, instantiate

import gradsmith as gs

SHARES = {"2/3": 2 / 3, "1/2": 1 / 2, "1/3": 1 / 3, "1/5": 1 / 5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    workload = replace(WORKLOADS["gpt"], model=lambda: GPT(256, 128, 128, 4, args.depth))
    model, batches = instantiate(workload)
    backbone = gs.from_torch(model, batches[0][:1])
    batch = [tensor.numpy() for tensor in batches[0]]

    def started(**options: object) -> gs.Trainer:
        optimizer = gs.optimizer.AdamW(workload.lr)
        trainer = gs.Trainer.create(backbone, gs.loss.CrossEntropyLoss(), optimizer, **options)
        trainer.update(*batch)
        return trainer

    trainers = {"no limit": started(), "bfloat16": started(precision="bfloat16")}
    memory = trainers["no limit"]._engine.memory
    for name, share in SHARES.items():
        try:
            limit = memory.state.nbytes + int(memory.scratch.nbytes * share)
            trainers[name] = started(memory_limit=limit)
        except MemoryError as error:
            print(f"{name}: {error}")

    times: dict[str, list[float]] = {name: [] for name in trainers}
    losses = {}
    for _ in range(args.steps):
        for name, trainer in trainers.items():
            start = time.perf_counter()
            losses[name] = float(trainer.update(*batch))
            times[name].append(time.perf_counter() - start)

    print(f"weights and optimizer state: {memory.state.nbytes / 2**20:.1f} MB")
    print(f"{'':10}{'arena MB':>10}{'step ms':>10}{'time':>8}{'last loss':>14}")
    for name, trainer in trainers.items():
        arena, step = trainer._engine.memory.scratch.nbytes, statistics.median(times[name])
        ratio = step / statistics.median(times["no limit"])
        print(f"{name:10}{arena / 2**20:10.1f}{step * 1e3:10.1f}{ratio:7.2f}x{losses[name]:14.8f}")


if __name__ == "__main__":
    main()
