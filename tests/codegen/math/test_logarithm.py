import numpy as np
import pytest

from tests.codegen.math.machines import DTYPES, MACHINES
from tests.codegen.math.samples import (
    assert_same,
    assert_within,
    dense,
    pairs,
    precisely,
    specials,
    subnormals,
)


@MACHINES
@DTYPES
@pytest.mark.parametrize("name", ["log", "log1p"])
def test_accuracy(run, dtype, name):
    x = np.concatenate([dense(dtype), subnormals(dtype), -subnormals(dtype)])
    assert_within(2, run(name, x), precisely(getattr(np, name), x))


@MACHINES
@DTYPES
def test_power_accuracy_over_the_range_of_results(run, dtype):
    x = np.concatenate([abs(dense(dtype)), subnormals(dtype)])
    logarithms = np.random.default_rng(2).uniform(-1.1, 1.1, len(x)) * np.log(np.finfo(dtype).max)
    with np.errstate(divide="ignore"):
        y = (logarithms / np.log(x)).astype(dtype)
    assert_within(2, run("power", x, y), precisely(np.power, x, y))
    assert_within(2, run("power", -x, np.rint(y)), precisely(np.power, -x, np.rint(y)))


@MACHINES
@DTYPES
def test_power_special_cases(run, dtype):
    least = subnormals(dtype)[:1]
    x, y = pairs(np.concatenate([specials(dtype), least, -least]))
    assert_within(2, run("power", x, y), precisely(np.power, x, y))


@MACHINES
@DTYPES
def test_powers_that_are_floats_are_exact(run, dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(a, b, a**b) for a in range(-99, 100) for b in range(54) if abs(a**b) < limit]
    cases += [(a * a, 0.5, a) for a in range(1000)] + [(2, b, 2**b) for b in range(-126, 128)]
    x, y, expected = np.array(cases, dtype).T.copy()
    assert_same(run("power", x, y), expected)
