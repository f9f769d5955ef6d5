"""Sorting, order statistics, and searching what is sorted."""

from functools import partial
from typing import Any

from gradsmith.frontends.formulas import span, with_axis
from gradsmith.frontends.torch.converters.elementwise import promoted
from gradsmith.frontends.torch.converters.registry import Site, as_tensor, converts, op
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.primitives.sorting import search
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.ops.tensor.sorting import elements_at, sortable


@converts("topk")
def best(site: Site, x: Expr, count: Any, axis: int, largest: bool, *_: Any) -> list[Expr]:
    found = op.topk(with_axis(x), count, axis, "both", largest, "int64")
    return [reshaped(y, site.shape) for y in found]


@converts("sort")
def sort(site: Site, x: Expr, axis: int = -1, descending: bool = False, **options: Any) -> Any:
    axis = options.get("dim", axis)
    return best(site, x, with_axis(x).shape[axis], axis, descending)


@converts("argsort")
def argsort(site: Site, x: Expr, *args: Any, **options: Any) -> Any:
    return sort(site, x, *args, **options)[1]


@converts("kthvalue")
def kth_smallest(site: Site, x: Expr, k: Any, axis: int, keep: bool) -> list[Expr]:
    found = op.topk(with_axis(x), k, axis, "both", False, "int64")
    return [reshaped(span(y, axis, k - 1, 1), site.shape) for y in found]


def _median(skips_nan: bool, site: Site, x: Expr, axis: int, keep: bool = False) -> list[Expr]:
    """The lower of the two middle elements, or else the first NaN, and its place."""
    x = with_axis(x)
    size, axis = x.shape[axis], axis % x.ndim
    numbers = op.sum(op.equal(x, x).astype("int64"), axis, True)
    rank = op.maximum(numbers - 1, 0) // 2
    rank = rank if skips_nan else op.where(numbers < size, numbers, rank)
    place = elements_at(op.argsort(x, axis, dtype="int64"), rank, axis)
    return [reshaped(y, site.shape) for y in (elements_at(x, place, axis), place)]


def _median_of_all(skips_nan: bool, site: Site, x: Expr) -> Expr:
    """Unlike along an axis, equal elements share the gradient."""
    y = _median(skips_nan, site, op.flatten(op.stop_gradient(x)), 0)[0]
    if not is_float(x.dtype):
        return y
    hits = op.equal(x, y) | (op.isnan(x) & op.isnan(y))
    drift = op.where(hits & op.isfinite(x), x - op.stop_gradient(x), 0)
    return y + op.sum(drift) / op.sum(hits.astype("int64")).astype(x.dtype)


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    converts(f"{_name}.dim")(partial(_median, _skips_nan))
    converts(f"{_name}.default")(partial(_median_of_all, _skips_nan))


@converts("searchsorted")
def insertion_points(site: Site, rows: Expr, values: Any, *, right: bool, **options: Any) -> Expr:
    if options.get("sorter") is not None:
        rows = op.gather_elements(rows, op.check_index(options["sorter"], rows.shape[-1]), -1)
    dtype = promoted(rows, values)
    rows, values = sortable(as_tensor(rows, dtype)), sortable(site.operand(values, dtype))
    rows = op.expand_dims(rows, -2) if rows.ndim > 1 else rows
    return search(rows, values, right or options.get("side") == "right")


@converts("bucketize")
def buckets(site: Site, values: Any, boundaries: Expr, **options: Any) -> Expr:
    return insertion_points(site, boundaries, values, **options)
