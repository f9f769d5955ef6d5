"""Samplers, as formulas of the counter-based generator."""

import math
from collections.abc import Callable

from gradsmith.frontends.formulas import span
from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ir.dtypes import finfo
from gradsmith.ops import op
from gradsmith.ops.nn.dropout import random_bits
from gradsmith.ops.nn.gamma import log_gamma_draw

_ATTEMPTS = 8  # each is rejected less than once in 20, so all are less than once in 10**10
_COUNT_ATTEMPTS = 20  # likewise, for those that are rejected three times in ten
_SMALL_MEAN, _SMALL_COUNTS = 10, 48  # below that mean, a higher count has a chance under 1e-17
MOST_CATEGORIES = 1 << 24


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


def poisson(rate: Expr) -> Expr:
    """float64 counts. From a mean of 10, by Hörmann's transformed rejection (PTRS, 1993)."""
    mean = op.expand_dims(rate, -1)
    small = _by_inversion(-mean, mean / (_counts() + 1))
    mean = op.maximum(mean, _SMALL_MEAN)
    b = 0.931 + 2.53 * op.sqrt(mean)
    hat = (0.02483 * b - 0.059, b, mean + 0.43, 1.1239 + 1.1328 / (b - 3.4))
    large = _by_rejection(*hat, lambda k: k * op.log(mean) - mean - op.lgamma(k + 1))
    return op.where(rate < _SMALL_MEAN, small, large)


def binomial(trials: Expr, chance: Expr) -> Expr:
    """float64 counts. From a mean of 10, by Hörmann's transformed rejection (BTRS, 1993)."""
    rarer = op.minimum(chance, 1 - chance)
    n, p = op.expand_dims(trials, -1), op.expand_dims(rarer, -1)
    odds = p / (1 - p)
    small = _by_inversion(n * op.log1p(-p), op.maximum(n - _counts(), 0) / (_counts() + 1) * odds)
    spread, mode = op.sqrt(n * p * (1 - p)), op.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread

    def log_weight(k: Expr) -> Expr:
        inside = k * op.log(odds) - op.lgamma(k + 1) - op.lgamma(n - k + 1)
        return op.where(k <= n, inside, -math.inf)

    hat = (0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, (2.83 + 5.1 / b) * spread)
    large = _by_rejection(*hat, lambda k: log_weight(k) - log_weight(mode))
    rare = op.minimum(op.where(trials * rarer < _SMALL_MEAN, small, large), trials)
    return op.where(chance > 0.5, trials - rare, rare)


def _counts() -> Expr:
    return op.iota(_SMALL_COUNTS).astype("float64")


def _by_inversion(log_first: Expr, ratios: Expr) -> Expr:
    """Counts from the chance of 0, and the ratio of each next chance along the last axis."""
    logs = op.concat([log_first, op.log(ratios)], -1)
    cumulative = op.running_sum(op.exp(op.running_sum(logs, -1)), -1)
    return op.sum((cumulative < open_uniform(log_first.shape)).astype("float64"), -1)


def _by_rejection(
    a: Expr, b: Expr, centre: Expr, height: Expr, log_chance: Callable[[Expr], Expr]
) -> Expr:
    """The first accepted of several proposals, along the last axis, under Hörmann's hat."""
    shape = (*b.shape[:-1], _COUNT_ATTEMPTS)
    u = open_uniform(shape) - 0.5
    edge = 0.5 - op.abs(u)
    k = op.floor((2 * a / edge + b) * u + centre)
    level = op.log(open_uniform(shape) * height / (a / (edge * edge) + b))
    first = op.argmax(((k >= 0) & (level <= log_chance(k))).astype("int32"), -1, True)
    return op.reshape(op.maximum(op.gather_elements(k, first, -1), 0), shape[:-1])


def integers(shape: Shape, first: int, last: int) -> Expr:
    """int64 draws from `first` to `last`, both included."""
    bits, count = random_bits(shape), last - first + 1
    if count < 1 << 63:
        return bits % count + first
    # The count is no int64. What falls outside wraps around into the range.
    wrapped = bits - (count - (1 << 64))
    return op.where((bits >= first) & (bits <= last), bits, wrapped)


def permutation(size: Dim) -> Expr:
    return op.argsort(random_bits((size,)), dtype="int64")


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
    return op.topk(times, count, 1, "indices", largest=False, dtype="int64")


def _row_numbers(x: Expr) -> Expr:
    return op.expand_dims(op.iota(x.shape[0]), 1)
