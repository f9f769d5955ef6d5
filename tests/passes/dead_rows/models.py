"""Random models over tokens, whose losses leave rows out in every way that the pass knows."""

import math

import numpy as np

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Tuple
from gradsmith.ir.dims import symbol

WIDTH, HEADS, CLASSES = 8, 2, 5


class TokenModel:
    def __init__(self, rng):
        self.rng, self.weights = rng, []
        self.rows = tuple(symbol(name) if rng.random() < 0.6 else n for name, n in SIZES.items())
        self.x = gs.Var("x", gs.TensorType((*self.rows, WIDTH), "float64"))
        self.mask = gs.Var("mask", gs.TensorType(self.rows, "int64"))
        self.labels = gs.Var("labels", gs.TensorType(self.rows, "int64"))
        h = self.linear(self.x)
        for _ in range(rng.randint(1, 5)):
            h = rng.choice(LAYERS)(self, h)
        loss = sum(rng.choice(LOSSES)(self, h) for _ in range(rng.choice([1, 1, 2])))
        wrt = [*self.weights, *[self.x] * (rng.random() < 0.3)]
        self.params = (self.x, self.mask, self.labels, *self.weights)
        self.result = Tuple([loss, *gs.grad(loss, wrt)])

    def weight(self, *shape):
        self.weights.append(gs.Var(f"w{len(self.weights)}", gs.TensorType(shape, "float64")))
        return self.weights[-1]

    def linear(self, h, width=WIDTH):
        return op.matmul(h, self.weight(h.shape[-1], width)) + self.weight(width)

    def values(self, rng, share):
        """Arguments in which about `share` of the tokens are real, and of the labels count."""
        rows = tuple(SIZES.values())
        found = {w: rng.standard_normal(w.shape) / 2 for w in self.weights}
        found[self.x] = rng.standard_normal((*rows, WIDTH))
        found[self.mask] = (rng.random(rows) < share).astype("int64")
        counted = rng.random(rows) < share
        found[self.labels] = np.where(counted, rng.integers(CLASSES, size=rows), -100)
        return found


SIZES = {"b": 3, "s": 6}


def residual(m, h):
    return h + m.linear(m.rng.choice([op.nn.gelu, op.nn.silu, op.tanh])(m.linear(h, 12)))


def normalized(m, h):
    return op.nn.layer_norm(h, m.weight(WIDTH), m.weight(WIDTH), [-1])


def unit_length(m, h):
    """It is NaN on a row of zeros."""
    return h / op.sqrt(op.sum(h * h, -1, True)) * m.weight(WIDTH)


def dropped(m, h):
    return op.nn.keyed_dropout(h, gs.const(len(m.weights), "int64"), 0.3)[0]


def with_positions(m, h):
    return h * op.cos(op.expand_dims(op.iota(m.rows[1]).astype("float64"), 1) * m.weight(WIDTH))


def flattened(m, h):
    return op.reshape(m.linear(op.reshape(h, (math.prod(m.rows), WIDTH))), h.shape)


def time_first(m, h):
    return op.permute_dims(m.linear(op.permute_dims(h, (1, 0, 2))), (1, 0, 2))


def mixed_over_tokens(m, h):
    return m.rng.choice([h - op.mean(h, 1, True), op.cumsum(h, 1)])


def rotated(m, h):
    first, second = op.split(h, 2, 2)
    return op.concat([-second, first], 2)


def attention(m, h):
    q, k, v = (op.reshape(m.linear(h), (*m.rows, HEADS, WIDTH // HEADS)) for _ in "qkv")
    seen = op.reshape(m.mask, (m.rows[0], 1, 1, m.rows[1])) > 0
    low = op.where(seen, gs.const(0, "float64"), m.rng.choice([-1e300, -math.inf, -3.0]))
    bias = m.rng.choice([seen, seen, low, None])
    mixed = op.nn.attention(q, k, v, bias, causal_mask=m.rng.choice([None, "TopLeft"]))
    return h + m.linear(op.reshape(mixed, h.shape))


def _cross_entropy(logits, labels):
    rows = (math.prod(labels.shape),)
    log_probs = op.nn.log_softmax(op.reshape(logits, (*rows, CLASSES)))
    return op.nn.nll_loss(log_probs, op.reshape(labels, rows), reduction="sum", ignore_index=-100)


def _tokens(x, start, count):
    starts = (0, start, *[0] * (x.ndim - 2))
    return op.slice(x, starts, (x.shape[0], count, *x.shape[2:]), [1] * x.ndim)


def per_token(m, h):
    return _cross_entropy(m.linear(h, CLASSES), m.labels)


def next_token(m, h):
    length = m.rows[1] - 1
    return _cross_entropy(_tokens(m.linear(h, CLASSES), 0, length), _tokens(m.labels, 1, length))


def one_token(m, h):
    place = m.rng.choice([0, m.rows[1] - 1])
    return _cross_entropy(m.linear(_tokens(h, place, 1), CLASSES), _tokens(m.labels, 0, 1))


def pooled(m, h):
    mask = op.broadcast_to(op.expand_dims(m.mask, 2), h.shape).astype("float64")
    return op.sum(op.tanh(op.sum(m.linear(h) * mask, 1)))


def filled(m, h):
    return op.sum(op.where(op.equal(m.mask, 0), 1, op.sum(op.sin(m.linear(h)), 2)))


LAYERS = (
    *(residual, normalized, unit_length, dropped, with_positions, flattened, time_first),
    *(mixed_over_tokens, rotated, attention, attention, attention),
)
LOSSES = (per_token, next_token, one_token, pooled, filled)
