"""A few of the random scripts that `make fuzz-jit` checks."""

import pytest

from tests.capture.fuzz import check


@pytest.mark.parametrize("seed", [0, 1])
def test_a_random_script_is_the_same_as_eager(seed):
    assert check(seed) > 0
