"""Primitives that the compiler inserts to update only some rows of a table."""

import numpy as np

from gradsmith.errors import ShapeError
from gradsmith.ir import Array, Dim, TensorType, TupleType
from gradsmith.ir.dims import ceil_divide
from gradsmith.loops.scalars import Scalar, apply, cast, index_value, select
from gradsmith.loops.writer import Elements, LoopWriter
from gradsmith.ops.attributes import Int, Operand, Operands
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Primitive, Rules, common_dtype
from gradsmith.ops.primitives.indexed import clamped
from gradsmith.ops.serial import Serial, bits_of

_DIGIT_BITS = 11  # the counts of one digit then fit in L1
_CYCLES = 12  # for each element and digit


class FirstOccurrence(Serial):
    """For each index into an axis of `size`, the position of the first that addresses its row."""

    core_ranks = (1,)
    x: Operand
    size: Int

    def infer(self) -> TensorType:
        common_dtype(self.args, ("int32", "int64"))
        if self.x.ndim != 1 or self.size < 1:
            raise ShapeError(f"takes a vector and a positive size, not {self.x.type}, {self.size}")
        return TensorType(self.x.shape, "int64")

    def reference(self, x: Array) -> Array:
        _, first, groups = np.unique(np.clip(x, 0, self.size - 1), True, True)
        return np.asarray(first[groups])

    def _digits(self) -> int:
        return max(int(ceil_divide(bits_of(self.size), _DIGIT_BITS)), 1)

    def cycles(self) -> Dim:
        return _CYCLES * self._digits() * self.x.shape[0]

    def write(self, code: LoopWriter, out: Elements, x: Elements) -> None:
        """An LSD radix sort, which is stable, so that each run starts with its first."""
        (count,), digits = x.shape, self._digits()
        radix = 1 << int(ceil_divide(bits_of(self.size), digits))
        keys, places = (code.array(name, "int64", (2, count)) for name in ("keys", "places"))
        starts = code.array("starts", "int64", (radix,))
        with code.loop("i", count) as i:
            code.set(keys(0, i), apply("max", apply("min", cast(x(i), "int64"), self.size - 1), 0))
            code.set(places(0, i), index_value(i))
        for number in range(digits):
            old, new, unit = number % 2, 1 - number % 2, radix**number
            with code.loop("digit", radix) as digit:
                code.set(starts(digit), 0)
            with code.loop("i", count) as i:
                tally = starts(code.index("key", keys(old, i)) // unit % radix)
                code.set(tally, tally + 1)
            total = code.counter("total", 0)
            with code.loop("digit", radix) as digit:
                tally = code.variable("tally", starts(digit))
                code.set(starts(digit), total)
                code.set(total, total + tally)
            with code.loop("i", count) as i:
                key = code.index("key", keys(old, i))
                free = code.index("free", starts(key // unit % radix))
                code.set(keys(new, free), index_value(key))
                code.set(places(new, free), places(old, i))
                code.set(starts(key // unit % radix), index_value(free + 1))
        side, previous, first = digits % 2, code.counter("previous", -1), code.counter("first", 0)
        with code.loop("i", count) as i:
            code.set(first, select(previous.eq(keys(side, i)), first, places(side, i)))
            code.set(previous, keys(side, i))
            code.set(out(code.index("place", places(side, i))), first)


first_occurrence = Primitive("internal.first_occurrence", FirstOccurrence)


class AssignRows(Rules):
    """`tables`, all of one shape, each with its `values` in the place of `table[rows]`.

    `first` is the `first_occurrence` of `rows`, whose repeats are left out.
    """

    kind = Kind.SCATTER
    tables: Operands
    values: Operands
    rows: Operand
    first: Operand

    def infer(self) -> TupleType:
        shape = self.tables[0].shape
        for table, value in zip(self.tables, self.values, strict=True):
            assert table.shape == shape and table.dtype == value.dtype
            assert value.shape == (*self.rows.shape, *shape[1:])
        return TupleType(table.type for table in self.tables)

    def position(self, index: Scalar) -> Dim:
        """The row that an element of `rows` addresses, just as `gather` finds it."""
        return clamped(index, self.tables[0].shape[0])

    def reference(self, *arrays: Array) -> list[Array]:
        *both, rows, first = arrays
        tables, values = [x.copy() for x in both[: len(self.tables)]], both[len(self.tables) :]
        kept = first == np.arange(len(first))
        for table, value in zip(tables, values, strict=True):
            table[np.clip(rows[kept], 0, len(table) - 1)] = value[kept]
        return tables


assign_rows = Primitive("internal.assign_rows", AssignRows)
