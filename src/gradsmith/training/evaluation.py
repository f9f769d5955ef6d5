"""Loss, accuracy and the user's own metrics over a data set."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.training.batches import Batches
from gradsmith.training.engine import Engine
from gradsmith.training.step import TOTALS

# Given a batch's predictions and targets, its mean over the rows.
Metric: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = str | Metric | Iterable[str | Metric] | Mapping[str, Metric] | None


def as_metrics(given: Metrics) -> dict[str, Metric | None]:
    """The metrics by name. None stands for the one that is built in."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        items: Any = given if several else [] if given is None else [given]
        pairs = [(getattr(each, "__name__", str(each)), each) for each in items]
    metrics: dict[str, Metric | None] = {}
    for name, metric in pairs:
        if not callable(metric) and (name, metric) != ("accuracy", "accuracy"):
            raise InvalidTypeError(
                f'a metric is "accuracy" or a function of (predictions, targets), not {metric!r}'
            )
        if name in metrics or name in ("loss", "lr") or not isinstance(name, str):
            raise InvalidValueError(f"the metric {name!r} needs another name", hint="use a dict")
        metrics[name] = metric if callable(metric) else None
    return metrics


def evaluate(
    engine: Engine, data: Batches, metrics: Mapping[str, Metric | None]
) -> dict[str, float]:
    """The loss as one large batch has it, the accuracy where there is one, and `metrics`."""
    engine.require_weights()
    totals, loss, seen = np.zeros(len(TOTALS)), math.nan, 0
    functions = {name: metric for name, metric in metrics.items() if metric}
    sums = dict.fromkeys(functions, 0.0)
    input_num = len(engine.step.inputs)
    own_seen = 0
    for rows, batch in data.batches():
        if not rows:
            continue
        values = engine.own_rows(batch)
        totals, loss = engine.evaluate(engine.memory, *values, totals)
        seen += rows
        if functions:
            predictions = engine.predict(engine.memory, *values[:input_num])
            targets = [np.asarray(value) for value in values[input_num:]]
            own = rows if values is batch else next(len(x) for x in values if np.ndim(x))
            own_seen += own
            for name, function in functions.items() if own else ():
                sums[name] += float(function(predictions, *targets)) * own
    if not seen:
        raise InvalidValueError("the data set has no rows")
    results = {"loss": float(loss)}
    correct, judged = (float(totals[TOTALS.index(name)]) for name in ("correct", "judged"))
    if judged:
        results["accuracy"] = correct / judged
    elif None in metrics.values():
        raise InvalidValueError(
            "there is no accuracy: the loss has no class labels, or all of them are ignored",
            hint="give metrics a function of (predictions, targets)",
        )
    parts = engine.from_every_rank("pool metrics", (own_seen, sums))
    seen = sum(rows for rows, _ in parts)
    return results | {name: sum(each[name] for _, each in parts) / seen for name in sums}
