"""Normalizations: one core, `nn.normalize`, and the layers made of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Call, Expr
from gradsmith.ir.types import same_shape
from gradsmith.ops.attributes import Axes, Axis, Flag, Int, Operand, Real
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import Probability, floating, reciprocal, widened
from gradsmith.ops.nn.modes import Mode, mode_rule
from gradsmith.ops.primitive import Gradients
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.functions import sqrt
from gradsmith.ops.primitives.markers import require
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.primitives.views import broadcast_to
from gradsmith.ops.tensor.creation import scalar
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.ops.tensor.statistics import count_over


def _mean(x: Expr, axes: Sequence[int]) -> Expr:
    return reduce_sum(x, axes, True) * reciprocal(count_over(x, axes), x.dtype)


def _deviations(x: Expr, axes: Sequence[int], center: bool = True) -> tuple[Expr, Expr]:
    """`x` less its mean, and the mean square of that. Two passes lose no digits to a large mean."""
    deviations = x - _mean(x, axes) if center else x
    return deviations, _mean(deviations * deviations, axes)


def _standardized(x: Expr, axes: Sequence[int], epsilon: float, center: bool) -> tuple[Expr, Expr]:
    """The normalized `x`, and the factor that it was scaled by."""
    deviations, variance = _deviations(x, axes, center)
    factor = 1 / sqrt(variance + epsilon)
    return deviations * factor, factor


def _affine(x: Expr, gamma: Expr | None, beta: Expr | None) -> Expr:
    scaled = x if gamma is None else x * gamma
    return scaled if beta is None else scaled + beta


@composite("nn.normalize", widen=True)
def normalize(
    data: Operand,
    axes: Axes,
    epsilon: Real = 1e-5,
    center: Flag = True,
    gamma: Operand | None = None,
    beta: Operand | None = None,
) -> Expr:
    """`(data - mean) / sqrt(variance + epsilon) * gamma + beta`, with statistics over `axes`.

    Without `center` the mean is taken as 0. `gamma` and `beta` are constant along `axes`.
    """
    floating(data, gamma, beta)
    y, factor = _standardized(data, axes, epsilon, center)
    for each in (gamma, beta):
        if each is not None and not same_shape((factor * each).shape, factor.shape):
            raise ShapeError(f"{each.type} must be constant along axes {axes} of {data.type}")
    return _affine(y, gamma, beta)


@normalize.gradient
def _normalize_gradient(
    dy: Expr, y: Expr, data: Expr, gamma: Expr | None, beta: Expr | None, **attrs: Any
) -> Gradients:
    axes, epsilon, center = attrs.values()
    # The two sums that the gradient of `data` needs are the gradients of `gamma` and `beta`.
    standard, factor = _standardized(data, axes, epsilon, center)
    dgamma, dbeta = reduce_sum(dy * standard, axes, True), reduce_sum(dy, axes, True)
    share = reciprocal(count_over(data, axes), dy.dtype)
    centered = dy - dbeta * share if center else dy
    return (centered - standard * (dgamma * share)) * _affine(factor, gamma, None), dgamma, dbeta


def _spread(name: str, values: Expr, data: Expr, axes: Sequence[int]) -> Expr:
    """`values`, which has the sizes of `axes` of `data`, ready to broadcast against it."""
    floating(data, values)
    wanted = tuple(data.shape[axis] for axis in axes)
    if not same_shape(values.shape, wanted):
        raise ShapeError(f"{name} must have the shape {wanted} for {data.type}, not {values.shape}")
    return reshaped(values, [n if axis in axes else 1 for axis, n in enumerate(data.shape)])


def _gamma_and_beta(
    data: Expr,
    gamma: Expr | None,
    beta: Expr | None,
    axes: Sequence[int],
    center: bool,
    scale: bool,
) -> tuple[Expr | None, Expr | None]:
    return (
        _spread("gamma", gamma, data, axes) if scale and gamma is not None else None,
        _spread("beta", beta, data, axes) if center and beta is not None else None,
    )


@composite("nn.layer_norm", widen=True)
def layer_norm(
    data: Operand,
    gamma: Operand | None,
    beta: Operand | None,
    axes: Axes,
    epsilon: Real = 1e-5,
    center: Flag = True,
    scale: Flag = True,
) -> Expr:
    """Normalize over `axes`, then multiply by `gamma` if `scale` and add `beta` if `center`."""
    gamma, beta = _gamma_and_beta(data, gamma, beta, axes, center, scale)
    return _affine(normalize(data, axes, epsilon), gamma, beta)


@composite("nn.rms_norm", widen=True)
def rms_norm(
    data: Operand, weight: Operand | None, axes: Axes = (-1,), epsilon: Real = 1e-5
) -> Expr:
    """`data / sqrt(mean(data**2) + epsilon) * weight`, with the mean over `axes`."""
    y = normalize(data, axes, epsilon, center=False)
    return y if weight is None else y * _spread("weight", weight, data, axes)


class _Groups(NamedTuple):
    """Statistics are summed and kept for each channel, so that loops run over all the channels."""

    groups: int
    channel_axis: int
    axes: Sequence[int]
    epsilon: float

    def sums(self, x: Expr) -> Expr:
        return reduce_sum(x, self.axes, True)

    def mean(self, sums: Expr, x: Expr) -> Expr:
        """For each channel, the mean over its group, from the `sums` of a tensor like `x`."""
        axis, shape = self.channel_axis, sums.shape
        members = shape[axis] // self.groups
        split = (*shape[:axis], self.groups, members, *shape[axis + 1 :])
        totals = broadcast_to(reduce_sum(reshaped(sums, split), axis + 1, True), split)
        return reshaped(totals, shape) * reciprocal(members * count_over(x, self.axes), x.dtype)

    def standardized(self, x: Expr) -> tuple[Expr, Expr]:
        deviations = x - self.mean(self.sums(x), x)
        factor = 1 / sqrt(self.mean(self.sums(deviations * deviations), x) + self.epsilon)
        return deviations * factor, factor


@composite("internal.normalize_groups")
def normalize_groups(
    data: Operand,
    gamma: Operand | None,
    beta: Operand | None,
    groups: Int,
    channel_axis: Axis,
    axes: Axes,
    epsilon: Real,
) -> Expr:
    """The core of `nn.group_norm`, whose `gamma` and `beta` broadcast against `data`."""
    floating(data, gamma, beta)
    return _affine(_Groups(groups, channel_axis, axes, epsilon).standardized(data)[0], gamma, beta)


@normalize_groups.gradient
def _groups_gradient(
    dy: Expr, y: Expr, data: Expr, gamma: Expr | None, beta: Expr | None, **attrs: Any
) -> Gradients:
    groups = _Groups(**attrs)
    standard, factor = groups.standardized(data)
    dgamma, dbeta = groups.sums(dy * standard), groups.sums(dy)
    slope, shift = (groups.mean(_affine(each, gamma, None), data) for each in (dgamma, dbeta))
    return (_affine(dy, gamma, None) - shift - standard * slope) * factor, dgamma, dbeta


@composite("nn.group_norm", widen=True)
def group_norm(
    data: Operand,
    gamma: Operand | None,
    beta: Operand | None,
    num_groups: Int,
    channel_axis: Axis,
    axes: Axes,
    epsilon: Real = 1e-5,
    center: Flag = True,
    scale: Flag = True,
) -> Expr:
    """Normalize over `axes` and each group of channels; `gamma` and `beta` are per channel."""
    channels = data.shape[channel_axis]
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise ShapeError(f"cannot split the {channels} channels into {num_groups} groups")
    if channel_axis in axes:
        raise InvalidValueError(f"axes {axes} must leave out the channel axis, {channel_axis}")
    gamma, beta = _gamma_and_beta(data, gamma, beta, [channel_axis], center, scale)
    return normalize_groups(data, gamma, beta, num_groups, channel_axis, axes, epsilon)


@composite("nn.batch_norm")
def batch_norm(
    data: Operand,
    gamma: Operand | None,
    beta: Operand | None,
    moving_mean: Operand,
    moving_var: Operand,
    axis: Axis,
    epsilon: Real = 1e-5,
    center: Flag = True,
    scale: Flag = True,
    momentum: Probability = 0.1,
    training: Flag = True,
) -> tuple[Expr, Expr, Expr]:
    """Normalize each channel on `axis`; returns `(y, new moving mean, new moving variance)`.

    In training it uses the batch's statistics, and the moving ones go `momentum` of the way to
    them, with the unbiased variance. Inference uses the moving ones and leaves them unchanged;
    `training=False` asks for that even in a trainer's `update`.
    """
    # Widened by hand, since float32 statistics of half-precision data must stay float32.
    x = widened(data)
    gamma, beta = (each if each is None else widened(each) for each in (gamma, beta))
    gamma, beta = _gamma_and_beta(x, gamma, beta, [axis], center, scale)
    mean = _spread("moving_mean", widened(moving_mean), x, [axis])
    variance = _spread("moving_var", widened(moving_var), x, [axis])
    if not training:
        factor = _affine(1 / sqrt(variance + epsilon), gamma, None)
        return as_dtype_of(_affine(x - mean, factor, beta), data.dtype), moving_mean, moving_var

    def moved(moving: Expr, old: Expr, new: Expr) -> Expr:
        mixed = old * (1 - momentum) + new * momentum
        return as_dtype_of(reshaped(mixed, moving.shape), moving.dtype)

    axes = [each for each in range(x.ndim) if each != axis]
    count = count_over(x, axes)
    message = "batch norm needs more than one value per channel to train, but got {}"
    x = require(x, count - 2, message, (count,))
    correction = scalar(count, x.dtype) * reciprocal(count - 1, x.dtype)
    return (
        as_dtype_of(normalize(x, axes, epsilon, gamma=gamma, beta=beta), data.dtype),
        moved(moving_mean, mean, _mean(x, axes)),
        moved(moving_var, variance, _deviations(x, axes)[1] * correction),
    )


@mode_rule(batch_norm)
def _batch_norm_in(call: Call, mode: Mode) -> Expr | None:
    if mode.training or not call.attrs.training:
        return None
    return batch_norm(**call.operands(), **{**call.attrs, "training": False})
