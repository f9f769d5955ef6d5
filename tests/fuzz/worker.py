"""The child process that checks programs. A spawned child cannot import a package's __main__."""

import faulthandler
import random
import traceback

from tests.fuzz.checking import TARGETS, check, function_of
from tests.fuzz.graphs import sample


def work(seeds, options, pipe):
    faulthandler.enable()
    for seed in seeds:
        targets = options.target or list(TARGETS)
        try:
            program = sample(random.Random(seed))
            if options.show:
                print(function_of(program).script(), program.routine.layout, sep="\n")
                print("the last results are written to", list(program.routine.writes), flush=True)
            pipe.send(check(program, [targets[seed % len(targets)]] if options.rotate else targets))
        except Exception:
            pipe.send(traceback.format_exc(limit=None if options.show else -1).strip())
