"""Loop text that reaches outside its buffers, as a careless edit would."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.script import R
from tests.ops.running import both_runners, value
from tests.script.texts import loops_of

X, K = np.float32([1, 2, 3, 4]), np.int64([2**40, -(2**63)])


@both_runners
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["pass"], [0, 0, 0, 0]),
        (["for i in T.parallel(n): out[i] = x[i + 1] + x[i - 1]"], [2, 4, 6, 3]),
        (["for i in range(n + 100): out[i * 2 - 1] = x[i]"], [0, 2, 0, 3]),
        (["for i in T.parallel(n): out[i * 2**40] = x[i * 2**40]"], [1, 0, 0, 0]),
        (["j = T.index(k[0])", "out[j] = 7", "out[1] = x[j] + 5"], [0, 5, 0, 0]),
        (["j = T.index(k[1])", "out[j] = 7"], [7, 0, 0, 0]),
        # This index is provably positive, and wraps around to a negative one.
        (["j = T.index(k[0])", "out[j * 2**23 + 2**40] = 7"], [0, 0, 0, 0]),
        (["out[0] = T.float32(k[1] // 0 + (T.int64(1) << k[0] + 1))"], [2, 0, 0, 0]),
        (["for i in range(2): out[3 // i] = 1"], [0, 0, 0, 1]),
        (["for i, j in T.parallel(1 - n, 1 - n): out[0] = 1"], [0, 0, 0, 0]),
    ],
)
def test_a_stray_load_gives_zero_and_a_stray_store_does_nothing(runner, lines, expected):
    result = value(runner, lambda x, k: R.call_tir(loops_of(*lines), (x, k)), X, K)
    assert result.tolist() == expected


@both_runners
def test_a_buffer_of_negative_size_is_an_error(runner):
    loops = loops_of("spare = T.alloc_buffer((n - 5,))")
    x = gs.Var("x", R.Tensor(("n",)))
    module = gs.IRModule.from_expr(gs.Function([x], R.call_tir(loops, (x, K))))
    with pytest.raises(gs.Error, match="negative"):
        runner(module, "main")(X)
