"""Grouped products and both of their gradients, against a loop over the groups."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target
from tests.ops.running import both_runners, compiled, function_of, tensor

ENDS = tensor(4, dtype="int64", name="ends")
# Even, empty at either end, all in one group, and with rows to spare.
SPLITS = ([150, 300, 450, 600], [0, 7, 600, 600], [0, 0, 0, 600], [1, 290, 291, 400], [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("depth", "width"), [(70, 45), pytest.param(330, 900, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_epilogues(depth, width, transposed):
    shape = (4, width, depth) if transposed else (4, depth, width)
    x, w, dy = tensor("m", depth), tensor(*shape, name="w"), tensor("m", width, name="dy")
    y = op.grouped_matmul(x, op.permute_dims(w, (0, 2, 1)) if transposed else w, ENDS)
    dx, dw = gs.grad(y, [x, w], dy)
    run = function_of(compiled, [x, w, dy, ENDS], (y + dy, dx, w - dw))
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(s, np.float32) for s in ((600, depth), shape, (600, width)))
    axes = (0, 2, 1) if transposed else (0, 1, 2)
    for ends in SPLITS:
        y, dx, new = dy.copy(), np.zeros_like(x), w.copy()
        for group, rows in enumerate(map(slice, [0, *ends], ends)):
            matrix = w.transpose(axes)[group]
            y[rows] += x[rows] @ matrix
            dx[rows] = dy[rows] @ matrix.T
            new.transpose(axes)[group] -= x[rows].T @ dy[rows]
        for actual, desired in zip(run(x, w, dy, np.array(ends)), (y, dx, new), strict=True):
            np.testing.assert_allclose(actual, desired, atol=5e-4)


def test_mixed_precision_rounds_the_factors_and_not_the_ends():
    x, w = tensor("m", 3), tensor(4, 3, 2, name="w")
    routine = Routine(Graph((x, w, ENDS), op.grouped_matmul(x, w, ENDS)))
    run = Program(routine, CompileOptions(host_target(), "bfloat16"))
    weights = np.arange(4, dtype=np.float32)[:, None, None] * np.ones((3, 2), np.float32)
    y = run(Memory(), np.full((300, 3), 1.001, np.float32), weights, np.array([0, 257, 299, 300]))
    assert y[:, 0].tolist() == [3] * 257 + [6] * 42 + [9]


@both_runners
def test_bad_ends_are_errors(runner):
    x, w = tensor("m", 3), tensor(4, 3, 2, name="w")
    run = function_of(runner, [x, w, ENDS], op.grouped_matmul(x, w, ENDS))
    for ends in ([-1, 0, 1, 2], [2, 1, 3, 4], [1, 2, 3, 1 << 40]):
        with pytest.raises(ValueError, match="ends of the groups must rise"):
            run(np.ones((5, 3), np.float32), np.ones((4, 3, 2), np.float32), np.array(ends))
