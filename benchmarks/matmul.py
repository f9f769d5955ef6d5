"""Matmul alone against NumPy's, in all four transpose forms, on one thread and on all.

    python benchmarks/matmul.py [--sizes 256,512,1024,2048] [--rounds 20]

The two alternate in bursts, and both allocate their result. A cell gives our best GFLOP/s, then our
speed as a share of NumPy's: the median over the rounds, and best time against best time.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import gradsmith as gs

FORMS = {"NN": (False, False), "NT": (False, True), "TN": (True, False), "TT": (True, True)}


def compiled(size: int, form: str) -> Callable[..., np.ndarray]:
    params = [gs.Var(name, gs.TensorType((size, size))) for name in "ab"]
    a, b = (gs.op.permute_dims(x) if t else x for x, t in zip(params, FORMS[form], strict=True))
    return gs.VirtualMachine(gs.compile(gs.Function(params, a @ b)))["main"]


def best_time(call: Callable[[], object], pause: float) -> float:
    time.sleep(pause)  # until the other library's threads have stopped spinning
    times, deadline = [], time.perf_counter() + 0.03
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", default="256,512,1024,2048")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    print(f"threads  size  {''.join(f'{form:>8} usual  best' for form in FORMS)}")
    for threads in sorted({1, os.cpu_count() or 1}):
        gs.set_num_threads(threads)
        pauses = (0.13, 0.002) if threads > 1 else (0, 0)
        for size in map(int, args.sizes.split(",")):
            arrays = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
            cells = []
            for form, flips in FORMS.items():
                views = [x.T if flip else x for x, flip in zip(arrays, flips, strict=True)]
                calls = [partial(compiled(size, form), *arrays), partial(np.matmul, *views)]
                np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-3)
                with threadpool_limits(threads):
                    rounds = [list(map(best_time, calls, pauses)) for _ in range(args.rounds)]
                ours, theirs = np.min(rounds, axis=0)
                usual = np.median([numpy / own for own, numpy in rounds])
                cells.append(f"{2e-9 * size**3 / ours:8.1f}{usual:6.0%}{theirs / ours:6.0%}")
            print(f"{threads:7}{size:6}  {''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
