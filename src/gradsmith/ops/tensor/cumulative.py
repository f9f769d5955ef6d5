"""Running products, extremes and sums of exponentials."""

import math
from itertools import pairwise

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Dim, Expr, TensorType
from gradsmith.ir.dtypes import FLOATS, compute_dtype, is_float
from gradsmith.ir.types import same_type
from gradsmith.loops.scalars import cast, index_value, number, select
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.attributes import Axis, Flag, Operand, OptionalAxis
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import NUMBERS, Gradients, Primitive, common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of, equal, isinf, where
from gradsmith.ops.primitives.functions import exp, log
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.views import iota
from gradsmith.ops.serial import Serial
from gradsmith.ops.tensor.creation import OptionalDType
from gradsmith.ops.tensor.shapes import flatten, moved
from gradsmith.ops.tensor.slicing import padded
from gradsmith.ops.tensor.sorting import elements_at

_CYCLES = 8  # for each element, which waits for the one before it


def _shifted(x: Expr, distance: int, value: float = 0.0) -> Expr:
    """`x` moved along its last axis, with `value` in the gap."""
    return padded(x, [x.ndim - 1], [distance, -distance], value)


class Recurrence(Serial):
    """`y[t] = factors[t] * y[t - 1] + terms[t]` along the last axis, from `y[0] = terms[0]`, or
    from the other end. Its gradient is another, so no derivative divides by a factor."""

    core_ranks = (1, 1)
    factors: Operand
    terms: Operand
    reverse: Flag = False

    def infer(self) -> TensorType:
        if not same_type(self.factors.type, self.terms.type):
            raise ShapeError(f"{self.factors.type} and {self.terms.type} differ")
        return TensorType((*self.batch(), self.terms.shape[-1]), common_dtype(self.args, NUMBERS))

    def reference(self, factors: Array, terms: Array) -> Array:
        y = terms.astype(np.float64 if terms.dtype.kind == "f" else terms.dtype)
        steps = range(y.shape[-1])[:: -1 if self.reverse else 1]
        for before, t in pairwise(steps):
            y[..., t] += factors[..., t] * y[..., before]
        return y

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        onward = -1 if self.reverse else 1
        dterms = recurrence(_shifted(self.factors, -onward), dy, not self.reverse)
        return dterms * _shifted(y, onward), dterms

    def cycles(self) -> Dim:
        return _CYCLES * self.terms.shape[-1]

    def write(self, code: LoopWriter, out: Elements, factors: Elements, terms: Elements) -> None:
        (size,), dtype = out.shape, compute_dtype(out.dtype)
        y = code.variable("y", number(0, "float64" if is_float(dtype) else dtype))
        with code.loop("step", size) as step:
            t = size - 1 - step if self.reverse else step
            factor, term = cast(factors(t), y.dtype), cast(terms(t), y.dtype)
            code.set(y, select(index_value(step).eq(0), term, factor * y + term))
            code.set(out(t), cast(y, dtype))


recurrence = Primitive("internal.recurrence", Recurrence)


class RunningPeak(Serial):
    """Where the greatest or least element so far is, along the last axis: the last, or a NaN."""

    core_ranks = (1,)
    x: Operand
    largest: Flag = True

    def infer(self) -> TensorType:
        return TensorType((*self.batch(), self.x.shape[-1]), "int64")

    def reference(self, x: Array) -> Array:
        peaks = (np.maximum if self.largest else np.minimum).accumulate(x, -1)
        places = np.where((x == peaks) | np.isnan(x), np.arange(x.shape[-1]), 0)
        return np.maximum.accumulate(places, -1)

    def cycles(self) -> Dim:
        return _CYCLES * self.x.shape[-1]

    def write(self, code: LoopWriter, out: Elements, x: Elements) -> None:
        best = code.counter("best", 0)
        with code.loop("t", x.shape[0]) as t:
            old, new = x(code.index("place", best)), x(t)
            wins = (new >= old if self.largest else new <= old) | new.ne(new)
            code.set(best, select(wins, index_value(t), best))
            code.set(out(t), best)


running_peak = Primitive("internal.running_peak", RunningPeak)


def running_extreme(x: Expr, axis: int, largest: bool) -> tuple[Expr, Expr]:
    """The greatest or least element so far along `axis`, and where it is."""
    places = moved(running_peak(moved(x, axis, -1), largest), -1, axis)
    return elements_at(x, places, axis), places


@composite
def cumprod(
    data: Operand, axis: OptionalAxis = None, dtype: OptionalDType = None, exclusive: Flag = False
) -> Expr:
    """Running products along `axis`, by default of the flattened `data`.

    With `exclusive`, each product leaves out its own element.
    """
    if axis is None:
        data, axis = flatten(data), 0
    dtype = dtype or ("int64" if data.dtype == "bool" else data.dtype)
    factors = moved(as_dtype_of(as_dtype_of(data, dtype), compute_dtype(dtype)), axis, -1)
    factors = _shifted(factors, 1, 1.0) if exclusive else factors
    first = where(equal(iota(factors.shape[-1]), 0), factors, -0.0)
    return as_dtype_of(moved(recurrence(factors, first), -1, axis), dtype)


@composite(widen=True)
def logcumsumexp(x: Operand, axis: Axis = -1) -> Expr:
    """`log(cumsum(exp(x)))` along `axis`, without overflow."""
    common_dtype([x], FLOATS)
    x = moved(x, axis, -1)
    # Each sum is kept relative to the maximum so far. An infinite one is the result itself.
    peak = running_extreme(stop_gradient(x), x.ndim - 1, largest=True)[0]
    factors, terms = (
        exp(where(isinf(peak), 0, each - peak)) for each in (_shifted(peak, 1, -math.inf), x)
    )
    return moved(log(recurrence(factors, terms)) + peak, -1, axis)
