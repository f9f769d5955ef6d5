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
    ],
)
def test_long_sums(declared, shape, axes):
    x, data = tensor(*declared), np.full(shape, 0.1, "float32")
    # The flip keeps two summed loops from merging into one.
    run = function_of(compiled, [x], op.sum(op.flip(x, 1) if len(axes) > 1 else x, axes))
    np.testing.assert_allclose(run(data), data.sum(axes, "float64"), 5e-5)
    data.flat[5] = np.inf
    np.testing.assert_allclose(run(data), data.sum(axes, "float64"), 5e-5)
