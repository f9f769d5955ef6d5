import itertools

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from tests.ops.running import both_runners, function_of, slopes, tensor, value

USES = {
    "take": lambda x, i: op.take(x, i),
    "take_backward": lambda x, i: op.grad.take_backward(i.astype("float32"), x, i),
    "gather_elements": lambda x, i: op.gather_elements(x, i),
    "scatter_elements": lambda x, i: op.scatter_elements(x, i, i.astype("float32")),
    "gather_nd": lambda x, i: op.gather_nd(x, op.expand_dims(i, 1)),
    "scatter_nd": lambda x, i: op.scatter_nd(x, op.expand_dims(i, 1), i.astype("float32"), "add"),
    "index_tensor": lambda x, i: op.index_tensor(x, [i]),
    "index_put": lambda x, i: op.index_put(x, [i], 1.0),
}


@both_runners
@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_is_an_error(use, runner):
    x, i = tensor("n"), tensor("m", dtype="int64", name="i")
    run = function_of(runner, [x, i], USES[use](x, i))
    run(np.ones(4), [-4, 3])
    for bad in (4, -5, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for size 4"):
            run(np.ones(4), np.array([0, bad]))
    with pytest.raises(gs.Error):
        run(np.ones(0), [0])


@both_runners
def test_a_label_does_not_wrap(runner):
    with pytest.raises(IndexError, match="label -1 is out of range for size 3"):
        value(runner, lambda i: op.one_hot(i, 1, 0, 3), [0, -1])


@both_runners
def test_one_take_backward_serves_every_size(runner):
    dy, x, i = tensor("m", "i", name="dy"), tensor("m", "n"), tensor("i", dtype="int32", name="i")
    run = function_of(runner, [dy, x, i], op.grad.take_backward(dy, x, i, axis=1))
    rng = np.random.default_rng(0)
    for rows, columns, count in itertools.product([0, 1, 3, 17, 300], [1, 2, 33], [0, 1, 5, 700]):
        gradient = rng.integers(-9, 9, (rows, count)).astype("float32")
        chosen = rng.integers(-columns, columns, count)
        expected = gradient @ np.eye(columns)[chosen]
        np.testing.assert_array_equal(run(gradient, np.ones((rows, columns)), chosen), expected)


@both_runners
def test_only_the_last_repeat_is_written_and_gets_a_gradient(runner):
    def put(x, values):
        return op.index_put(x, [gs.const([2, 0, 2])], values)

    x, values = np.array([1, -0.0, np.nan]), np.array([np.inf, -0.0, 5])
    assert value(runner, put, x, values).tobytes() == np.array([-0.0, -0.0, 5]).tobytes()
    gs.testing.assert_allclose(slopes(runner, put, x, values), ([0, 1, 0], [0, 1, 1]))


@both_runners
def test_half_precision_repeats_add_up_in_float32(runner):
    zeros = gs.const(np.zeros(3000, "int32"))
    (dx,) = slopes(runner, lambda x: op.take(x, zeros), np.ones(2, "float16"))
    assert dx.tolist() == [3000, 0]  # a float16 sum of ones stops at 2048


def ints(*shape):
    return tensor(*shape, dtype="int64", name="i")


def test_the_axis_of_take_backward_is_canonical():
    operands = tensor(4, 2), tensor(4, 3), ints(2)
    assert op.grad.take_backward(*operands, -1).attrs == op.grad.take_backward(*operands, 1).attrs


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: op.take(x, ints(2)), r"only a vector .* float32\[4, 3\]"),
        (lambda x: op.take(x, tensor(2), 0), r"integers, not float32\[2\]"),
        (lambda x: op.take(x, ints(2), 2), "no axis 2"),
        (lambda x: op.grad.take_backward(x, x, ints(2), 0), r"\(2, 3\), but .* float32\[4, 3\]"),
        (lambda x: op.gather_elements(x, ints(2)), r"\[4, 3\] and its indices int64\[2\]"),
        (lambda x: op.gather_elements(x, ints(2, 5)), "5 against 3"),
        (lambda x: op.scatter_elements(x, ints(2, 3), x), r"shape \(2, 3\), but are float32\[4"),
        (lambda x: op.gather_nd(x, ints(2, 3)), r"\[4, 3\] with the coordinates int64\[2, 3\]"),
        (lambda x: op.gather_nd(x, ints(2, "n")), "fixed size"),
        (lambda x: op.gather_nd(x, ints(2, 1), batch_dims=1), "batch axes"),
        (lambda x: op.index_tensor(x, []), "with 0 tensors"),
        (lambda x: op.index_tensor(x, [tensor(4, dtype="bool")]), r"integers, not bool\[4\]"),
        (lambda x: op.index_put(x, [ints(2)], tensor(2)), "cannot broadcast"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(gs.Error, match=message):
        build(tensor(4, 3))
