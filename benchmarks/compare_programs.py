"""Time the step of each ordinary PyTorch program under gs.jit and its peers, side by side.

    python compare_programs.py [--programs sac,lstm] [--systems gradsmith,jax] [--rounds 3]

The method and the columns are those of compare.py, except that `first s` is the first two steps,
which have different lengths in some programs, tracing included. JAX runs only the programs of
jax_programs.py. A peer that needs over five minutes gets no figure.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from compare import reset_peak_memory, status_mb, summarize
from programs import PROGRAMS, Program, dense, descend
from systems import Run

SYSTEMS = ("torch", "torch.compile", "jax", "gradsmith")
IN_JAX = ("sac", "pinn", "ode", "lstm")
PATIENCE_S = 300


def instantiate(name: str) -> tuple[Program, list[tuple[torch.Tensor, ...]]]:
    torch.manual_seed(0)
    program = PROGRAMS[name]()
    return program, [program.batch(index) for index in range(8)]


def wrapper(system: str) -> Callable[[Any], Any]:
    if system == "gradsmith":
        import gradsmith as gs

        return gs.jit
    return torch.compile if system == "torch.compile" else lambda step: step


def with_torch(system: str, name: str) -> Run:
    program, batches = instantiate(name)
    compiled = wrapper(system)(program.step)

    def step(index: int) -> float:
        loss = compiled(*batches[index % len(batches)])[0].item()
        program.between()
        return loss

    return Run(step, program.model.state_dict)


def with_jax(name: str) -> Run:
    import jax
    import jax_programs

    program, tensors = instantiate(name)
    batches = [tuple(jax.numpy.array(t.numpy()) for t in batch) for batch in tensors]
    weights = {k: jax.numpy.array(v.numpy()) for k, v in program.model.state_dict().items()}
    update, state = jax_programs.PROGRAMS[name](weights)
    update = jax.jit(update, donate_argnums=(0, 1))

    def step(index: int) -> float:
        nonlocal weights, state
        weights, state, loss = update(weights, state, *batches[index % len(batches)])
        return float(loss)

    return Run(step, lambda: weights)


def warm_up(system: str) -> None:
    """One-time start-up counts against nobody."""
    if system == "jax":
        import jax

        jax.jit(jax.grad(lambda x: (x * x).sum()))(np.ones(3))
    model = dense(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    wrapper(system)(lambda x: descend(optimizer, model(x).sum()))(torch.ones(4, 3))


def distances_moved(run: Run, name: str) -> list[float]:
    now, start = run.weights(), instantiate(name)[0].model.named_parameters()
    matrices = {key: p.detach().numpy() for key, p in start if p.ndim > 1}
    return [float(np.linalg.norm(np.asarray(now[key]) - p)) for key, p in matrices.items()]


def measure(system: str, name: str, seconds: float) -> dict[str, Any]:
    warm_up(system)
    instantiate(name)  # the libraries that it imports count against nobody either
    reset_peak_memory()
    before = status_mb("VmRSS")
    run = (with_jax if system == "jax" else partial(with_torch, system))(name)
    start = time.perf_counter()
    losses = [run.step(0), run.step(1)]
    first = time.perf_counter() - start
    losses += [run.step(0), run.step(0)]
    moved = distances_moved(run, name)
    reset_peak_memory()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or (time.perf_counter() < deadline and len(times) < 20_000):
        start = time.perf_counter()
        run.step(len(times))
        times.append(time.perf_counter() - start)
    figures = {"step_ms": statistics.median(times) * 1e3, "held_mb": status_mb("VmHWM") - before}
    return figures | {"first_s": first, "losses": losses, "moved": moved}


def measure_in_child(system: str, name: str, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "GRADSMITH_CACHE_DIR": cache}
        command = [sys.executable, sys.argv[0], "--child", system, name, f"--seconds={seconds}"]
        try:
            done = subprocess.run(
                command, env=env, capture_output=True, text=True, check=False, timeout=PATIENCE_S
            )
        except subprocess.TimeoutExpired:
            return {"error": f"no result in {PATIENCE_S} s"}
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str, systems: list[str], rounds: int, seconds: float) -> dict[str, Any]:
    results: dict[str, list[Any]] = {s: [] for s in systems if s != "jax" or name in IN_JAX}
    for _ in range(rounds):
        for system, taken in results.items():
            if not any("error" in each for each in taken):
                taken.append(measure_in_child(system, name, seconds))
    if "error" in (reference := results["torch"][0]):
        sys.exit(f"the reference failed on {name}: {reference['error']}")
    rows = {system: summarize(taken, reference) for system, taken in results.items()}
    for system, row in rows.items():
        text = row.get("error") or "{step_ms:10.3f}{first_s:10.2f}{held_mb:10.0f}".format(**row)
        print(f"{name:13}{system:15}{text[:200]}", flush=True)
    times = {system: row["step_ms"] for system, row in rows.items() if "error" not in row}
    if ours := times.pop("gradsmith", None):
        best = min(times, key=times.__getitem__)
        print(f"{name:13}gradsmith is {times[best] / ours:.2f}x the speed of {best}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", default=",".join(PROGRAMS))
    parser.add_argument("--systems", default=",".join(SYSTEMS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(*args.child, args.seconds)))
        return
    systems = list(dict.fromkeys(["torch", *args.systems.split(",")]))
    print(f"{'program':13}{'system':15}{'step ms':>10}{'first s':>10}{'held MB':>10}")
    table = [compare(name, systems, args.rounds, args.seconds) for name in args.programs.split(",")]
    sys.exit(any("error" in rows.get("gradsmith", {}) for rows in table))


if __name__ == "__main__":
    main()
