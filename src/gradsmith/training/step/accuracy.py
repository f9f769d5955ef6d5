"""Counting right answers, for the losses whose targets say what the right answer is."""

from gradsmith.ir import Call, Expr, const, postorder
from gradsmith.ir.dtypes import is_float, is_integer
from gradsmith.ir.types import same_shape
from gradsmith.ops import op
from gradsmith.training import loss as losses
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.objective import Objective

_ON_CLASSES = (op.nn.nll_loss, op.nn.pick, op.nn.log_softmax, op.nn.softmax)


def count_correct(objective: Objective, backbone: Backbone) -> list[Expr]:
    """The number of targets that the backbone gets right, and the number that count at all."""
    verdicts = _verdicts(objective, backbone) if objective.targets else None
    if verdicts is None:
        return [const(0), const(0)]
    right, counted = verdicts
    counted = op.broadcast_to(counted, right.shape)
    return [op.sum(each.astype("int64")) for each in (right & counted, counted)]


def _verdicts(objective: Objective, backbone: Backbone) -> tuple[Expr, Expr] | None:
    """Whether each answer is right, and whether it counts."""
    loss, labels = objective.loss, objective.targets[0]
    scores = objective.arguments(backbone.predictions)[0]
    if isinstance(loss, losses.BCEWithLogitsLoss):
        return op.equal(scores > 0, labels.astype("float32") > 0.5), const(True)
    if not scores.ndim or not is_float(scores.dtype):
        return None
    axis = loss.class_axis(scores) if isinstance(loss, losses.Loss) else None
    ignored = getattr(loss, "ignore_index", -1)
    if axis is not None and same_shape(labels.shape, scores.shape):
        classes = op.argmax(labels.astype("float32"), axis)
        return op.equal(op.argmax(scores, axis), classes), op.not_equal(classes, ignored)
    if not is_integer(labels.dtype):
        return None
    if axis is None:
        axis, ignored = _read_classes(objective, backbone, ignored)
    if axis is None or not _fits(labels, scores, axis):
        return None
    classes = labels.astype("int64")
    if isinstance(loss, losses.MaskedCrossEntropyLoss):
        mask = objective.targets[1].astype("float64")
        counted = op.reshape(op.not_equal(mask, 0), labels.shape)
    else:
        counted = (classes >= 0) & op.not_equal(classes, ignored)
    return op.equal(op.argmax(scores, axis), classes), counted


def _fits(labels: Expr, scores: Expr, axis: int) -> bool:
    return same_shape(labels.shape, scores.shape[:axis] + scores.shape[axis + 1 :])


def _read_classes(objective: Objective, backbone: Backbone, ignored: int) -> tuple[int | None, int]:
    """The class axis and the ignored label of the user's own loss, from its ops or its shapes."""
    scores, labels = backbone.predictions[0], objective.targets[0]
    nodes = postorder([objective.value(backbone.predictions)], stop=set(backbone.predictions))
    axes_of = {scores: tuple(range(scores.ndim))}  # the axes of `scores` that a node's axes are
    axes = []
    for call in (node for node in nodes if isinstance(node, Call)):
        if call.op is op.nn.nll_loss:
            ignored = call.attrs.ignore_index
        if (source := next((x for x in call.args if x in axes_of), None)) is None:
            continue
        if call.op in _ON_CLASSES:
            axes.append(axes_of[source][call.attrs.axis])
        if call.op is op.permute_dims:
            axes_of[call] = tuple(axes_of[source][axis] for axis in call.attrs.axes)
        elif getattr(call.type, "shape", None) == source.shape:
            axes_of[call] = axes_of[source]
    axes += [getattr(objective.loss, "axis", -1) % scores.ndim, *range(1, scores.ndim)]
    return next((axis for axis in axes if _fits(labels, scores, axis)), None), ignored
