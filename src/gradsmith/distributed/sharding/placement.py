"""How a value lies over the ranks along one axis of the mesh, and how to move it."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gradsmith.ir import Dim, Expr, Shape, const
from gradsmith.ir.dims import exact_quotient
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import is_call
from gradsmith.ir.types import replaced
from gradsmith.ops import op
from gradsmith.ops.collectives import SUMMABLE, all_gather, all_reduce, reduce_scatter
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import permuted


class Split(NamedTuple):
    """`axis` is `units` equal runs, and each rank has some neighbouring ones."""

    axis: int
    units: Dim


class Partial(NamedTuple):
    """The value is the ranks' tensors combined by `reduction`."""

    reduction: str


SUM = Partial("add")
Placement: TypeAlias = Split | Partial | None  # None: every rank has all of it


class Batch(NamedTuple):
    """The rows of a batch, which ranks hold in any numbers."""

    total: Dim
    start: Dim
    rows: Dim
    bounds: Expr


@dataclass
class Group:
    """The `ranks` along the mesh axis `name`, as the one at `index` sees them."""

    name: str
    ranks: int
    index: int
    batch: Batch | None = None
    turns: int = 0

    def next_turn(self) -> int:
        self.turns += 1
        return self.turns

    def evenly(self, axis: int, size: int) -> Split:
        """The coarsest split with equal shares, which survives the most reshapes."""
        return Split(axis, size if size % self.ranks else self.ranks)

    def by_batch(self, shape: Shape) -> Split | None:
        """The split of the first axis that is a multiple of the batch, if there is one."""
        for axis, size in enumerate(shape):
            if self.batch and size != 0 and exact_quotient(size, self.batch.total) is not None:
                return Split(axis, self.batch.total)
        return None

    def span(self, size: Dim, units: Dim) -> tuple[Dim, Dim]:
        """The start and the length of this rank's part of an axis."""
        run = exact_quotient(size, units)
        assert run is not None, (size, units)
        if isinstance(units, int):
            low, high = (units * at // self.ranks for at in (self.index, self.index + 1))
            return low * run, (high - low) * run
        assert self.batch is not None
        return self.batch.start * run, self.batch.rows * run

    def local_shape(self, shape: Shape, placement: Placement) -> Shape:
        if not isinstance(placement, Split):
            return shape
        return replaced(shape, placement.axis, self.span(shape[placement.axis], placement.units)[1])

    def bounds(self, size: Dim, units: Dim) -> Expr:
        run = exact_quotient(size, units)
        if isinstance(units, int):
            return const(np.arange(self.ranks + 1) * units // self.ranks, "int64") * run
        assert self.batch is not None
        return self.batch.bounds * run

    def cut(self, x: Expr, split: Split) -> Expr:
        """This rank's part of a whole tensor."""
        start, _ = self.span(x.shape[split.axis], split.units)
        starts = replaced((0,) * x.ndim, split.axis, start)
        return op.slice(x, starts, self.local_shape(x.shape, split), [1] * x.ndim)

    def gathered(self, x: Expr, split: Split, size: Dim) -> Expr:
        order = _first(split.axis, x.ndim)
        bounds = self.bounds(size, split.units)
        whole = all_gather(permuted(x, order), bounds, size, self.name, self.next_turn())
        return permuted(whole, inverse(order))

    def combined(self, x: Expr, partial: Partial, split: Split | None) -> Expr:
        """The value that the ranks' `x` make together, or this rank's part of it."""
        if x.dtype not in SUMMABLE:
            wide = x.astype("float32" if is_float(x.dtype) else "int64")
            return as_dtype_of(self.combined(wide, partial, split), x.dtype)
        if split is not None and partial == SUM:
            order, size = _first(split.axis, x.ndim), x.shape[split.axis]
            bounds, (_, rows) = self.bounds(size, split.units), self.span(size, split.units)
            part = reduce_scatter(permuted(x, order), bounds, rows, self.name, self.next_turn())
            return permuted(part, inverse(order))
        # Exchange it as it lies in memory, which saves a transposing copy on each side.
        is_view = is_call(x, op.permute_dims)
        source = x.args[0] if is_view else x
        whole = all_reduce(source, self.name, self.ranks, partial.reduction, self.next_turn())
        whole = x.with_args([whole]) if is_view else whole
        return whole if split is None else self.cut(whole, split)

    def on_first_rank(self, x: Expr) -> Expr:
        """`x` as the terms of a sum. No constant chooses, or ranks would simplify it unalike."""
        is_first = op.reshape(op.equal(op.iota(1), self.index), ())
        return op.where(is_first, x, const(0, x.dtype))

    def in_own_row(self, x: Expr) -> Expr:
        """`x` in this rank's row of zeros, so that a sum over the ranks lists every rank's `x`."""
        rows = op.reshape(op.iota(self.ranks), (self.ranks, *[1] * x.ndim))
        return op.where(op.equal(rows, self.index), x, const(0, x.dtype))


def _first(axis: int, ndim: int) -> tuple[int, ...]:
    return (axis, *(other for other in range(ndim) if other != axis))
