import ml_dtypes
import numpy as np
import pytest

from gradsmith.testing import assert_allclose


def test_close_values_pass():
    assert_allclose([1 + 1e-8, 1e-8, np.nan, np.inf], [1, 0, np.nan, np.inf])
    assert_allclose((np.ones(2, ml_dtypes.bfloat16), (np.True_,)), [[1, 1.001], [True]], rtol=1e-2)


@pytest.mark.parametrize(
    ("actual", "desired", "message"),
    [
        ([1 + 1e-6], [1], "Not equal"),
        ([np.nan], [1], "nan location"),
        ([True], [False], "Not equal"),
        (np.ones((2, 1)), np.ones(2), r"shape \(2, 1\), not \(2,\)"),
        ((1, (2, 3)), (1, (2, 4)), "field 1 of field 1"),
        ((1, 2), (1,), "2 fields, not 1"),
    ],
)
def test_different_values_fail(actual, desired, message):
    with pytest.raises(AssertionError, match=message):
        assert_allclose(actual, desired)
