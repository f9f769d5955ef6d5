"""A trainer's step under precision="bfloat16", beside float32.

python benchmarks/bfloat16.py [--workloads mlp,gpt] [--rounds 10]

The two take turns, and each figure is a best time.
"""

import argparse
from functools import partial

from batch_sizes import best_times
from systems import for_gradsmith
from workloads import WORKLOADS

from gradsmith.target import host_target

PRECISIONS = ("float32", "bfloat16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default="mlp,cnn,gpt,lm_head")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    target = host_target()
    print(f"{target.cpu} has {'' if target.dots_bfloat16 else 'no '}bfloat16 dot products")
    print(f"{'step ms':10}" + "".join(f"{name:>10}" for name in (*PRECISIONS, "speed")))
    for name in args.workloads.split(","):
        create, (batch, *_) = for_gradsmith(WORKLOADS[name])
        steps = [partial(create(precision=each).update, *batch) for each in PRECISIONS]
        plain, rounded = best_times(steps, args.rounds)
        times = f"{plain * 1e3:10.3f}{rounded * 1e3:10.3f}"
        print(f"{name:10}{times}{plain / rounded:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
