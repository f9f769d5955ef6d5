"""A move that leaves some rows of a product, and of what follows it, unread."""

import copy

import gradsmith as gs
from tests.fuzz.moves import move

op = gs.op


@move(3, rank=2)
def masked_rows(b, x):
    inner = copy.copy(b)
    inner.values = [op.matmul(x, b.fresh((x.shape[-1], b.size()), x.dtype))]
    for _ in range(b.random.randint(0, 4)):
        inner.values += inner.moved(inner.pick())
    y = inner.values[-1]
    leading = b.random.randint(1, max(y.ndim - 1, 1))
    marks = b.fresh((*y.shape[:leading], *[1] * (y.ndim - leading)), "int32")
    mask = marks > b.random.choice((-7, -4, 0, 0, 4, 6))
    return op.where(mask, y, b.like((), y.dtype)) if b.chance(0.7) else y * mask.astype(y.dtype)
