import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from tests.ops.running import both_runners, function_of, tensor


@both_runners
def test_a_squeezed_symbolic_axis_must_turn_out_to_be_one(runner):
    x = tensor("n", "m")
    run = function_of(runner, [x], op.squeeze(x, 0))
    assert run(np.ones((1, 2))).shape == (2,)
    for shape in [(2, 2), (2, 0)]:
        with pytest.raises(gs.Error, match=r"axis 0 of float32\[n, m\] has size 2, not 1"):
            run(np.ones(shape))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: op.squeeze(x, 1), r"axis 1 of float32\[4, 3\] has size 3"),
        (lambda x: op.expand_dims(x, [0, -4]), "names an axis twice"),
        (lambda x: op.stack([x, tensor(3, 4)]), r"float32\[4, 3\] and float32\[3, 4\]"),
        (lambda x: op.stack([]), "at least one tensor"),
        (lambda x: op.collapse_sum_to(x, (2,)), r"float32\[4, 3\] down to \(2,\)"),
        (lambda x: op.tile(x, -1), "cannot repeat -1 times"),
        (lambda x: op.tril(op.flatten(x)), r"matrix .* float32\[12\]"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(gs.Error, match=message):
        build(tensor(4, 3))
