"""Moves through sizes that depend on data. Each ends in a value whose shape has none."""

import copy

import gradsmith as gs
from gradsmith.ir.dims import counts_of
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ir.dtypes import is_float
from gradsmith.ops.tensor.shapes import moved
from gradsmith.passes.counts import padded_to_bounds
from tests.fuzz.moves import move

op = gs.op


def _within(b, first):
    """A builder that starts from `first`, and for which its counts are sizes like any other."""
    inner, counts = copy.copy(b), [count.dim for count in counts_of(first.shape)]

    def fresh(shape, dtype):
        if not counts_of(shape):
            return b.fresh(shape, dtype)
        whole = b.fresh([upper_bound(size) for size in shape], dtype)
        return op.slice(whole, [0] * len(shape), shape, [1] * len(shape))

    inner.values, inner.fresh = [first], fresh
    inner.size = lambda: b.random.choice(counts) if b.chance(0.2) else b.size()
    return inner


@move(3, rank=1)
def select(b, x):
    axis, name = b.random.randrange(x.ndim), f"k{b.random.randrange(10**9)}"
    # The data is in -6..6, so some thresholds select nothing, and some everything.
    mask = b.fresh((x.shape[axis],), "int32") > b.random.choice((-7, -4, 0, 0, 4, 6))
    rows = op.flatnonzero(mask, name)
    inner = _within(b, moved(op.gather(moved(x, axis, 0), [rows]), 0, axis))
    for _ in range(b.random.randint(0, 4)):
        inner.values += inner.moved(inner.pick())
    y, (count,) = inner.values[-1], rows.shape
    if count in y.shape and y.dtype != "bool" and b.chance(0.5):
        y = moved(y, y.shape.index(count), 0)
        y = op.scatter(op.zeros((x.shape[axis], *y.shape[1:]), y.dtype), [rows], y)
    varying = [axis for axis, size in enumerate(y.shape) if counts_of([size])]
    y = op.sum(y, varying) if varying and b.chance(0.5) else padded_to_bounds(y)
    return op.grad.after(y, op.sum(rows))


@move(1, rank=1)
def grouped(b, x):
    x = op.reshape(x, (-1, x.shape[-1])).astype(x.dtype if is_float(x.dtype) else "float32")
    groups, (width,) = b.random.choice((1, 2, 3, 5)), b.shape(1, (5, x.shape[1]))
    weight = op.permute_dims(b.like((groups, width, x.shape[1]), x.dtype), (0, 2, 1))
    shares = op.cumsum(op.maximum(b.fresh((groups,), "int64"), 0))
    ends = op.minimum(shares * x.shape[0] // groups, x.shape[0])
    return op.grouped_matmul(x, weight, ends)
