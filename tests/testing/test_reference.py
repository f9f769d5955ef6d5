import numpy as np
import pytest

import gradsmith as gs
from gradsmith.testing import interpret
from tests.ops.running import tensor

x, y = tensor("n"), tensor("n", name="y")
PAIR = gs.Function([x, y], (x + y, (x,)))


def test_a_function_or_a_module_and_a_name():
    for subject in [(PAIR,), (gs.IRModule({"pair": PAIR}), "pair")]:
        total, (first,) = interpret(*subject, [1, 2], np.array([3.0, 4.0]))
        assert (total.tolist(), first.tolist(), total.dtype) == ([4, 6], [1, 2], "float32")


def test_results_are_the_callers_own():
    given = np.ones(2, "float32")
    assert not np.shares_memory(interpret(PAIR, given, given)[1][0], given)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((PAIR, [1]), r"arguments \(x, y\), but got 1"),
        ((PAIR, [1], [1, 2]), r"y must have the shape \(n,\) with n = 1"),
        ((gs.IRModule.from_expr(PAIR), [1], [1]), "the name of a function"),
        ((gs.Function([gs.Var("p", [x.type] * 2)], 1.0), [[1]]), "p must be a tuple of 2"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(gs.Error, match=message):
        interpret(*args)
