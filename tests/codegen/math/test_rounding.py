import numpy as np
import pytest

from gradsmith.ir.dtypes import HALVES, numpy_dtype
from tests.codegen.math.machines import DTYPES, MACHINES
from tests.codegen.math.samples import around, assert_same, dense


def every(half):
    return np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(half))


@MACHINES
@DTYPES
@pytest.mark.parametrize("name", ["floor", "ceil", "round"])
def test_rounding_to_integers(run, dtype, name):
    whole = 2.0 ** np.finfo(dtype).nmant
    x = np.concatenate([dense(dtype), around([0.5, 1.5, 2.5, whole / 2, whole, whole * 2], dtype)])
    assert_same(run(name, x), getattr(np, name)(x))


@MACHINES
@pytest.mark.parametrize("half", HALVES)
def test_every_half_widens_exactly(run, half):
    assert_same(run("astype", every(half), to="float32"), every(half).astype(np.float32))


@MACHINES
@pytest.mark.parametrize("half", HALVES)
def test_narrowing_rounds_to_even_at_every_boundary(run, half):
    exact = every(half).astype(np.float32)
    steps = np.unique(abs(exact[np.isfinite(exact)])).astype(np.float64)
    steps = np.append(steps, 2 * steps[-1] - steps[-2])  # where the next would be, past overflow
    ties = around((steps[:-1] + steps[1:]) / 2, "float32", steps=1)
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([exact, ties, nans, dense("float32")])
    with np.errstate(all="ignore"):
        expected = x.astype(numpy_dtype(half))
    assert_same(run("astype", x, to=half), expected)
