import numpy as np
import pytest

from gradsmith.ir.dims import Counter, symbol
from gradsmith.loops.indexing import delinearize, linearize


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 3, 1, 4), (2, 3, 4)])
def test_offsets_count_in_row_major_order(shape):
    for flat, at in enumerate(np.ndindex(shape)):
        assert (linearize(at, shape), delinearize(flat, shape)) == (flat, at)


def test_a_symbolic_round_trip_leaves_no_division():
    shape = (symbol("n"), 3, symbol("m"))
    at = tuple(Counter(f"i{axis}", size).dim for axis, size in enumerate(shape))
    assert delinearize(linearize(at, shape), shape) == at
