"""Rows for the ops that call loop functions."""

import numpy as np

import gradsmith as gs
from gradsmith.ops.call_tir import call_tir, run_loops
from tests.ops.table import Case, indices

PICK = gs.parse("""
@T.prim_func
def pick(x: T.Buffer(("n", "m")), columns: T.Buffer(("n",), "int32"), shift: T.int64):
    n = T.int64()
    m = T.int64()
    out = T.alloc_buffer((n,), "float32")
    T.check(R.check_index, columns, size=m)
    for i in T.parallel(n):
        j = T.index(T.int64(columns[i]))
        out[i] = x[i * m + j] + T.float32(shift)
    return out
""")

CASES = [
    Case(
        op,
        ["f32[n, m]", indices("i32[n]", "m")],
        call=lambda x, columns, op=op: op(PICK, [x, columns], ["n + 1"]),
        expect=lambda x, columns: x[np.arange(len(x)), columns] + len(x) + 1,
        wrt=(),
    )
    for op in (call_tir, run_loops)
]
