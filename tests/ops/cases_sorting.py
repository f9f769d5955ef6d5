"""Rows for sorting."""

import numpy as np

from gradsmith import op
from tests.ops.table import Case, among


def falling(x, axis):
    return np.argsort(-x.astype(np.float64), axis, kind="stable")


def best(x, k, axis):
    places = falling(x, axis).take(range(k), axis)
    return np.take_along_axis(x, places, axis), places


CASES = [
    Case(op.sort, ["f32[n, m]"], {"axis": 0}, expect=lambda x: np.sort(x, 0)),
    Case(op.argsort, ["i8[3, n]"], {"descending": True}, expect=lambda x: falling(x, 1)),
    Case(
        op.argsort,
        [among("f64[m, n]", -np.inf, -1, -0.0, 0, 1e-310, -1e-310, np.inf, np.nan, -np.nan)],
        {"dtype": "int64"},
        expect=lambda x: np.argsort(x, kind="stable"),
    ),
    Case(op.topk, ["f32[n, m + 2]"], {"k": 3}, expect=lambda x: best(x, 3, 1)),
    Case(
        op.topk,
        ["i64[n + m, 2]"],
        {"k": "m", "axis": 0, "largest": False, "ret_type": "indices"},
        expect=lambda x, *, m: best(-x, m, 0)[1],
    ),
]
