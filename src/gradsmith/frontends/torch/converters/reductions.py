"""Sums, statistics, extremes, norms and scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from gradsmith.frontends import formulas
from gradsmith.frontends.torch.converters.registry import (
    Site,
    as_tensor,
    converts,
    op,
)
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops.primitives.sorting import search
from gradsmith.ops.tensor.cumulative import running_extreme
from gradsmith.ops.tensor.shapes import reshaped

Axes = int | Sequence[int] | None


def _axes(x: Expr, axes: Axes) -> Axes:
    """To PyTorch an empty list means every axis, and a scalar has an axis 0."""
    return None if axes == [] or x.ndim == 0 else axes


def _reduced(
    name: str, site: Site, x: Expr, axes: Axes = None, keep: bool = False, **_: Any
) -> Any:
    x = as_tensor(x, "bool" if name in ("any", "all") else site.dtype)
    return getattr(op, name)(x, _axes(x, axes), keep)


def _place(which: str, site: Site, x: Expr, axis: int | None, keep: bool) -> Any:
    return getattr(op, f"arg{which}")(x, _axes(x, axis), keep)


def _value_and_place(which: str, site: Site, x: Expr, axis: int, keep: bool) -> list[Expr]:
    # By index, since PyTorch gives the whole gradient to the first of equal elements.
    x = formulas.with_axis(x)
    places = _place(which, site, x, axis, True)
    return [reshaped(y, site.shape) for y in (op.gather_elements(x, places, axis), places)]


for _name in ("sum", "mean", "prod", "logsumexp", "any", "all"):
    converts(_name)(partial(_reduced, _name))
for _name in ("all", "any"):
    converts(f"_is_{_name}_true")(partial(_reduced, _name))
for _name in ("max", "min"):
    converts(f"a{_name}", f"{_name}.default")(partial(_reduced, _name))
    converts(f"arg{_name}")(partial(_place, _name))
    converts(f"{_name}.dim")(partial(_value_and_place, _name))


@converts("var.correction")
def variance(site: Site, x: Expr, axes: Axes, *, correction: Any, keepdim: bool) -> Expr:
    return op.variance(x, _axes(x, axes), keepdim, 1 if correction is None else correction)


@converts("std.correction")
def deviation(site: Site, x: Expr, axes: Axes, **options: Any) -> Expr:
    return formulas.root(variance(site, x, axes, **options), 2)


@converts("var_mean.correction")
def variance_and_mean(site: Site, x: Expr, axes: Axes, **options: Any) -> list[Expr]:
    return [variance(site, x, axes, **options), op.mean(x, _axes(x, axes), options["keepdim"])]


@converts("std_mean.correction")
def deviation_and_mean(site: Site, x: Expr, axes: Axes, **options: Any) -> list[Expr]:
    spread, mean = variance_and_mean(site, x, axes, **options)
    return [formulas.root(spread, 2), mean]


@converts("linalg_vector_norm", "norm")
def norm(
    site: Site, x: Expr, order: Any = 2, axes: Axes = None, keep: bool = False, **_: Any
) -> Expr:
    x, axes = as_tensor(x, compute_dtype(site.dtype)), _axes(x, axes)
    order = 2 if order is None else order
    if math.isinf(order):
        return (op.max if order > 0 else op.min)(op.abs(x), axes, keep)
    if order == 0:
        return op.sum(op.not_equal(x, 0).astype(x.dtype), axes, keep)
    if order < 0:
        is_zero = op.equal(x, 0)  # one such element makes the norm 0, with no gradient
        total = op.sum(op.where(is_zero, 1, op.abs(x)) ** float(order), axes, keep)
        return op.where(op.any(is_zero, axes, keep), 0, total ** (1 / order))
    return formulas.norm(x, order, axes, keep)


@converts("cdist")
def distances(site: Site, a: Expr, b: Expr, order: float, method: Any) -> Expr:
    return norm(site, op.expand_dims(a, -2) - op.expand_dims(b, -3), order, -1)


@converts("dist")
def distance(site: Site, a: Expr, b: Expr, order: Any) -> Expr:
    return norm(site, as_tensor(a, site.dtype) - as_tensor(b, site.dtype), order)


@converts("pdist")
def distances_within(site: Site, x: Expr, order: float) -> Expr:
    """Between the rows `i < j`, in the order of the upper triangle."""
    size, pair = x.shape[0], op.iota(site.shape[0])
    row = op.iota(size)
    starts = row * (2 * size - 1 - row) // 2
    first = search(starts, pair, right=True) - 1
    second = pair - op.gather(starts, [first]) + first + 1
    return norm(site, op.gather(x, [first]) - op.gather(x, [second]), order, -1)


@converts("cumsum")
def cumsum(site: Site, x: Expr, axis: int, **_: Any) -> Expr:
    return op.cumsum(as_tensor(x, site.dtype), axis) if x.ndim else x


@converts("cumprod")
def cumprod(site: Site, x: Expr, axis: int, **_: Any) -> Expr:
    return op.cumprod(as_tensor(x, site.dtype), axis) if x.ndim else x


@converts("logcumsumexp")
def logcumsumexp(site: Site, x: Expr, axis: int) -> Expr:
    return op.logcumsumexp(x, axis) if x.ndim else x


def _running_extreme(largest: bool, site: Site, x: Expr, axis: int) -> list[Expr]:
    x = formulas.with_axis(x)
    return [reshaped(y, site.shape) for y in running_extreme(x, axis % x.ndim, largest)]


converts("cummax")(partial(_running_extreme, True))
converts("cummin")(partial(_running_extreme, False))
