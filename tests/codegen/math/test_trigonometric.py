import mpmath
import numpy as np
import pytest

from tests.codegen.math.machines import DTYPES, MACHINES
from tests.codegen.math.samples import around, assert_within, dense, precisely

NAMES = pytest.mark.parametrize("name", ["sin", "cos"])


def nearly_quarter_turns(dtype):
    """In each binade, a float extremely near a multiple of `pi / 2`, by continued fractions."""
    info, found = np.finfo(dtype), []
    with mpmath.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            rest, before, best = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while (following := int(1 / rest) * best + before) < 2 << info.nmant:
                rest, before, best = mpmath.frac(1 / rest), best, following
            found.append(best * 2.0**exponent)
    return np.array(found, dtype)


@MACHINES
@DTYPES
@NAMES
def test_accuracy(run, dtype, name):
    x = np.random.default_rng(0).permutation(dense(dtype))  # large and small share vectors
    assert_within(4, run(name, x), precisely(getattr(np, name), x))


@pytest.fixture(scope="module", params=["float32", "float64"])
def hardest(request):
    first = around(np.arange(1, 100) * np.pi / 2, request.param, steps=1)
    return np.concatenate([first, nearly_quarter_turns(request.param)])


@MACHINES
@NAMES
def test_accuracy_where_the_reduction_cancels_most(run, hardest, name):
    exact = [float(getattr(mpmath, name)(x)) for x in hardest.tolist()]
    assert_within(4, run(name, hardest), np.array(exact))
