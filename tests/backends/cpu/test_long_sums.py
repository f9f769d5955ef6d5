import numpy as np
import pytest

from gradsmith import op
from tests.ops.running import compiled, function_of, interpreted, slopes, tensor, value

LONG = 3_000_001


@pytest.mark.parametrize("runner", [interpreted, compiled])
def test_a_running_sum_and_its_gradient(runner):
    x, expected = np.full(LONG, 0.1, "float32"), np.arange(1, LONG + 1) * 0.1
    np.testing.assert_allclose(value(runner, op.cumsum, x), expected, 1e-6)
    (dx,) = slopes(runner, lambda x: op.cumsum(x) * 0.1, x)
    np.testing.assert_allclose(dx[::-1], expected, 1e-6)


@pytest.mark.parametrize(
    ("declared", "shape", "axes"),
    [
        ((2, LONG), (2, LONG), (1,)),
        (("n", "m"), (2, LONG), (1,)),
        (("n", "m"), (2, LONG), (0, 1)),
        ((2, "m", 3), (2, LONG // 3, 3), (1, 2)),
        (("n", 2), (LONG, 2), (0,)),
        ((2, LONG // 2, 2), (2, LONG // 2, 2), (1,)),
        (("n", "m", "c"), (2, LONG // 2, 3), (1,)),
        (("n", "m", "k", 2), (2, LONG // 6, 3, 2), (1, 2)),
        (("n", "m", "k", 2), (2, 3, LONG // 6, 2), (1, 2)),
    ],
)
def test_long_sums(declared, shape, axes):
    x, data = tensor(*declared), np.full(shape, 0.1, "float32")
    # The flip keeps two summed loops from merging into one.
    run = function_of(compiled, [x], op.sum(op.flip(x, 1) if len(axes) > 1 else x, axes))
    np.testing.assert_allclose(run(data), data.sum(axes, "float64"), 5e-5)
    data.flat[5] = np.inf
    np.testing.assert_allclose(run(data), data.sum(axes, "float64"), 5e-5)


def test_a_middle_axis_is_summed_whole_around_the_end_of_a_run():
    x = tensor("n", "m", "c")
    run = function_of(compiled, [x], op.sum(x, 1))
    for length in (0, 1, 4096, 4097, 8192, 9000):
        data = np.random.default_rng(length).integers(-9, 9, (3, length, 19)).astype("float32")
        np.testing.assert_array_equal(run(data), data.sum(1))
