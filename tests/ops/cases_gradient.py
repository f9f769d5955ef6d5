"""Rows for the ops that stand for gradients."""

import numpy as np

from gradsmith import op
from tests.ops.table import Case


def squared(x):
    """A rule that is the true one, since the table compares it with differences."""
    y = op.grad.placeholder(op.stop_gradient(x * x))
    dy = op.grad.placeholder(y)
    return op.grad.custom([y], [x], [dy], [dy * x * 2])


CASES = [
    Case(op.grad.placeholder, ["f32[n]"], expect=lambda x: x),
    Case(op.grad.custom, ["f64[n]"], call=squared, expect=lambda x: x * x),
    Case(op.grad.watch, ["f32[n]"], {"tag": 1}, expect=lambda x: x),
    Case(
        op.grad.vjp,
        ["f64[n]", "f64[n]"],
        call=lambda x, seed: op.grad.vjp([op.sin(x)], [x], [seed]),
        expect=lambda x, seed: np.cos(x) * seed,
    ),
]
