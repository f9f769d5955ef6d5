import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.routine import Routine
from gradsmith.runtime.program import Program
from tests.ops.running import compiled, interpreted, tensor, value

op = gs.op


def centred(h):
    """A map that cannot join the kernel that makes `h`, since it needs all of that."""
    return h - op.max(h)


def later_nest_reads_the_result(x, w):
    h = centred(x @ w)
    return Tuple([h @ w, op.sum(h, 0), op.sum(h * h, 1)])


def input_is_read_after_the_result(x, w):
    h = x @ w
    g = centred(h)
    return Tuple([g @ w, op.sum(g * h, 1)])


def input_is_read_elsewhere(x, w):
    h = x @ w
    return Tuple([(centred(h) + op.permute_dims(h)) @ w])


def input_is_a_factor(x, w):
    h = x @ w
    return Tuple([(h @ w + h) @ w])


def input_is_added_in_an_epilogue(x, w):
    return Tuple([(x @ w + w @ x) @ w])


def input_outlives_the_result(x, w):
    h = x @ w
    return Tuple([(centred(h) @ w) * h])


@pytest.mark.parametrize(
    "body",
    [
        later_nest_reads_the_result,
        input_is_read_after_the_result,
        input_is_read_elsewhere,
        input_is_a_factor,
        input_is_added_in_an_epilogue,
        input_outlives_the_result,
    ],
)
def test_no_value_is_overwritten_before_its_last_read(body):
    x, w = np.random.default_rng(0).integers(-2, 3, (2, 330, 330)).astype("float64")
    pairs = zip(value(compiled, body, x, w), value(interpreted, body, x, w), strict=True)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)


def test_a_result_takes_the_place_of_its_spent_input():
    x, w = tensor(1_000_000, 64), tensor(64, 64)
    activation = 1_000_000 * 64 * 4
    program = Program(Routine(Graph((x, w), centred(x @ w) @ w)))
    assert activation < program.scratch_bytes(x.shape, w.shape) < 1.5 * activation
