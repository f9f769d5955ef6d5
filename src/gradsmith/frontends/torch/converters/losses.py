"""The losses that a model may compute itself. PyTorch decomposes the simpler ones well enough."""

from typing import Any

from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ops.nn.likelihood import mean_of, read_labels
from gradsmith.ops.tensor.shapes import reshaped

_REDUCTIONS = ("none", "mean", "sum")
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's bounds in binary_cross_entropy


def _widened(site: Site, *tensors: Expr | None) -> list[Any]:
    """The operands of a loss, whose dtypes may differ, in the dtype of its arithmetic."""
    return [x if x is None else as_tensor(x, compute_dtype(site.dtype)) for x in tensors]


def _reduced(losses: Expr, reduction: int) -> Expr:
    name = _REDUCTIONS[reduction]
    return losses if name == "none" else getattr(op, name)(losses)


@converts("nll_loss", "nll_loss_nd", "nll_loss2d")
def nll_loss(
    site: Site, scores: Expr, labels: Expr, weights: Expr | None, reduction: int, ignored: int
) -> Expr:
    labels = reshaped(labels, (*scores.shape[:1], *scores.shape[2:]) if scores.ndim > 1 else ())
    axis = min(scores.ndim - 1, 1)
    return nn.nll_loss(scores, labels, weights, _REDUCTIONS[reduction], ignored, axis)


@converts("cross_entropy_loss")
def cross_entropy(
    site: Site,
    logits: Expr,
    targets: Expr,
    weights: Expr | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Expr:
    axis = min(logits.ndim - 1, 1)
    scores, classes = nn.log_softmax(logits, axis), logits.shape[axis]
    weighted = scores
    if weights is not None:
        weighted = scores * op.reshape(weights, (classes, *[1] * (logits.ndim - axis - 1)))
    if is_float(targets.dtype):
        shares = targets * (1 - smoothing) + smoothing / op.dim_value(classes, targets.dtype)
        return _reduced(-op.sum(weighted * (shares if smoothing else targets), axis), reduction)
    loss = nll_loss(site, scores, targets, weights, reduction, ignored)
    if not smoothing:
        return loss
    spread = op.where(op.equal(targets, ignored), 0, -op.mean(weighted, axis))
    if _REDUCTIONS[reduction] == "mean":
        count = read_labels(scores, targets, weights, ignored, axis).total_weight(loss.dtype)
        return loss * (1 - smoothing) + mean_of(op.sum(spread), count) * smoothing
    return loss * (1 - smoothing) + _reduced(spread, reduction) * smoothing


@converts("mse_loss")
def squared_error(site: Site, x: Expr, targets: Expr, reduction: int) -> Expr:
    x, targets = _widened(site, x, targets)
    return _reduced(op.square(x - targets), reduction)


@converts("binary_cross_entropy")
def binary_cross_entropy(
    site: Site, x: Expr, targets: Expr, weights: Expr | None, reduction: int
) -> Expr:
    """PyTorch bounds the value and the slope, which stay finite at probabilities of 0 and 1."""
    x, targets, weights = _widened(site, x, targets, weights)
    held, saturated = op.stop_gradient(x), x * (1 - x) < _LEAST_VARIANCE
    p = op.where(saturated, held, x)
    log_yes, log_no = (op.maximum(each, _LEAST_LOG) for each in (op.log(p), op.log1p(-p)))
    slope = op.stop_gradient(x - targets) / _LEAST_VARIANCE
    losses = (targets - 1) * log_no - targets * log_yes + op.where(saturated, (x - held) * slope, 0)
    return _reduced(losses if weights is None else losses * weights, reduction)


@converts("binary_cross_entropy_with_logits")
def binary_cross_entropy_of_logits(
    site: Site, x: Expr, targets: Expr, weights: Expr | None, positive: Expr | None, reduction: int
) -> Expr:
    x, targets, weights, positive = _widened(site, x, targets, weights, positive)
    hits = targets if positive is None else targets * positive
    losses = -hits * nn.log_sigmoid(x) - (1 - targets) * nn.log_sigmoid(-x)
    return _reduced(losses if weights is None else losses * weights, reduction)
