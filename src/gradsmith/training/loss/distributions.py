"""Losses whose targets are probabilities."""

from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Constant, Expr, const
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import flag, integer, optional
from gradsmith.ops.nn.activations import log_sigmoid, log_softmax
from gradsmith.ops.nn.likelihood import weighted_log
from gradsmith.ops.primitives.arithmetic import as_dtype_of, equal, where
from gradsmith.ops.primitives.functions import exp, log
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.creation import scalar
from gradsmith.ops.tensor.statistics import argmax
from gradsmith.passes.patterns.final_activation import before_sigmoid
from gradsmith.training.loss.base import Loss, fitted, option
from gradsmith.training.loss.labels import CrossEntropyLoss
from gradsmith.training.loss.registry import register


def _distribution(targets: Expr, predictions: Expr) -> Expr:
    """`targets` in the dtype of `predictions`. Broadcasting would hide labels given by mistake."""
    if not same_shape(targets.shape, predictions.shape):
        raise ShapeError(
            f"the targets {targets.shape} must have the predictions' shape, {predictions.shape}",
            hint="for integer labels use CrossEntropyLoss",
        )
    return as_dtype_of(targets, predictions.dtype)


@register
class CategoricalCrossEntropyLoss(Loss):
    """Relax's loss on one-hot targets: `-log_softmax(predictions) * targets * weights`.

    Its mean is over every element, not over rows. With `ignore_index >= 0` it is instead the
    `CrossEntropyLoss` of `argmax(targets, 1)`.
    """

    def __init__(
        self, reduction: str = "mean", ignore_index: int = -100, *, parallel_config: Any = None
    ) -> None:
        super().__init__(
            "categorical_cross_entropy_loss", 1, reduction, parallel_config=parallel_config
        )
        self.ignore_index: int = option("ignore_index", integer, ignore_index)

    def _on_labels(self) -> CrossEntropyLoss:
        return CrossEntropyLoss(self.reduction, self.ignore_index)

    def class_axis(self, predictions: Expr) -> int:
        if self.ignore_index >= 0:
            return self._on_labels().class_axis(predictions)
        return predictions.ndim - 1

    def unreduced(self, predictions: Expr, targets: Expr, weights: Expr | None = None) -> Expr:
        probabilities = _distribution(targets, predictions)
        if self.ignore_index >= 0:
            return self._on_labels().unreduced(predictions, argmax(targets, 1), weights)
        if weights is not None:
            probabilities = probabilities * fitted("weights", weights, predictions)
        return -weighted_log(log_softmax(predictions), probabilities)

    def count(self, losses: Expr, *args: Any) -> Expr:
        if self.ignore_index < 0:
            return super().count(losses)
        predictions, targets, weights = args
        return self._on_labels().count(losses, predictions, argmax(targets, 1), weights)


@register
class SoftTargetCrossEntropy(Loss):
    """The mean over rows of `-sum(targets * log_softmax(predictions))`, along the last axis."""

    def __init__(self, *, parallel_config: Any = None) -> None:
        super().__init__("soft_target_cross_entropy", 1, parallel_config=parallel_config)

    def class_axis(self, predictions: Expr) -> int:
        return predictions.ndim - 1

    def unreduced(self, predictions: Expr, targets: Expr) -> Expr:
        probabilities = _distribution(targets, predictions)
        return -reduce_sum(weighted_log(log_softmax(predictions), probabilities), -1)


@register
class BCEWithLogitsLoss(Loss):
    """`-weight * (pos_weight * t * log(sigmoid(x)) + (1 - t) * log(sigmoid(-x)))`.

    `weight` and `pos_weight` are constant numbers or arrays that broadcast to the logits.
    """

    def __init__(
        self,
        reduction: str = "mean",
        weight: Any = None,
        pos_weight: Any = None,
        *,
        parallel_config: Any = None,
    ) -> None:
        super().__init__("bce_with_logits_loss", 1, reduction, parallel_config=parallel_config)
        factors = optional(lambda value, _: const(value, "float64"))
        self.weight: Constant | None = option("weight", factors, weight)
        self.pos_weight: Constant | None = option("pos_weight", factors, pos_weight)

    def _logits(self, predictions: Expr) -> Expr:
        return before_sigmoid(predictions)

    def unreduced(self, predictions: Expr, targets: Expr) -> Expr:
        def scaled(x: Expr, name: str, factors: Constant | None) -> Expr:
            if factors is None:
                return x
            return x * fitted(f"the values of {name}", const(factors.data, x.dtype), x)

        targets = _distribution(targets, predictions)
        hits = weighted_log(
            log_sigmoid(predictions), scaled(targets, "pos_weight", self.pos_weight)
        )
        misses = weighted_log(log_sigmoid(-predictions), 1 - targets)
        return scaled(-(hits + misses), "weight", self.weight)


@register
class KLDivLoss(Loss):
    """`targets * (log(targets) - predictions)`, where the predictions are log-probabilities.

    With `log_target` the targets are too. "mean" divides by the number of elements, as in PyTorch;
    the divergence itself is "batchmean", which divides by the number of rows.
    """

    reductions = (*Loss.reductions, "batchmean")

    def __init__(
        self, reduction: str = "mean", log_target: bool = False, *, parallel_config: Any = None
    ) -> None:
        super().__init__("kl_div_loss", 1, reduction, parallel_config=parallel_config)
        self.log_target: bool = option("log_target", flag, log_target)

    def unreduced(self, predictions: Expr, targets: Expr) -> Expr:
        targets = _distribution(targets, predictions)
        if self.log_target:
            probabilities = exp(targets)
            return where(equal(probabilities, 0), 0, targets - predictions) * probabilities
        return weighted_log(log(where(equal(targets, 0), 1, targets)) - predictions, targets)

    def count(self, losses: Expr, *args: Any) -> Expr:
        if self.reduction == "batchmean" and losses.ndim:
            return scalar(losses.shape[0], losses.dtype)
        return super().count(losses)
