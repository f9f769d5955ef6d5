"""Cutting tensors at positions that are known from their shapes, and padding them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Poly, Shape, Tuple
from gradsmith.ir.dims import (
    ceil_divide,
    dim_max,
    dim_min,
    provably_at_most,
    substitute,
    symbols_of,
)
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ir.dims.text import as_dim
from gradsmith.ops.attributes import (
    Axes,
    Axis,
    AxisList,
    Flag,
    Operand,
    Real,
    dims,
    integer,
    integers,
    one_of,
)
from gradsmith.ops.composite import composite
from gradsmith.ops.primitives.arithmetic import minimum
from gradsmith.ops.primitives.slices import slice_, unslice
from gradsmith.ops.primitives.views import iota
from gradsmith.ops.tensor.indexing import gather_along
from gradsmith.ops.tensor.shapes import required

_FAR = 1 << 62  # no axis is this long; exporters write such bounds for "to the end"
_MOST_PARTS = 1 << 16  # each part is a node, so a stray number must not be taken at its word


class Span(NamedTuple):
    """`length` positions on one axis."""

    start: Dim
    length: Dim
    step: int = 1


def cut(x: Expr, spans: Mapping[int, Span]) -> Expr:
    """The part of `x` within `spans`, which go by axis. Other axes stay whole."""
    whole = [Span(0, size) for size in x.shape]
    chosen = [spans.get(axis, span) for axis, span in enumerate(whole)]
    return x if chosen == whole else slice_(x, *zip(*chosen, strict=True))


def _from_start(x: Expr, bound: Dim, size: Dim, step: int) -> tuple[Expr, Dim]:
    """The position that `bound` means, before clamping: a negative one counts from the end.

    A symbolic bound is read with the sign that it has at large sizes, which keeps shapes simple.
    `x` comes back with the requirement that this reading is right.
    """
    if not isinstance(bound, Poly):
        return x, bound + size if bound < 0 else bound
    message = f"the bound {bound} is {{}} here, but a symbolic bound must not change its sign"
    if substitute(at_bounds(bound), dict.fromkeys(symbols_of([bound]), 1 << 30)) >= 0:
        # Far enough below zero, both readings clamp to the same place.
        slack = -bound - size if step > 0 else -bound - size - dim_min(size, 1)
        return required(x, dim_max(bound, slack), message, bound), bound
    return required(x, dim_max(-bound - 1, -size), message, bound), bound + size


def _least(values: Iterable[Dim]) -> Dim:
    """The minimum, in a form that does not depend on the values that cannot be it."""
    kept: list[Dim] = []
    for value in values:
        if not any(provably_at_most(other, value) for other in kept):
            kept = [*(other for other in kept if not provably_at_most(value, other)), value]
    return reduce(dim_min, kept)


def _span(begin: Dim, end: Dim, step: int, size: Dim, clamp: bool) -> Span:
    """The positions from `begin` short of `end`, both counted from the start of the axis."""
    if step < 0:
        mirrored = _span(size - 1 - begin, size - 1 - end, -step, size, clamp)
        return Span(size - 1 - mirrored.start, mirrored.length, step)
    if not clamp:
        return Span(begin, ceil_divide(end - begin, step), step)
    # One form for the length, so that x[1:] and x[:-1] have the same type.
    length = dim_max(_least([end - begin, end, size - begin, size]), 0)
    return Span(dim_max(begin, 0), ceil_divide(length, step), step)


def _bounds(value: Any, _: Any) -> tuple[Dim | None, ...]:
    listed = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(None if bound is None else as_dim(bound) for bound in listed)


def _strides(value: Any, _: Any) -> tuple[int, ...] | None:
    strides = () if value is None else integers(value)
    return None if set(strides) <= {1} else strides


@composite
def strided_slice(
    x: Operand,
    axes: AxisList,
    begin: Annotated[Any, _bounds],
    end: Annotated[Any, _bounds],
    strides: Annotated[Any, _strides] = None,
    assume_inbound: Flag = False,
) -> Expr:
    """Python's `x[begin:end:stride]` on each of `axes`. A bound may be a dimension or None.

    With `assume_inbound`, bounds are checked instead of clamped, which gives simpler shapes. A
    symbolic bound such as `n - 3` that turns negative is an error; it does not count from the end.
    """
    strides = strides or (1,) * len(axes)
    if not len(axes) == len(begin) == len(end) == len(strides):
        raise ShapeError(f"begin, end and strides need an entry for each of the axes {axes}")
    if 0 in strides:
        raise InvalidValueError("a stride cannot be zero")
    spans = {}
    for axis, first, last, step in zip(axes, begin, end, strides, strict=True):
        size = x.shape[axis]
        low, high = (0, size) if step > 0 else (-1, size - 1)
        places: list[Dim] = []
        defaults = (low, high) if step > 0 else (high, low)
        for bound, default in zip((first, last), defaults, strict=True):
            if bound is None:
                place = default
            elif isinstance(bound, int) and abs(bound) >= _FAR:
                place = low if bound < 0 else high
            else:
                x, place = _from_start(x, bound, size, step)
            places.append(place)
        spans[axis] = _span(places[0], places[1], step, size, clamp=not assume_inbound)
    return cut(x, spans)


def _sections(value: Any, _: Any) -> int | Shape:
    return dims(value) if isinstance(value, Iterable) else integer(value)


@composite
def split(x: Operand, indices_or_sections: Annotated[Any, _sections], axis: Axis = 0) -> Expr:
    """A tuple of that many equal parts of `x`, or of the parts between the given positions."""
    size = x.shape[axis]
    given = indices_or_sections
    parts = given if isinstance(given, int) else len(given) + 1
    if parts > _MOST_PARTS:
        raise InvalidValueError(
            f"cannot make {parts} parts: the limit is {_MOST_PARTS:,}", hint="reshape instead"
        )
    if not isinstance(given, int):
        edges = [None, *given, None]
        return Tuple(strided_slice(x, [axis], [a], [b]) for a, b in pairwise(edges))
    if parts < 1 or (isinstance(size, int) and size % parts):
        raise ShapeError(f"cannot split axis {axis} of {x.type} into {parts} equal parts")
    x = required(x, -(size % parts), f"cannot split a size of {{}} into {parts} equal parts", size)
    length = size // parts
    return Tuple(cut(x, {axis: Span(part * length, length)}) for part in range(parts))


@composite
def flip(data: Operand, axis: Axes = None) -> Expr:
    """`data` reversed along `axis`, by default all axes."""
    return cut(data, {each: Span(data.shape[each] - 1, data.shape[each], -1) for each in axis})


def padded(x: Expr, axes: Sequence[int], padding: Sequence[Dim], value: float = 0.0) -> Expr:
    """`x` with `padding` before each of `axes`, then after each. Negative amounts crop."""
    starts: list[Dim] = [0] * x.ndim
    grown, kept = list(x.shape), {}
    for axis, before, after in zip(axes, padding[: len(axes)], padding[len(axes) :], strict=True):
        starts[axis] = dim_max(before, 0)
        grown[axis] += starts[axis] + dim_max(after, 0)
        kept[axis] = Span(dim_max(-before, 0), before + x.shape[axis] + after)
    whole = x if grown == list(x.shape) else unslice(x, starts, grown, [1] * x.ndim, value)
    return cut(whole, kept)


def _widths(value: Any, x: Expr) -> Shape:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (as_dim(value),) * (2 * x.ndim)
    groups = [dims(entry) for entry in value]
    widths = tuple(width for group in groups for width in group)
    if len(widths) != 2 * x.ndim or {len(group) for group in groups} - {1} not in (set(), {2}):
        raise ShapeError(f"{x.type} needs a width before and after each axis, not {value}")
    return widths


def _sources(mode: str, before: Dim, size: Dim, after: Dim) -> Expr:
    """Where each element of a padded axis comes from. `gather` clamps, which replicates."""
    offsets = iota(before + size + after) - before
    if mode != "reflect":
        return offsets % size if mode == "circular" else offsets
    period = dim_max(2 * size - 2, 1)
    return minimum(offsets % period, -offsets % period)


def _pad(
    data: Operand,
    pad_width: Annotated[Shape | Any, _widths],
    pad_mode: Annotated[str, one_of("constant", "reflect", "replicate", "circular")] = "constant",
    pad_value: Real = 0.0,
) -> Expr:
    """`data` with a margin before and after each axis; `pad_width` lists them, flat or in pairs.

    The mode is "constant", "reflect", "replicate" or "circular". A negative width crops.
    """
    before, after = pad_width[::2], pad_width[1::2]
    if pad_mode == "constant":
        return padded(data, range(data.ndim), before + after, pad_value)
    for axis, sizes in enumerate(zip(before, data.shape, after, strict=True)):
        if (before[axis], after[axis]) != (0, 0):
            data = gather_along(data, _sources(pad_mode, *sizes), axis)
    return data


pad = composite("pad")(_pad)
nn_pad = composite("nn.pad")(_pad)  # Relax's name for it
