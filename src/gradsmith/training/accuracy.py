"""Counting right answers, for the losses whose targets say what the right answer is."""

from gradsmith.ir import Expr, const
from gradsmith.ir.dtypes import is_float, is_integer
from gradsmith.ir.types import same_shape
from gradsmith.ops import op
from gradsmith.training import loss as losses
from gradsmith.training.objective import Objective


def count_correct(objective: Objective, predictions: Expr) -> list[Expr]:
    """The number of targets that `predictions` get right, and the number that count at all."""
    verdicts = _verdicts(objective, predictions) if objective.targets else None
    if verdicts is None:
        return [const(0), const(0)]
    right, counted = verdicts
    counted = op.broadcast_to(counted, right.shape)
    return [op.sum(each.astype("int64")) for each in (right & counted, counted)]


def _verdicts(objective: Objective, predictions: Expr) -> tuple[Expr, Expr] | None:
    """Whether each answer is right, and whether it counts."""
    loss, labels = objective.loss, objective.targets[0]
    if isinstance(loss, losses.BCEWithLogitsLoss):
        return op.equal(predictions > 0, labels.astype("float32") > 0.5), const(True)
    if not predictions.ndim or not is_float(predictions.dtype):
        return None
    if isinstance(loss, losses.CategoricalCrossEntropyLoss | losses.SoftTargetCrossEntropy):
        classes = op.argmax(labels.astype("float32"), -1)
        counted = op.not_equal(classes, getattr(loss, "ignore_index", -1))
        return op.equal(op.argmax(predictions, -1), classes), counted
    axis = getattr(loss, "axis", -1) % predictions.ndim
    rows = predictions.shape[:axis] + predictions.shape[axis + 1 :]
    if not is_integer(labels.dtype) or not same_shape(labels.shape, rows):
        return None
    classes = labels.astype("int64")
    if isinstance(loss, losses.MaskedCrossEntropyLoss):
        mask = objective.targets[1].astype("float64")
        counted = op.reshape(op.not_equal(mask, 0), rows)
    else:
        counted = (classes >= 0) & op.not_equal(classes, getattr(loss, "ignore_index", -1))
    return op.equal(op.argmax(predictions, axis), classes), counted
