"""Cross entropies of integer labels.

They touch the logits only through `nn.log_softmax`, `nn.pick` and sums over the classes, which the
compiler can tile together with the linear layer before them.
"""

from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Expr, TensorType
from gradsmith.ir.dims import provably_equal
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops.attributes import integer, wrap_axis
from gradsmith.ops.nn.activations import log_softmax
from gradsmith.ops.nn.common import along, probability, reciprocal
from gradsmith.ops.nn.likelihood import (
    check_labels,
    class_axis,
    floored_log_prob,
    nll_loss,
    pick,
    read_labels,
)
from gradsmith.ops.primitives.arithmetic import as_dtype_of, not_equal, where
from gradsmith.ops.primitives.markers import check_index
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.training.loss.base import Loss, option
from gradsmith.training.loss.registry import register

_MASK_EPSILON = 1e-5  # keeps the mean of an empty mask finite


@register
class CrossEntropyLoss(Loss):
    """`-log_softmax(predictions)[target] * weights[target]`, with the classes on `axis`.

    Targets equal to `ignore_index` do not count, and the mean divides by the summed weights of the
    others. `label_smoothing` is the share of each target that is spread evenly over all classes.
    """

    def __init__(
        self,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        axis: int = 1,
        *,
        parallel_config: Any = None,
    ) -> None:
        super().__init__("cross_entropy_loss", 1, reduction, parallel_config=parallel_config)
        self.ignore_index: int = option("ignore_index", integer, ignore_index)
        self.label_smoothing: float = option("label_smoothing", probability, label_smoothing)
        self.axis: int = option("axis", integer, axis)

    def class_axis(self, predictions: Expr) -> int:
        return class_axis(self.axis, predictions)

    def _axis_and_weights(self, predictions: Expr, weights: Expr | None) -> tuple[int, Expr | None]:
        converted = None if weights is None else as_dtype_of(weights, predictions.dtype)
        return class_axis(self.axis, predictions), converted

    def unreduced(self, predictions: Expr, targets: Expr, weights: Expr | None = None) -> Expr:
        axis, weights = self._axis_and_weights(predictions, weights)
        labels = read_labels(predictions, targets, weights, self.ignore_index, axis)
        log_probs = log_softmax(predictions, axis)
        losses = labels.losses(log_probs, axis)
        if not self.label_smoothing:
            return losses
        if weights is not None:
            log_probs = log_probs * along(weights, axis, log_probs.ndim)
        share = reciprocal(predictions.shape[axis], losses.dtype) * self.label_smoothing
        spread = where(labels.counted, reduce_sum(log_probs, axis), 0)
        return losses * (1 - self.label_smoothing) - spread * share

    def count(self, losses: Expr, *args: Any) -> Expr:
        predictions, targets, weights = args
        axis, weights = self._axis_and_weights(predictions, weights)
        labels = read_labels(predictions, targets, weights, self.ignore_index, axis)
        return labels.total_weight(losses.dtype)

    def _expression(self, *args: Any) -> Expr:
        if self.label_smoothing:
            return super()._expression(*args)
        predictions, targets, weights = self._prepared(args)
        axis, weights = self._axis_and_weights(predictions, weights)
        log_probs = log_softmax(predictions, axis)
        return nll_loss(log_probs, targets, weights, self.reduction, self.ignore_index, axis)

    def target_types(self, *predictions: TensorType) -> dict[str, TensorType]:
        shape = predictions[0].shape
        axis = class_axis(self.axis, predictions[0])
        return {"targets": TensorType(shape[:axis] + shape[axis + 1 :], "int64")}


@register
class MaskedCrossEntropyLoss(Loss):
    """`sum(l * mask) / (sum(mask) + 1e-5)`, for `l = -log(softmax(x)[target] + prob_floor)`.

    The classes are on the last axis, and `mask` has a value for each target, in any shape. Targets
    whose mask is 0 are not read. The gradient is always that of a floor of 0.
    """

    def __init__(self, prob_floor: float = 0.0, *, parallel_config: Any = None) -> None:
        super().__init__("masked_cross_entropy_loss", 1, parallel_config=parallel_config)
        self.prob_floor: float = option("prob_floor", probability, prob_floor)

    def class_axis(self, predictions: Expr) -> int:
        return predictions.ndim - 1

    def unreduced(self, predictions: Expr, targets: Expr, mask: Expr) -> Expr:
        check_labels(predictions, targets, wrap_axis(-1, predictions.ndim))
        wanted, found = targets.tensor_type.size, mask.tensor_type.size
        if isinstance(wanted - found, int) and not provably_equal(wanted, found):
            raise ShapeError(f"the mask {mask.type} needs one value for each of {wanted} targets")
        mask = reshaped(as_dtype_of(mask, predictions.dtype), targets.shape)
        counted = not_equal(mask, 0)
        labels = check_index(where(counted, targets, 0), predictions.shape[-1], what="label")
        log_probs = pick(log_softmax(predictions), labels)
        if self.prob_floor:
            log_probs = floored_log_prob(log_probs, self.prob_floor)
        return where(counted, -log_probs, 0) * mask

    def count(self, losses: Expr, *args: Any) -> Expr:
        return reduce_sum(as_dtype_of(args[2], losses.dtype))

    def finish(self, numerator: Expr, count: Expr | None) -> Expr:
        return super().finish(numerator, None if count is None else count + _MASK_EPSILON)

    def target_types(self, *predictions: TensorType) -> dict[str, TensorType]:
        shape, dtype = predictions[0].shape[:-1], compute_dtype(predictions[0].dtype)
        return {"targets": TensorType(shape, "int64"), "mask": TensorType(shape, dtype)}
