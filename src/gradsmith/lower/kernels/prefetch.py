"""Asking for memory before it is needed."""

from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import Load, Scalar, loads_of
from gradsmith.loops.statements import Pointer, Prefetch, Statement

LINE_BYTES = 64


def prefetch(value: Scalar, count: int) -> list[Statement]:
    """Ask for `count` elements from each that `value` loads."""
    return [
        Prefetch(Pointer(load.buffer, load.index + n))
        for load in ([value] if isinstance(value, Load) else loads_of(value))
        for n in range(0, count, LINE_BYTES // itemsize(load.buffer.dtype))
    ]
