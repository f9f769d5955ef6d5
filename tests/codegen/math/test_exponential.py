import math

import numpy as np
import pytest

from tests.codegen.math.machines import DTYPES, MACHINES
from tests.codegen.math.samples import assert_same, assert_within, dense, precisely


@MACHINES
@DTYPES
@pytest.mark.parametrize("name", ["exp", "expm1", "tanh"])
def test_accuracy(run, dtype, name):
    x = dense(dtype)
    assert_within(4, run(name, x), precisely(getattr(np, name), x))


@MACHINES
@DTYPES
def test_erf_accuracy(run, dtype):
    x = dense(dtype)
    assert_within(4, run("erf", x), np.array([math.erf(each) for each in x.tolist()]))


@MACHINES
@DTYPES
def test_exp_is_one_at_zero_and_no_more_below_it(run, dtype):
    assert_same(run("exp", np.array([0, -0.0, -np.inf], dtype)), np.array([1, 1, 0], dtype))
    assert run("exp", -abs(dense(dtype)[:100_000])).max() == 1


@MACHINES
@DTYPES
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturates_at_exactly_one(run, dtype, name):
    y = run(name, np.append(np.linspace(0, 25, 100_000), np.inf).astype(dtype))
    assert y.max() == y[-2] == y[-1] == 1
