"""Inputs that find the errors of a floating-point function, and the measures of those errors."""

import numpy as np


def any_floats(dtype, count=30_000, seed=0):
    """Random bits, so that every binade is as likely."""
    values = np.frombuffer(np.random.default_rng(seed).bytes(8 * count), dtype)[:count]
    return values[np.isfinite(values)]


def around(centres, dtype, steps=40):
    """The floats nearest to each of `centres`, and their negatives."""
    integer = dtype.replace("float", "int")
    bits = np.array(centres, dtype).view(integer)[:, None] + np.arange(-steps, steps + 1)
    values = bits.astype(integer).view(dtype).ravel()
    return np.concatenate([values, -values])


def specials(dtype):
    info = np.finfo(dtype)
    values = np.array([0, info.tiny, 0.5, 1, 1.5, 2, 3, 2**23 + 1, info.max, np.inf, np.nan], dtype)
    return np.concatenate([values, -values])


def subnormals(dtype):
    fraction = np.finfo(dtype).nmant
    bits = [(1 << shift) + odd for shift in range(fraction) for odd in (0, 1)]
    return np.array([*bits, (1 << fraction) - 1], dtype.replace("float", "int")).view(dtype)


def dense(dtype, count=30_000):
    """Normal numbers of every size, thickest where functions bend, and the special values."""
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    parts = [
        any_floats(dtype, count),
        rng.normal(size=count),
        rng.uniform(-1.1, 1.1, count) * np.log(info.max),
        rng.normal(size=count) * 2 ** rng.uniform(-30, 30, count),
        around([1, 2**0.5, 2**-0.5, 2**24, np.log(info.max), np.log(info.tiny)], dtype),
        specials(dtype),
    ]
    values = np.concatenate(parts).astype(dtype)
    return values[(values == 0) | ~(abs(values) < info.tiny)]


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def precisely(function, *arrays):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.longdouble) for x in arrays))


def assert_same(actual, expected):
    """Equal to the bit, except that any NaN is as good as another."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def assert_within(ulps, actual, exact):
    """Normal results are close, subnormal ones may be flushed, and the rest are exact."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(actual[special], rounded[special])
    actual, exact = actual[~special], exact[~special]
    last_place = np.ldexp(np.longdouble(info.eps), np.frexp(exact)[1] - 1)
    allowed = np.where(abs(exact) < info.tiny, info.tiny, ulps * last_place)
    assert (abs(actual - exact) / allowed).max(initial=0) <= 1
