import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import symbol
from tests.ops.running import both_runners, function_of, tensor, value


@both_runners
def test_a_plain_fill_value_is_not_rounded_on_the_way(runner):
    def fills(x):
        return op.full((1,), 0.1, "float64"), op.full_like(x, 2**60 + 1, "int64")

    assert [y.item() for y in value(runner, fills, np.ones(1, "float32"))] == [0.1, 2**60 + 1]


def test_default_dtypes():
    mask = tensor(2, dtype="bool")
    made = [op.full(2, 1.0), op.full(2, 1), op.full(2, True), op.full_like(mask, 1)]
    assert [x.dtype for x in made] == ["float32", "int64", "bool", "bool"]
    ranges = [op.arange(3), op.arange(3.0), op.arange(0, "n", 2.0)]
    assert [x.dtype for x in ranges] == ["int64", "float32", "float32"]


@both_runners
def test_shape_of_is_both_a_tensor_and_a_shape(runner):
    x = tensor("n", 3)
    shape = op.shape_of(x)
    assert op.ones(shape).shape == (symbol("n"), 3)
    run = function_of(runner, [x], [op.prod(shape), op.ones(shape), op.shape_of(op.sum(x))])
    gs.testing.assert_allclose(run(np.zeros((2, 3))), (6, np.ones((2, 3)), []))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: op.arange(0, 3, 0), "other than zero"),
        (lambda: op.arange(0, "n", 0.5), "cannot count"),
        (lambda: op.arange(float("inf")), "cannot count"),
        (lambda: op.full((2,), tensor(2)), r"scalar, not float32\[2\]"),
        (lambda: op.full((2,), 1.5, "int32"), "int32 cannot hold 1.5"),
        (lambda: op.zeros((2, -1)), "negative"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(gs.Error, match=message):
        build()
