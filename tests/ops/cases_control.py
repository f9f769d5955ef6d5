"""Rows for loops and branches."""

import numpy as np

from gradsmith import op
from gradsmith.ir import Tuple
from tests.ops.table import Case, among, indices


def rnn(xs, h, w, u, b, *, reverse):
    def step(h, x):
        h = op.tanh(x @ w + h @ u + b)
        return h, h * 2

    return Tuple(op.scan(step, h, xs, reverse=reverse))


def unrolled_rnn(xs, h, w, u, b, reverse):
    ys = np.zeros((len(xs), *h.shape))
    for t in range(len(xs))[:: -1 if reverse else 1]:
        h = np.tanh(xs[t] @ w + h @ u + b)
        ys[t] = h * 2
    return h, ys


def swapped(a, b):
    for _ in range(3):
        a, b = b, np.sin(a) + b.sum()
    return a, b


def halved(x):
    while np.abs(x).max() > 0.1:
        x = np.sin(x) * 0.5
    return x


CASES = [
    *(
        Case(
            op.scan,
            ["f64[t, n, 3]", "f64[n, 2]", "f64[3, 2]", "f64[2, 2]", "f64[2]"],
            {"reverse": reverse},
            call=lambda *args, reverse=reverse: rnn(*args, reverse=reverse),
            expect=lambda *args, reverse=reverse: unrolled_rnn(*args, reverse),
        )
        for reverse in (False, True)
    ),
    Case(
        op.scan,
        ["f32[n]", "f32[n]"],
        call=lambda *pair: Tuple(
            op.scan(lambda c, _: ((c[1], op.sin(c[0]) + op.sum(c[1])), None), pair, length=3)[0]
        ),
        expect=swapped,
    ),
    Case(
        op.scan,
        ["f32[m, 3]", indices("i64[t, n]", "m")],
        call=lambda table, ids: op.scan(
            lambda total, i: (total + op.sum(op.square(op.take(table, i, 0))), None), 0.0, ids
        )[0],
        expect=lambda table, ids: np.square(table[ids]).sum(),
    ),
    *(
        Case(
            op.cond,
            [among("bool[]", taken), "f32[n, 3]", "f32[3]"],
            {"taken": taken},
            call=lambda p, x, w: op.cond(p, lambda x: op.tanh(x @ w), lambda x: op.sum(x, 1), x),
            expect=lambda p, x, w: np.tanh(x @ w) if p else x.sum(1),
        )
        for taken in (False, True)
    ),
    Case(
        op.while_loop,
        ["f64[n]"],
        call=lambda x: op.while_loop(
            lambda x: op.max(op.abs(x)) > 0.1, lambda x: op.sin(x) * 0.5, x, max_steps=20
        ),
        expect=halved,
    ),
]
