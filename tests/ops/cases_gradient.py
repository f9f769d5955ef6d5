"""Rows for the ops that stand for gradients."""

import numpy as np

from gradsmith import op
from tests.ops.table import Case

CASES = [
    Case(op.grad.watch, ["f32[n]"], {"tag": 1}, expect=lambda x: x),
    Case(
        op.grad.vjp,
        ["f64[n]", "f64[n]"],
        call=lambda x, seed: op.grad.vjp([op.sin(x)], [x], [seed]),
        expect=lambda x, seed: np.cos(x) * seed,
    ),
]
