"""Normalizations, softmax and dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.frontends.formulas import with_axis
from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, nn, op, refuse
from gradsmith.ir import Dim, Expr, Tuple
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops.tensor.shapes import reshaped

_MEAN, _VARIANCE = 3, 4  # the positions of the running statistics among a norm's arguments


def _like(x: Expr, *others: Expr | None) -> list[Expr | None]:
    return [None if other is None else as_tensor(other, x.dtype) for other in others]


def _only(site: Site, y: Expr) -> Expr | list[Expr | None]:
    """`y`, with None for the statistics that some overloads save for their own backward pass."""
    return [y, *[None] * (len(site.types) - 1)] if isinstance(site.types, tuple | list) else y


def _with_statistics(site: Site, y: Expr, x: Expr, axes: Any, epsilon: float) -> Any:
    """`y`, and for the overloads that give them, the mean of `x` and its reciprocal deviation."""
    if not isinstance(site.types, tuple | list):
        return y
    x = as_tensor(x, compute_dtype(x.dtype))
    statistics = op.mean(x, axes), op.rsqrt(op.variance(x, axes) + epsilon)
    return [y, *(reshaped(each, site.types[1].shape) for each in statistics)]


def _along_rows(function: Any, site: Site, x: Expr, axis: int) -> Expr:
    if x.tensor_type.size == 0:
        return x
    return reshaped(function(with_axis(as_tensor(x, site.dtype)), axis), site.shape)


@converts("softmax", "_softmax")
def softmax(site: Site, x: Expr, axis: int, *_: Any) -> Expr:
    return _along_rows(nn.softmax, site, x, axis)


@converts("log_softmax", "_log_softmax")
def log_softmax(site: Site, x: Expr, axis: int, *_: Any) -> Expr:
    return _along_rows(nn.log_softmax, site, x, axis)


@converts("_safe_softmax")
def safe_softmax(site: Site, x: Expr, axis: int, *_: Any) -> Expr:
    hidden = op.all(op.equal(x, -np.inf), axis, True)
    return op.where(hidden, 0, softmax(site, op.where(hidden, 0, x), axis))


@converts("layer_norm", "native_layer_norm")
def layer_norm(
    site: Site, x: Expr, shape: Sequence[Dim], gamma: Any, beta: Any, epsilon: float, *_: Any
) -> Any:
    gamma, beta = _like(x, gamma, beta)
    axes = range(-len(shape), 0)
    y = nn.layer_norm(x, gamma, beta, axes, epsilon)
    return _with_statistics(site, y, op.stop_gradient(x), axes, epsilon)


@converts("rms_norm")
def rms_norm(site: Site, x: Expr, shape: Sequence[Dim], gamma: Any, epsilon: float | None) -> Expr:
    epsilon = float(np.finfo(compute_dtype(x.dtype)).eps) if epsilon is None else epsilon
    return nn.rms_norm(x, _like(x, gamma)[0], range(-len(shape), 0), epsilon)


@converts("group_norm")
def group_norm(
    site: Site, x: Expr, groups: int, gamma: Any, beta: Any, epsilon: float, *_: Any
) -> Expr:
    gamma, beta = _like(x, gamma, beta)
    return nn.group_norm(x, gamma, beta, groups, 1, range(2, x.ndim), epsilon)


@converts("native_group_norm")
def native_group_norm(site: Site, x: Expr, gamma: Any, beta: Any, *rest: Any) -> Any:
    *_, groups, epsilon = rest
    rows = op.reshape(x, (x.shape[0], groups, product(x.shape[1:]) // groups))
    return _with_statistics(
        site, group_norm(site, x, groups, gamma, beta, epsilon), rows, 2, epsilon
    )


def _normalized(x: Expr, axes: Sequence[int], gamma: Any, beta: Any, epsilon: float) -> Expr:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    gamma, beta = (None if v is None else reshaped(v, shape) for v in _like(x, gamma, beta))
    return nn.normalize(x, axes, epsilon, gamma=gamma, beta=beta)


def _batch_normed(site: Site, x: Expr, *rest: Any) -> Expr:
    gamma, beta, mean, variance, training, momentum, epsilon = rest[:7]
    training = training and site.training
    if training and isinstance(momentum, Expr):  # it changes from call to call
        y, *seen = nn.batch_norm(x, gamma, beta, mean, variance, 1, epsilon, momentum=1.0)
        pairs = zip((mean, variance), seen, strict=True)
        return Tuple([y, *(a + (b - a) * as_tensor(momentum, a.dtype) for a, b in pairs)])
    options = {"epsilon": epsilon, "momentum": momentum if training else 0.1, "training": training}
    return nn.batch_norm(x, gamma, beta, mean, variance, 1, **options)


@converts("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(site: Site, x: Expr, *rest: Any) -> Any:
    gamma, beta, mean, _, training, _, epsilon = rest[:7]
    if mean is None:
        return _only(site, _normalized(x, [0, *range(2, x.ndim)], gamma, beta, epsilon))
    y, new_mean, new_variance = _batch_normed(site, x, *rest)
    if training:
        site.write(_MEAN, new_mean)
        site.write(_VARIANCE, new_variance)
    return _only(site, y)


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(site: Site, x: Expr, gamma: Any, beta: Any, *rest: Any) -> Any:
    return batch_norm(site, x, gamma, beta, None, None, *rest)


@converts("_native_batch_norm_legit_no_training")
def batch_norm_fixed(site: Site, x: Expr, *rest: Any) -> Any:
    return batch_norm(site, x, *rest[:4], False, *rest[4:])


@converts("_native_batch_norm_legit_functional")
def batch_norm_functional(site: Site, x: Expr, *rest: Any) -> list[Expr | None]:
    y, mean, variance = _batch_normed(site, x, *rest)
    return [y, None, None, mean, variance]


@converts("instance_norm")
def instance_norm(site: Site, x: Expr, *rest: Any) -> Expr:
    gamma, beta, mean, variance, own_statistics, momentum, epsilon = rest[:7]
    if not own_statistics:
        return _batch_normed(site, x, *rest)[0]
    axes = range(2, x.ndim)
    if mean is not None:
        seen = op.mean(x, axes), op.variance(x, axes, correction=1)
        for place, old, new in zip((_MEAN, _VARIANCE), (mean, variance), seen, strict=True):
            site.write(
                place, old * (1 - momentum) + as_tensor(op.mean(new, 0), old.dtype) * momentum
            )
    return _normalized(x, axes, gamma, beta, epsilon)


@converts("dropout")
def dropout(site: Site, x: Expr, rate: float, training: bool) -> Expr:
    if not (training and rate and site.training):
        return x
    if site.in_eval_mode:
        return x * op.where(
            nn.uniform(x.shape) < rate, 0, as_tensor(1 / ((1 - rate) or 1), x.dtype)
        )
    return nn.dropout(x, rate)[0]


@converts("native_dropout")
def dropout_and_mask(site: Site, x: Expr, rate: float, training: bool | None) -> list[Expr]:
    return list(nn.dropout(x, 0.0 if training is False else rate))


@converts("rrelu")
def random_leaky_relu(
    site: Site, x: Expr, low: Any, high: Any, training: bool, source: Any
) -> Expr:
    refuse(source is not None, "with a generator of its own")
    if not (training and site.training):
        return nn.leaky_relu(x, (low + high) / 2)
    return op.where(x <= 0, x * as_tensor(nn.uniform(x.shape) * (high - low) + low, x.dtype), x)


@converts("feature_dropout")
def channel_dropout(site: Site, x: Expr, rate: float, training: bool) -> Expr:
    ones = op.ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype)
    factors = dropout(site, ones, rate, training)
    return x if factors is ones else x * factors
