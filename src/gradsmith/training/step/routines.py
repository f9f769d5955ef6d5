"""A training step as plain data: the arrays that persist, and the graphs that use them.

Everything that a step needs is an `Entry`, hyperparameters and counters included, so the graphs
run the same under a trainer and where there is no Python.
"""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

from gradsmith.ir import Expr, Graph, TensorType, Var
from gradsmith.ops.strided import StridedView


class Role(StrEnum):
    PARAMETER = "parameter"
    FROZEN = "frozen"
    STATE = "state"
    OPTIMIZER = "optimizer"
    ACCUMULATOR = "accumulator"
    HYPERPARAMETER = "hyperparameter"
    RANDOM = "random"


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


class Entry(NamedTuple):
    """An array that persists between calls. It is laid out as the entry `like` is."""

    name: str
    type: TensorType
    role: Role
    start: float = 0  # the value of every element at first; weights bring their own
    like: str | None = None
    aliases: tuple[str, ...] = ()
    views: tuple[StridedView, ...] = ()  # the weights that are read out of this one
    copy_of: str | None = None  # as in Weight, and so is the next
    is_mask: bool = False
    spared: tuple[str, ...] = ()  # the entries that a parameter would have if it had a gradient
    unused: bool = False  # true of the count where the loss is no plain mean


class Routine(NamedTuple):
    """A graph that `reads` and `writes` entries. Its other parameters are its arguments."""

    graph: Graph
    reads: Mapping[Var, str]
    writes: Mapping[str, Expr]

    @property
    def arguments(self) -> tuple[Var, ...]:
        return tuple(param for param in self.graph.params if param not in self.reads)


class Step(NamedTuple):
    """What a trainer is made of.

    train(inputs..., targets...) gives the loss, and takes a step or accumulates toward one.
    predict(inputs...) gives the predictions, or the only one. It may write entries.
    infer(inputs...) gives them too, but changes nothing. It is built only when it is wanted.
    evaluate(inputs..., targets..., totals) adds a batch to a float64 vector that starts with
        TOTALS, and gives the new totals and the loss over all that they hold. It is built likewise.
    flush() takes a step on the calls accumulated so far, of which there must be some.
    """

    optimizer: str
    entries: tuple[Entry, ...]
    train: Routine
    predict: Routine
    infer: Callable[[], Routine]
    evaluate: Callable[[], Routine]
    flush: Routine | None = None

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.predict.arguments

    @property
    def targets(self) -> tuple[Var, ...]:
        return self.train.arguments[len(self.inputs) :]


TOTALS = ("numerator", "count", "correct", "judged")
