"""The order of the elements of each row, and the place of a value in it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradsmith.ir import Array, Dim, Requirement, TensorType
from gradsmith.ir.dims import ceil_divide, dim_min
from gradsmith.ir.dtypes import is_float, itemsize, limits
from gradsmith.loops.scalars import Scalar, apply, bitcast, cast, index_value, select
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.attributes import Flag, Operand, Size
from gradsmith.ops.primitive import Primitive, common_dtype
from gradsmith.ops.serial import Serial, bits_of

SORTABLE = ("float32", "float64", "int32", "int64")
_CYCLES = 50  # for each element, over the passes of a row of middling length


def _key(code: LoopWriter, x: Scalar) -> Scalar:
    """An integer that is ordered as `x` is, with NaN above infinity and the two zeros equal."""
    if not is_float(x.dtype):
        return x
    x, dtype = code.variable("value", x), f"int{8 * itemsize(x.dtype)}"
    bits, greatest = bitcast(x, dtype), limits(dtype)[1]
    return select(x.ne(x), greatest, select(bits < 0, -(bits & greatest), bits))


class Order(Serial):
    """The positions of the first `count` elements of each row, were it sorted stably."""

    core_ranks = (1,)
    x: Operand
    count: Size
    descending: Flag = False

    def infer(self) -> TensorType:
        common_dtype(self.args, SORTABLE)
        return TensorType((*self.batch(), self.count), "int64")

    def requirements(self) -> Iterable[Requirement]:
        size, message = self.x.shape[-1], "cannot take {} of {} elements"
        for margin in (self.count, size - self.count):
            yield Requirement(margin, message, (self.count, size))

    def reference(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, kind="stable")[..., : self.count]
        backward = np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        return np.asarray(x.shape[-1] - 1 - backward[..., : self.count])

    def cycles(self) -> Dim:
        return _CYCLES * self.x.shape[-1]

    def write(self, code: LoopWriter, out: Elements, x: Elements) -> None:
        """A bottom-up merge sort. Merges stop at `count`, so it takes O(size log count)."""
        (size,), (count,) = x.shape, out.shape
        keys = code.array("keys", f"int{8 * itemsize(x.dtype)}", (2, size))
        places = code.array("places", "int64", (2, size))
        with code.loop("i", size) as i:
            key = _key(code, x(i))
            code.set(keys(0, i), ~key if self.descending else key)
            code.set(places(0, i), index_value(i))
        length, side = code.counter("length", 1), code.counter("side", 0)
        with code.loop("level", bits_of(size)), code.when(length < index_value(size)):
            run, old = code.index("run", length), code.index("old", side)
            with code.loop("pair", ceil_divide(size, 2 * run)) as pair:
                low = 2 * run * pair
                middle, high = dim_min(low + run, size), dim_min(low + 2 * run, size)
                left, right = code.counter("left", low), code.counter("right", middle)
                with code.loop("k", dim_min(high - low, count)) as k:
                    a = code.index("a", left)
                    b = code.index("b", apply("min", right, index_value(size - 1)))
                    is_less = (right < index_value(high)) & (keys(old, b) < keys(old, a))
                    is_right = code.variable("is_right", is_less | left.eq(index_value(middle)))
                    source = code.index("source", select(is_right, right, left))
                    for array in (keys, places):
                        code.set(array(1 - old, low + k), array(old, source))
                    code.set(left, left + cast(~is_right, "int64"))
                    code.set(right, right + cast(is_right, "int64"))
            code.set(length, length * 2)
            code.set(side, 1 - side)
        last = code.index("last", side)
        with code.loop("j", count) as j:
            code.set(out(j), places(last, j))


order = Primitive("internal.order", Order)


class Search(Serial):
    """How many elements of a sorted row are less than `value`, or with `right` not greater."""

    core_ranks = (1, 0)
    row: Operand
    value: Operand
    right: Flag = False

    def infer(self) -> TensorType:
        common_dtype(self.args, SORTABLE)
        return TensorType(self.batch(), "int64")

    def reference(self, row: Array, value: Array) -> Any:
        value = value[..., None]
        return np.sum(~(row > value if self.right else row >= value), -1)

    def cycles(self) -> Dim:
        return _CYCLES

    def write(self, code: LoopWriter, out: Elements, row: Elements, value: Elements) -> None:
        low, high = code.counter("low", 0), code.counter("high", row.shape[0])
        with code.loop("step", bits_of(row.shape[0] + 1)), code.when(low < high):
            middle = code.index("middle", (low + high) >> 1)
            is_past = row(middle) > value() if self.right else row(middle) >= value()
            code.set(low, select(is_past, low, index_value(middle + 1)))
            code.set(high, select(is_past, index_value(middle), high))
        code.set(out(), low)


search = Primitive("internal.search", Search)
