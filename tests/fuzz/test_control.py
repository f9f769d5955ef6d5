import pytest

from tests.fuzz.checking import TARGETS
from tests.fuzz.control import check


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
)
def test_loops_agree_with_their_unrolled_twins(seed):
    check(seed, list(TARGETS)[seed % len(TARGETS)])
