import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, postorder, symbol
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.running import both_runners, slopes, tensor


def names(expr):
    return [node.op.name for node in postorder([expand(expr)]) if isinstance(node, Call)]


def squares(parts):
    return sum(op.sum(part * part) * weight for weight, part in enumerate(parts, 1))


@pytest.mark.parametrize("size", [6, 3 * symbol("n"), symbol("n")], ids=str)
def test_the_parts_of_a_split_come_back_in_one_concat(size):
    x = tensor(2, size)
    (dx,) = gradients(squares(op.split(x, 3, axis=1)), [x])
    assert names(dx).count("concat") == 1 and "unslice" not in names(dx)
    gs.testing.check_grad(gs.Function([x], squares(op.split(x, 3, 1))), [np.ones((2, 6))])


@both_runners
def test_bands_with_gaps_repeats_and_overlaps(runner):
    bands = [(5, 7), (1, 2), (2, 4), (1, 2), (3, 6), (4, 4)]

    def body(x):
        rows = [op.strided_slice(x, [0], [a], [b]) for a, b in bands]
        return squares([*rows, op.strided_slice(x, [1], [0], [1]), x])

    x = np.arange(16.0).reshape(8, 2)
    weights = np.full(x.shape, 8.0)
    weights[:, 0] += 7
    for weight, (a, b) in enumerate(bands, 1):
        weights[a:b] += weight
    gs.testing.assert_allclose(slopes(runner, body, x), (2 * x * weights,))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_a_scatter_is_added_last(order):
    table, i = tensor(9, 4), tensor("n", dtype="int64", name="i")
    uses = [op.take(table, i, 0), op.exp(table), op.sin(table)]
    (gradient,) = gradients(squares(uses[each] for each in order), [table])
    total = expand(gradient)
    assert total.op is op.add and total.args[1].op is op.scatter


@both_runners
def test_half_precision_contributions_add_up_in_float32(runner):
    def body(x):
        return x * 2048 + x + x + x + x + x * 2048

    assert slopes(runner, body, np.float16(0)) == (4100,)
