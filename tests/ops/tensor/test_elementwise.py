import numpy as np

from gradsmith import op
from gradsmith.testing import assert_allclose
from tests.ops.running import both_runners, slopes, value


@both_runners
def test_clip_passes_the_gradient_on_its_bounds(runner):
    x = np.array([-1.0, 0, 3, 6, 7])
    assert_allclose(slopes(runner, op.clip, x, 0.0, 6.0), ([0, 1, 1, 1, 0], 1, 1))


@both_runners
def test_clip_keeps_nan(runner):
    assert_allclose(value(runner, lambda x: op.clip(x, 0, 6), [np.nan, np.inf]), [np.nan, 6])


@both_runners
def test_sigmoid_is_accurate_in_its_tail(runner):
    x = np.array([-80, -30], "float32")
    assert_allclose(value(runner, op.sigmoid, x), np.exp(x), rtol=1e-6, atol=0)
    assert_allclose(slopes(runner, op.sigmoid, x)[0], np.exp(x), rtol=1e-6, atol=0)
