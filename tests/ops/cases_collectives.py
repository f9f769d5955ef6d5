"""Rows for annotations and exchanges, on one rank. tests/parallel runs them on several."""

import numpy as np

from gradsmith.ir import const
from gradsmith.ops import op
from tests.ops.table import Case

BOUNDS = const(np.array([0, 3]))

CASES = [
    Case(op.shard, ["f32[n, 3]"], {"axes": ("dp", "mp")}, expect=lambda x: x),
    Case(op.all_reduce, ["f32[n, 3]"], expect=lambda x: x),
    *(
        Case(each, ["f32[3, n]"], call=lambda x, each=each: each(x, BOUNDS, 3), expect=lambda x: x)
        for each in (op.all_gather, op.reduce_scatter)
    ),
]
