"""Negative log likelihoods of labels and of dense targets."""

import math
from typing import Annotated, Any, NamedTuple

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Expr, TensorType
from gradsmith.ir.dims import dim_max
from gradsmith.ir.dtypes import is_integer
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Axis, Int, Operand, Real, integer, one_of, wrap_axis
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import along, floating, reciprocal
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import (
    absolute,
    as_dtype_of,
    equal,
    isinf,
    maximum,
    not_equal,
    where,
)
from gradsmith.ops.primitives.functions import exp, log, log1p
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.markers import check_index
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.primitives.views import iota
from gradsmith.ops.tensor.shapes import reshaped

REDUCTIONS = ("mean", "sum", "none")


def class_axis(value: Any, x: Expr | TensorType) -> int:
    """An axis of `x`, where the usual 1 also names the only axis of a single example."""
    return 0 if x.ndim == 1 and integer(value) == 1 else wrap_axis(value, x.ndim)


def check_labels(x: Expr, labels: Expr, axis: int) -> None:
    if not is_integer(labels.dtype):
        raise InvalidTypeError(f"the labels must be integers, not {labels.type}")
    wanted = x.shape[:axis] + x.shape[axis + 1 :]
    if not same_shape(labels.shape, wanted):
        raise ShapeError(
            f"{x.type} with classes on axis {axis} needs labels of shape {wanted}, "
            f"not {labels.shape}"
        )


@composite("nn.pick")
def pick(x: Operand, labels: Operand, axis: Axis = -1) -> Expr:
    """`x[..., label, ...]` along `axis`, for labels that have been through `check_index`."""
    check_labels(x, labels, axis)
    indices = [along(iota(size), place, labels.ndim) for place, size in enumerate(labels.shape)]
    return gather(x, [*indices[:axis], labels, *indices[axis:]])


@pick.gradient
def _pick_gradient(dy: Expr, y: Expr, x: Expr, labels: Expr, axis: int) -> Gradients:
    # A comparison fuses into whatever uses it, where a scatter would be stored.
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    classes = along(iota(x.shape[axis]), axis, x.ndim)
    hits = equal(classes, reshaped(as_dtype_of(labels, "int64"), shape))
    return where(hits, reshaped(dy, shape), 0), None


class Labels(NamedTuple):
    """Integer targets, of which some may not count."""

    classes: Expr  # checked, and 0 where a target does not count
    counted: Expr
    weights: Expr | None  # of each target's class

    def losses(self, log_probs: Expr, axis: int) -> Expr:
        losses = where(self.counted, -pick(log_probs, self.classes, axis), 0)
        return losses if self.weights is None else losses * self.weights

    def total_weight(self, dtype: str) -> Expr:
        if self.weights is None:
            return reduce_sum(self.counted.astype("int64")).astype(dtype)
        return reduce_sum(self.weights)


def read_labels(
    x: Expr, targets: Expr, weights: Expr | None, ignore_index: int, axis: int
) -> Labels:
    """The labels `targets` of the classes on `axis` of `x`."""
    floating(x, weights)
    check_labels(x, targets, axis)
    targets = as_dtype_of(targets, "int64")
    counted = not_equal(targets, ignore_index)
    classes = check_index(where(counted, targets, 0), x.shape[axis], what="label")
    if weights is None:
        return Labels(classes, counted, None)
    if not same_shape(weights.shape, (x.shape[axis],)):
        raise ShapeError(f"{x.shape[axis]} classes need one weight each, not {weights.type}")
    return Labels(classes, counted, where(counted, gather(weights, [classes]), 0))


def mean_of(total: Expr, count: Expr) -> Expr:
    """`total / count`, or 0 with no gradient if nothing was counted."""
    empty = equal(count, 0)
    return total * where(empty, 0, 1 / where(empty, 1, count))


def weighted_log(log_probs: Expr, probabilities: Expr) -> Expr:
    """The product, in which an impossible class that is not asked for counts as 0."""
    return where(equal(probabilities, 0) & isinf(log_probs), 0, log_probs) * probabilities


@composite("nn.nll_loss", widen=True)
def nll_loss(
    predictions: Operand,
    targets: Operand,
    weights: Operand | None = None,
    reduction: Annotated[str, one_of(*REDUCTIONS)] = "mean",
    ignore_index: Int = -100,
    axis: Annotated[int, class_axis] = 1,
) -> Expr:
    """`-predictions[target] * weights[target]`, for log-probabilities with classes on `axis`.

    Targets equal to `ignore_index` do not count. The mean divides by the summed weights of the
    others, and is 0 if there are none.
    """
    labels = read_labels(predictions, targets, weights, ignore_index, axis)
    losses = labels.losses(predictions, axis)
    if reduction == "none":
        return losses
    total = reduce_sum(losses)
    return total if reduction == "sum" else mean_of(total, labels.total_weight(total.dtype))


@composite("nn.floored_log_prob", widen=True)
def floored_log_prob(log_probs: Operand, floor: Real) -> Expr:
    """`log(exp(log_probs) + floor)`. The gradient ignores the floor, so that bad rows learn."""
    floating(log_probs)
    if not 0 < floor < math.inf:
        raise InvalidValueError(f"the floor must be positive, not {floor}")
    least = math.log(floor)
    return maximum(log_probs, least) + log1p(exp(-absolute(log_probs - least)))


@floored_log_prob.gradient
def _floored_gradient(dy: Expr, y: Expr, log_probs: Expr, floor: float) -> Gradients:
    return (dy,)


def _check_dense(x: Expr, y: Expr) -> None:
    floating(x, y)
    if x.ndim != 2 or not same_shape(x.shape, y.shape):
        raise ShapeError(f"takes two tensors of one rank-2 shape, not {x.shape} and {y.shape}")


@composite("nn.cross_entropy", widen=True)
def cross_entropy(predictions: Operand, labels: Operand) -> Expr:
    """`-sum(log(predictions) * labels) / rows`, on probabilities."""
    _check_dense(predictions, labels)
    unasked = equal(predictions, 0) & equal(labels, 0)
    return cross_entropy_with_logits(log(where(unasked, 1, predictions)), labels)


@composite("nn.cross_entropy_with_logits", widen=True)
def cross_entropy_with_logits(predictions: Operand, labels: Operand) -> Expr:
    """`-sum(predictions * labels) / rows`, on log-probabilities, not logits, despite its name.

    The name is Relax's. Apply `nn.log_softmax` to logits first.
    """
    _check_dense(predictions, labels)
    share = reciprocal(dim_max(predictions.shape[0], 1), predictions.dtype)
    return -reduce_sum(weighted_log(predictions, labels)) * share
