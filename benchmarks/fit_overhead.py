"""What `fit` costs beyond its steps, on the `mlp` workload.

python benchmarks/fit_overhead.py [--batches 300] [--rounds 9]

An epoch of `fit`, with its shuffling and progress, alternates with a bare loop of `update` over the
same rows cut beforehand. The median of the rounds' ratios counts.
"""

import argparse
import statistics
import time

import numpy as np
from workloads import WORKLOADS, instantiate

import gradsmith as gs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    workload = WORKLOADS["mlp"]
    model, examples = instantiate(workload)
    backbone = gs.from_torch(model, examples[0][:1])
    optimizer = gs.optimizer.Adam(workload.lr)
    trainer = gs.Trainer.create(backbone, gs.loss.CrossEntropyLoss(), optimizer)

    size, features = examples[0][0].shape
    rng = np.random.default_rng(0)
    x = rng.standard_normal((args.batches * size, features), np.float32)
    y = rng.integers(10, size=len(x))
    batches = list(zip(np.split(x, args.batches), np.split(y, args.batches), strict=True))
    trainer.update(*batches[0])

    bare, fitted = [], []
    for _ in range(args.rounds):
        start = time.perf_counter()
        for inputs, targets in batches:
            trainer.update(inputs, targets)
        middle = time.perf_counter()
        trainer.fit(x, y, batch_size=size)
        bare.append((middle - start) / args.batches)
        fitted.append((time.perf_counter() - middle) / args.batches)

    ratio = statistics.median(a / b for a, b in zip(fitted, bare, strict=True))
    print(f"update  {statistics.median(bare) * 1e3:.3f} ms a step")
    print(f"fit     {statistics.median(fitted) * 1e3:.3f} ms a step ({ratio - 1:+.1%})")


if __name__ == "__main__":
    main()
