"""Loss, accuracy and the user's own metrics over a data set."""

import math
from collections.abc import Mapping

from gradsmith.errors import InvalidValueError
from gradsmith.training.data.batches import Batches
from gradsmith.training.data.shards import compared, gathered
from gradsmith.training.engine.engine import Engine
from gradsmith.training.fit.metrics import Metric, Scorer
from gradsmith.training.step.inference import zero_totals
from gradsmith.training.step.routines import TOTALS


def evaluate(
    engine: Engine, data: Batches, metrics: Mapping[str, Metric | None]
) -> dict[str, float]:
    """The loss as one large batch has it, the accuracy where there is one, and `metrics`."""
    engine.require_weights()
    totals, loss, seen = zero_totals(engine.evaluate), math.nan, 0
    users = {name: metric for name, metric in metrics.items() if metric is not None}
    step, params = engine.step, engine.step.train.arguments
    predict, targets = step.predict, step.targets
    if users and step.unlabelled:
        predict, targets = engine.infer_unlabelled.given, step.unlabelled.labels
    scorer = Scorer(predict, targets, users)
    for rows, batch in compared(engine, data.batches()):
        if not rows:
            continue
        values = engine.own_rows(batch)
        totals, loss = engine.evaluate(engine.memory, *values, totals)
        seen += rows
        if users:
            infer = engine.infer_unlabelled if step.unlabelled else engine.infer
            result = infer(engine.memory, *(values[params.index(x)] for x in predict.arguments))
            own = result if isinstance(result, tuple) else (result,)
            truth = [batch[params.index(x)] for x in targets]
            scorer.add(gathered(engine, own, scorer.axes), truth)
    if not seen:
        raise InvalidValueError("the data set has no rows")
    results = {"loss": float(loss)}
    correct, judged = (float(totals[TOTALS.index(name)]) for name in ("correct", "judged"))
    if judged:
        results["accuracy"] = correct / judged
    elif len(users) < len(metrics):
        raise InvalidValueError(
            "there is no accuracy: the loss has no class labels, or all of them are ignored",
            hint="give metrics a function of (predictions, targets)",
        )
    return results | scorer.results()
