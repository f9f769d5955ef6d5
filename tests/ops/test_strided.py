import numpy as np
import pytest

from gradsmith.ir import const
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.strided import StridedView

VIEWS = [
    lambda a: a,
    lambda a: a.transpose(2, 0, 1),
    lambda a: a.reshape(5, 6).T,
    lambda a: a[1, 1:, None, 2:4],
    lambda a: a[..., ::2],
    lambda a: a[:, :, 3],
    lambda a: a[1, 2, 3, ...],
    lambda a: a.reshape(-1)[3:15].reshape(3, 4),
    lambda a: np.broadcast_to(a[0, 1], (2, 5)),
]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("take", VIEWS)
def test_a_view_shows_what_numpys_does(take, order):
    memory = np.arange(30, dtype="float32").reshape(2, 3, 5)
    base, expected = memory.transpose(np.argsort(order)).copy(), take(memory)
    strides = tuple(stride // 4 for stride in expected.strides)
    view = StridedView("view", "base", order, int(expected.flat[0]), expected.shape, strides)
    assert view.fits(base.shape)
    np.testing.assert_array_equal(view.of(base), expected, strict=True)
    np.testing.assert_array_equal(evaluate(view.expression(const(base))), expected, strict=True)
