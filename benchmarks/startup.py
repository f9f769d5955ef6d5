"""The time to import, and to compile a step with an empty cache and with a full one.

python benchmarks/startup.py [--workloads mlp,gpt,gpt48] [--rounds 3]

Each measurement is a fresh process, and the median counts. As in compare.py, a throwaway model is
trained first. Compiling is creating the trainer and its first step, less the time of its second.
`gpt48` is `gpt` with 48 layers.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from systems import with_gradsmith
from workloads import GPT, WARM_UP, WORKLOADS

MODELS = WORKLOADS | {"gpt48": replace(WORKLOADS["gpt"], model=lambda: GPT(256, 128, 128, 4, 48))}
IMPORTS = ("import gradsmith", "from gradsmith import Trainer")


def compile_time(name: str) -> float:
    with_gradsmith("warm_up", WARM_UP).step(0)
    run = with_gradsmith(name, MODELS[name])
    times = []
    for index in range(2):
        start = time.perf_counter()
        run.step(index)
        times.append(time.perf_counter() - start)
    return times[0] - times[1]


def seconds_in_child(*args: str, **env: str) -> float:
    return float(subprocess.check_output([sys.executable, *args], env=os.environ | env))


def import_seconds(statement: str, rounds: int) -> float:
    """With bytecode, as an installed package has. An uncounted first run writes it."""
    code = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    with tempfile.TemporaryDirectory() as bytecode:
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        times = [seconds_in_child("-c", code, **env) for _ in range(1 + rounds)]
    return statistics.median(times[1:])


def cold_and_cached(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        command = (__file__, "--child", name)
        return [seconds_in_child(*command, GRADSMITH_CACHE_DIR=cache) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default=",".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(compile_time(args.child))
        return

    for statement in IMPORTS:
        print(f"{statement}: {import_seconds(statement, args.rounds):.3f} s")
    print(f"{'workload':9}{'cold s':>9}{'cached s':>10}{'sooner':>9}")
    cold = {}
    for name in args.workloads.split(","):
        rounds = [cold_and_cached(name) for _ in range(args.rounds)]
        cold[name], cached = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:9}{cold[name]:9.3f}{cached:10.3f}{cold[name] / cached:8.1f}x", flush=True)
    if {"gpt", "gpt48"} <= cold.keys():
        print(f"48 layers take {cold['gpt48'] / cold['gpt']:.1f}x as long to compile as 4")


if __name__ == "__main__":
    main()
