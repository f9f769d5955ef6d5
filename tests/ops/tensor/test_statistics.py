import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, postorder
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.testing import assert_allclose
from tests.ops.running import both_runners, function_of, slopes, tensor, value


@both_runners
def test_logsumexp_of_infinite_rows(runner):
    def rows(x):
        return op.logsumexp(x, 1)

    x = np.array([[-np.inf, -np.inf], [-np.inf, 3], [1e4, 0], [np.inf, 0], [np.nan, 0]], "float32")
    assert_allclose(value(runner, rows, x), [-np.inf, 3, 1e4, np.inf, np.nan])
    assert_allclose(slopes(runner, rows, x[:3])[0], [[0, 0], [0, 1], [1, 0]])
    assert_allclose(value(runner, rows, x[:2, :0]), [-np.inf, -np.inf])


@both_runners
def test_ties_share_the_gradient_equally(runner):
    (dx,) = slopes(runner, lambda x: op.max(x, 1), [[2.0, 2, 1, 2], [0, 1, 0, 0]])
    assert_allclose(dx, [[1 / 3, 1 / 3, 0, 1 / 3], [0, 1, 0, 0]])


@both_runners
def test_variance_survives_a_large_mean(runner):
    assert value(runner, op.variance, np.array([-1, 1, -1, 1], "float32") + 1e6) == 1


@both_runners
def test_std_of_equal_values_has_a_zero_gradient(runner):
    assert_allclose(slopes(runner, op.std, [2.0, 2.0])[0], [0, 0])


@both_runners
def test_empty_axes(runner):
    x = tensor("n")
    results = function_of(runner, [x], [op.mean(x), op.any(x), op.all(x), op.cumsum(x)])([])
    assert_allclose(results, (np.nan, False, True, []))
    with pytest.raises(gs.Error, match="empty axis"):
        function_of(runner, [x], op.argmax(x))([])


def test_the_gradient_of_a_mean_divides_only_a_scalar():
    x = tensor("n", "m")
    nodes = postorder(gradients(op.sum(op.mean(x, 1)), [x]))
    assert [node.shape for node in nodes if isinstance(node, Call) and node.op is op.divide] == [()]


@pytest.mark.parametrize("name", ["mean", "variance", "std", "logsumexp"])
def test_integers_must_be_converted_first(name):
    with pytest.raises(TypeError, match=rf"^{name}: takes float32.* but got int32\[3\]"):
        getattr(op, name)(tensor(3, dtype="int32"))
