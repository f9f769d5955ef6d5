import numpy as np
import pytest

import gradsmith as gs
from tests.ops.running import compiled, function_of, tensor

op = gs.op


def stretched_sums(x, shape):
    return function_of(compiled, [x], op.max(op.running_sum(op.broadcast_to(op.sum(x), shape), 0)))


def test_a_plan_larger_than_the_machine_is_an_error_with_the_figure():
    x = tensor("n")
    run = stretched_sums(x, x.shape * 3)
    with pytest.raises(gs.errors.OutOfMemoryError, match=r"needs 4,000,000,0\d\d,\d{3},\d{3} b"):
        run(np.ones(100_000, "float32"))
    assert run(np.ones(3, "float32")) == 9


def test_sizes_that_would_wrap_around_are_refused():
    x = tensor("n")
    run = stretched_sums(x, x.shape * 4)
    with pytest.raises(gs.Error, match=f"{2**66} bytes"):
        run(np.ones(2**16, "float32"))
    assert run(np.ones(3, "float32")) == 9
    with pytest.raises(gs.errors.OutOfMemoryError, match=f"{2**66} bytes"):
        stretched_sums(x, (2**32, 2**32))(np.ones(3, "float32"))


def test_an_ordering_runs_the_checks_behind_its_scalar():
    x, index = tensor(3), tensor("n", dtype="int64", name="index")
    run = function_of(compiled, [x, index], op.grad.after(x * 2, op.sum(op.take(x, index, 0))))
    data = np.arange(3, dtype="float32")
    np.testing.assert_array_equal(run(data, np.array([2, 0])), data * 2)
    with pytest.raises(gs.errors.OutOfRangeError, match="index 3 is out of range"):
        run(data, np.array([0, 3]))
