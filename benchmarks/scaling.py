"""How a step scales with threads and with the batch, and its share of the processor's FMA peak.

    python benchmarks/scaling.py [--workloads mlp,cnn,gpt,lm_head] [--rounds 15]

The peak is that of the micro-kernel's own instructions, in registers, on every thread at once.
Settings alternate, and the median of the rounds' ratios counts.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import numpy as np
from systems import for_gradsmith
from workloads import WORKLOADS

import gradsmith as gs
from gradsmith.runtime.platform.resources import available_cpus
from gradsmith.runtime.probes import fma_peak
from gradsmith.target import host_target


def step_time(trainer: gs.Trainer, batch: Sequence[np.ndarray], threads: int) -> float:
    gs.set_num_threads(threads)
    times, deadline = [], time.perf_counter() + 0.4
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        trainer.update(*batch)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", default="mlp,cnn,gpt,lm_head")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    cores = available_cpus()
    peak = fma_peak(host_target(), cores) / 1e9
    alone = fma_peak(host_target(), 1) / 1e9
    print(f"FMA peak: {alone:.0f} GFLOP/s on one thread, {peak:.0f} on {cores}")
    print(f"{'workload':9}{'of peak':>9}{f'{cores} threads':>12}{'10x batch':>12}")
    for name in args.workloads.split(","):
        create, (batch, *_) = for_gradsmith(WORKLOADS[name])
        trainer = create()
        larger = [np.concatenate([each] * 10) for each in batch]
        settings = [(batch, cores), (batch, 1), (larger, cores)]
        rounds = [[step_time(trainer, *each) for each in settings] for _ in range(args.rounds)]
        times = np.array(rounds)
        usual, (_, alone, tenfold) = np.median(times[:, 0]), np.median(times / times[:, :1], axis=0)
        kernels = trainer.profile(*batch, repeat=1).kernels
        flops = sum(each.flops for each in kernels if each.name not in ("map", "reduce"))
        share = 1e-9 * flops / usual / peak
        print(f"{name:9}{share:9.0%}{alone:11.2f}x{tenfold:11.2f}x", flush=True)
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(1)
    print(f"CPU used in an idle second: {1e3 * (time.process_time() - start):.1f} ms")


if __name__ == "__main__":
    main()
