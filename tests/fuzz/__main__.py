"""Check many random programs: `python -m tests.fuzz --programs 20000 --seed 0`.

Programs run in a child process, so that a crash or a hang costs one of them and names its seed.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter

from tests.fuzz.checking import TARGETS
from tests.fuzz.worker import work

PATIENCE = 120  # seconds for one program


def _outcomes(seeds, options):
    """For each seed, the tally of its elements or the text of its fault."""
    while seeds:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("spawn" if os.name == "nt" else "fork").Process(
            target=work, args=(seeds, options, theirs), daemon=True
        )
        child.start()
        theirs.close()
        alive = True
        while seeds and alive:
            try:
                alive = ours.poll(PATIENCE)
                outcome = ours.recv() if alive else f"no answer in {PATIENCE} s"
            except (EOFError, BrokenPipeError):
                child.join()
                alive, outcome = False, f"crashed with exit code {child.exitcode}"
            yield seeds[0], outcome
            seeds = seeds[1:]
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--target", action="append", choices=TARGETS, help="by default, all")
    parser.add_argument("--rotate", action="store_true", help="one target a program, in turn")
    parser.add_argument("--show", action="store_true", help="print each program")
    options = parser.parse_args()
    tally, faults = Counter(), 0
    seeds = range(options.seed, options.seed + options.programs)
    for done, (seed, outcome) in enumerate(_outcomes(seeds, options), 1):
        if isinstance(outcome, str):
            faults += 1
            print(f"seed {seed}: {outcome}", flush=True)
        else:
            tally += outcome
        if done % 100 == 0 or done == len(seeds):
            exact, close = (tally[key] / max(tally["all"], 1) for key in ("exact", "close"))
            print(
                f"{done} programs, {faults} faults; of {tally['all']:,} elements, "
                f"{exact:.0%} had to be exact and {close:.0%} within 2%",
                flush=True,
            )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
