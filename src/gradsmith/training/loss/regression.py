"""Losses on real-valued targets."""

import math
from typing import Any

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Expr, TensorType
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import flag, real
from gradsmith.ops.nn.activations import relu
from gradsmith.ops.nn.normalization import normalize
from gradsmith.ops.primitives.arithmetic import absolute, as_dtype_of, where
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.statistics import mean
from gradsmith.training.loss.base import Loss, fitted, option
from gradsmith.training.loss.registry import register

_PIXEL_EPSILON = 1e-6  # added to a patch's variance, as in masked autoencoders


def _positive(value: Any, _: Any = None) -> float:
    if not 0 < real(value) < math.inf:
        raise InvalidValueError(f"expected a positive number, not {value}")
    return float(value)


@register
class L1Loss(Loss):
    """`|predictions - targets| * weights`, in the dtype of the predictions."""

    def __init__(self, reduction: str = "mean", *, parallel_config: Any = None) -> None:
        super().__init__("l1_loss", 1, reduction, parallel_config=parallel_config)

    def unreduced(self, predictions: Expr, targets: Expr, weights: Expr | None = None) -> Expr:
        errors = absolute(predictions - fitted("targets", targets, predictions))
        return errors if weights is None else errors * fitted("weights", weights, predictions)

    def _expression(self, *args: Any) -> Expr:
        loss = self._with_reduction(self.unreduced(*self._prepared(args)))
        return as_dtype_of(loss, args[0].dtype)


@register
class MSELoss(Loss):
    """`(predictions - targets) ** 2`."""

    def __init__(self, reduction: str = "mean", *, parallel_config: Any = None) -> None:
        super().__init__("mse_loss", 1, reduction, parallel_config=parallel_config)

    def unreduced(self, predictions: Expr, targets: Expr) -> Expr:
        errors = predictions - fitted("targets", targets, predictions)
        return errors * errors

    def _expression(self, *args: Any) -> Expr:
        return self._with_reduction(self.unreduced(*self._prepared(args)))


@register
class HuberLoss(Loss):
    """`error ** 2 / 2` for errors within `delta`, and `delta * (|error| - delta / 2)` beyond."""

    def __init__(
        self, reduction: str = "mean", delta: float = 1.0, *, parallel_config: Any = None
    ) -> None:
        super().__init__("huber_loss", 1, reduction, parallel_config=parallel_config)
        self.delta: float = option("delta", _positive, delta)

    def unreduced(self, predictions: Expr, targets: Expr) -> Expr:
        errors = predictions - fitted("targets", targets, predictions)
        sizes = absolute(errors)
        near = errors * errors * 0.5
        return where(sizes < self.delta, near, (sizes - self.delta / 2) * self.delta)


@register
class MarginRankingLoss(Loss):
    """`max(0, margin - targets * (predictions - others))`, of two of the backbone's results.

    A target is 1 where `predictions` should rank higher, and -1 where `others` should.
    """

    def __init__(
        self, reduction: str = "mean", margin: float = 0.0, *, parallel_config: Any = None
    ) -> None:
        super().__init__("margin_ranking_loss", 2, reduction, parallel_config=parallel_config)
        self.margin: float = option("margin", real, margin)

    def unreduced(self, predictions: Expr, others: Expr, targets: Expr) -> Expr:
        lead = predictions - fitted("the second predictions", others, predictions)
        return relu(self.margin - fitted("targets", targets, predictions) * lead)


@register
class MaskedMSELoss(Loss):
    """The squared error of the (N, L, D) patches that an (N, L) mask selects, as in masked
    autoencoders. With `norm_pixel_loss`, each target patch is normalized first."""

    def __init__(self, norm_pixel_loss: bool = True, *, parallel_config: Any = None) -> None:
        super().__init__("masked_mse_loss", 1, parallel_config=parallel_config)
        self.norm_pixel_loss: bool = option("norm_pixel_loss", flag, norm_pixel_loss)

    def unreduced(self, predictions: Expr, targets: Expr, mask: Expr) -> Expr:
        shape = predictions.shape
        fits = same_shape(targets.shape, shape) and same_shape(mask.shape, shape[:-1])
        if not shape or not fits:
            raise ShapeError(
                "expected predictions and targets (N, L, D) and a mask (N, L), "
                f"not {shape}, {targets.shape} and {mask.shape}"
            )
        targets = as_dtype_of(targets, predictions.dtype)
        if self.norm_pixel_loss:
            targets = normalize(targets, -1, _PIXEL_EPSILON)
        errors = predictions - targets
        return mean(errors * errors, -1) * as_dtype_of(mask, predictions.dtype)

    def count(self, losses: Expr, *args: Any) -> Expr:
        return reduce_sum(as_dtype_of(args[2], losses.dtype))

    def target_types(self, *predictions: TensorType) -> dict[str, TensorType]:
        targets = super().target_types(*predictions)["targets"]
        return {"targets": targets, "mask": TensorType(targets.shape[:-1], targets.dtype)}
