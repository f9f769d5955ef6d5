"""A training step as plain data: the arrays that persist, and the graphs that use them.

Everything that a step needs is a `StateVar`, hyperparameters and counters included, so the graphs
run the same under a trainer and where there is no Python.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradsmith.ir import TensorType, Var
from gradsmith.ir.routine import Role, Routine, StateVar

PARAMETERS = (Role.PARAMETER, Role.FROZEN)
WEIGHTS = (*PARAMETERS, Role.STATE)

# Weights keep their own names, and every other entry's starts with PREFIX.
PREFIX = "gradsmith/"
OPTIMIZER = PREFIX + "optimizer/"
HYPER = PREFIX + "hyper/"
ACCUMULATED = PREFIX + "accumulated/"
SUMS = ACCUMULATED + "gradient/"
MASTER = PREFIX + "master/"
STEP = OPTIMIZER + "step"
LR = HYPER + "lr"
SEED = PREFIX + "seed"
CALLS = PREFIX + "calls"
PREDICTIONS = PREFIX + "predictions"  # the calls of predict, in a model that draws noise in them
PENDING = ACCUMULATED + "calls"
COUNT = ACCUMULATED + "count"
INTEGER = TensorType((), "int64")  # of the seed and the counts of calls


class Step(NamedTuple):
    """What a trainer is made of.

    train(inputs..., targets...) gives the loss, and takes a step or accumulates toward one.
    predict(inputs...) gives the predictions, or the only one. It may write entries.
    infer(inputs...) gives them too, but changes nothing. It is built only when it is wanted.
    evaluate(inputs..., targets..., totals) adds a batch to a float64 vector that starts with
        TOTALS, and gives the new totals and the loss over all that they hold. It is built likewise.
    flush() takes a step on the calls accumulated so far, of which there must be some.
    reporting is `train`, but gives the loss, the predictions and the norm of the gradients.
    """

    optimizer: str
    entries: tuple[StateVar, ...]
    train: Routine
    predict: Routine
    infer: Callable[[], Routine]
    evaluate: Callable[[], Routine]
    flush: Routine | None = None
    precision: str = "float32"  # of `train`
    reporting: Routine | None = None
    unlabelled: Any = None  # an `Unlabelled`, where the backbone judges its own predictions

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.predict.arguments

    @property
    def targets(self) -> tuple[Var, ...]:
        return self.train.arguments[len(self.inputs) :]


TOTALS = ("numerator", "count", "correct", "judged")
