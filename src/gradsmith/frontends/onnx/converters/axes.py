"""Small pieces of graph that several converters need."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.frontends.onnx.sizes import OnnxSizes, replaced, simplest
from gradsmith.ir import Dim, Expr
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.shapes import permuted, reshaped
from gradsmith.ops.tensor.slicing import Span, cut


def span(x: Expr, axis: int, start: Dim, count: Dim) -> Expr:
    return cut(x, {axis: Span(start, count)})


def without_axis(x: Expr, axis: int) -> Expr:
    return reshaped(x, [size for each, size in enumerate(x.shape) if each != axis % x.ndim])


def with_axis(x: Expr, axis: int) -> Expr:
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def pieces(x: Expr, axis: int, counts: Sequence[Dim]) -> list[Expr]:
    """`x` cut along `axis` into pieces of `counts`, which add up to its size."""
    if len(counts) < 2:
        return [x] * len(counts)
    starts = list(itertools.accumulate(counts[:-1], initial=0))
    if all(isinstance(count, int) for count in counts):
        return list(op.split(x, starts[1:], axis))
    # `split` would clamp symbolic positions, and the pieces would not have these very sizes.
    return [span(x, axis, *bounds) for bounds in zip(starts, counts, strict=True)]


def unstacked(x: Expr, axis: int, count: int) -> list[Expr]:
    return [without_axis(piece, axis) for piece in pieces(x, axis, [1] * count)]


def joined(sizes: OnnxSizes, tensors: Sequence[Expr], axis: int) -> Expr:
    """`concat`, of tensors whose other sizes may be spelled in different ways."""
    axis %= tensors[0].ndim
    shape = [simplest(column) for column in zip(*(x.shape for x in tensors), strict=True)]
    fitted = [sizes.fit(x, replaced(shape, axis, x.shape[axis])) for x in tensors]
    return fitted[0] if len(fitted) == 1 else op.concat(fitted, axis)


def stacked(sizes: OnnxSizes, tensors: Sequence[Expr], axis: int) -> Expr:
    axis %= tensors[0].ndim + 1
    return joined(sizes, [with_axis(x, axis) for x in tensors], axis)


def moved(x: Expr, source: int, target: int) -> Expr:
    order = list(range(x.ndim))
    order.insert(target % x.ndim, order.pop(source))
    return permuted(x, order)


def widened(function: Callable[[Expr], Any], x: Expr) -> Expr:
    """`function(x)`, rounded to half precision once and not after each of its ops."""
    return as_dtype_of(function(as_dtype_of(x, compute_dtype(x.dtype))), x.dtype)
