"""Samplers, as formulas of the counter-based generator."""

import math
from typing import Any

import ml_dtypes

from gradsmith.frontends.formulas import span, top_k
from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ops import op
from gradsmith.ops.nn.dropout import random_bits
from gradsmith.ops.nn.gamma import log_gamma_draw

_RADIX, _DIGITS = 16, 10
_KEYS = _RADIX**_DIGITS  # sort keys are below this: enough that ties bias nothing measurably
_LOG_RANGE = 1024.0  # beyond the logarithm of any float64 weight over an exponential draw
_FEW_PICKS = 16  # up to here, a pass for each pick costs less than sorting
_ATTEMPTS = 8  # each is rejected less than once in 20, so all are less than once in 10**10
MOST_CATEGORIES = 1 << 24
finfo: Any = ml_dtypes.finfo  # NumPy's does not know bfloat16


def significant_bits(dtype: str) -> int:
    return int(finfo(dtype).nmant) + 1


def uniform(shape: Shape, dtype: str) -> Expr:
    """In [0, 1), on a grid that `dtype` holds exactly, so that no draw rounds up to 1."""
    steps = 1 << significant_bits(dtype)
    if dtype == "float64":
        return (random_bits(shape) % steps).astype(dtype) * (1 / steps)
    draws: Expr = op.nn.uniform(shape)
    return draws if dtype == "float32" else op.floor(draws * steps) * (1 / steps)


def open_uniform(shape: Shape) -> Expr:
    """float64 in (0, 1), for transforms that are infinite at the ends."""
    return ((random_bits(shape) % (1 << 52)).astype("float64") + 0.5) * 2.0**-52


def exponential(shape: Shape) -> Expr:
    """Positive float64 draws of mean 1."""
    return -op.log(open_uniform(shape))


def normal(shape: Shape, dtype: str) -> Expr:
    """The Box-Muller transform. A draw is below 1, so the logarithm is finite."""
    radius = op.sqrt(-2 * op.log1p(-uniform(shape, dtype)))
    return radius * op.cos(uniform(shape, dtype) * (2 * math.pi))


def log_gamma(concentration: Expr) -> Expr:
    """The logarithms of float64 gamma draws, which do not underflow at a small `concentration`.

    Marsaglia and Tsang's method (2000) draws for one more, and a uniform factor takes that back.
    """
    alpha = op.stop_gradient(concentration)
    shape, centre = (*alpha.shape, _ATTEMPTS), op.expand_dims(alpha, -1) + 2 / 3
    noise = normal(shape, "float64")
    root = op.maximum(1 + noise / op.sqrt(9 * centre), 1e-100)
    log_cube = 3 * op.log(root)
    log_chance = noise * noise / 2 + centre * (1 - root * root * root + log_cube)
    first = op.argmax((-exponential(shape) < log_chance).astype("int32"), -1, True)
    accepted = op.gather_elements(op.log(centre) + log_cube, first, -1)
    draws = op.reshape(accepted, alpha.shape) - exponential(alpha.shape) / alpha
    return log_gamma_draw(draws, concentration)


def integers(shape: Shape, first: int, last: int) -> Expr:
    """int64 draws from `first` to `last`, both included."""
    bits, count = random_bits(shape), last - first + 1
    if count < 1 << 63:
        return bits % count + first
    # The count is no int64. What falls outside wraps around into the range.
    wrapped = bits - (count - (1 << 64))
    return op.where((bits >= first) & (bits <= last), bits, wrapped)


def permutation(size: Dim) -> Expr:
    return op.reshape(_argsort(random_bits((1, size)) % _KEYS), (size,))


def with_replacement(weights: Expr, count: Dim) -> Expr:
    """`count` categories for each row of float64 `weights`, by bisecting their running sum."""
    rows, size = weights.shape
    sums = op.running_sum(weights, 1)
    targets = open_uniform((rows, count)) * span(sums, 1, size - 1, 1)
    found: Expr = op.zeros((rows, count), "int64")
    most = size if isinstance(size, int) else MOST_CATEGORIES
    for step in (1 << bit for bit in reversed(range((most - 1).bit_length()))):
        # Past the end `gather` reads the total, which no target exceeds.
        is_short = op.gather(sums, [_row_numbers(sums), found + (step - 1)]) < targets
        found = op.where(is_short, found + step, found)
    return found


def without_replacement(weights: Expr, count: Dim) -> Expr:
    """The first `count` of each row to arrive in a race of exponentials whose rates are `weights`
    (Efraimidis and Spirakis, 2006). Categories of weight 0 come last."""
    times = op.log(exponential(weights.shape)) - op.log(weights)
    times = op.where(times < _LOG_RANGE, times, _LOG_RANGE - 1)
    if isinstance(count, int) and count <= _FEW_PICKS:
        return top_k(times, count, 1, largest=False)[1]
    keys = (times + _LOG_RANGE) * (_KEYS / (2 * _LOG_RANGE))
    return span(_argsort(keys.astype("int64")), 1, 0, count)


def _row_numbers(x: Expr) -> Expr:
    return op.expand_dims(op.iota(x.shape[0]), 1)


def _argsort(keys: Expr) -> Expr:
    """The order of each row of keys below `_KEYS`: a radix sort, least significant digit first."""
    rows, size = keys.shape
    row, column, zeros = _row_numbers(keys), op.iota(size), op.zeros(keys.shape, "int64")
    order: Expr = op.broadcast_to(column, keys.shape)
    for _ in range(_DIGITS):
        digits = keys % _RADIX
        buckets = op.equal(op.expand_dims(digits, 1), op.expand_dims(op.iota(_RADIX), 1))
        counts = op.running_sum(op.reshape(buckets.astype("int64"), (rows, _RADIX * size)), 1)
        places = op.gather(counts, [row, digits * op.dim_value(size, "int64") + column]) - 1
        keys, order = (op.scatter(zeros, [row, places], x) for x in (keys // _RADIX, order))
    return order
