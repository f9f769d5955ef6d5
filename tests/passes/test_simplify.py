import numpy as np

import gradsmith as gs
from gradsmith.ir import Constant, Tuple
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.simplify import simplify
from tests.ops.running import tensor

op = gs.op


def descent(dtype):
    table, rows = tensor(4, dtype=dtype), tensor("n", dtype="int64")
    updates = tensor("n", dtype=dtype)
    slope = op.scatter(op.broadcast_to(gs.const(0, dtype), (4,)), [rows], updates)
    return (table, rows, updates), table - slope * 2.0**-14


def test_equal_work_is_shared():
    x = tensor(3)
    a, b, c = simplify(Tuple([op.exp(x + 1), op.exp(x + 1), op.exp(x + 2)])).args
    assert a is b and a is not c


def test_the_two_zeros_stay_apart():
    x = tensor(3)
    a, b = simplify(Tuple([x / 0.0, x / -0.0])).args
    assert a is not b


def test_scalar_constants_fold():
    folded = simplify(gs.const(3, "int32") * 4 + 1)
    assert isinstance(folded, Constant) and folded.data == 13


def test_views_that_cancel_vanish():
    x = tensor("n", 6)
    assert simplify(op.permute_dims(op.permute_dims(x)) * 1) is x


def test_one_sum_serves_both_signs():
    x = tensor(2, 3)
    plus, minus = simplify(Tuple([op.sum(x, 1), op.sum(-x, 1)])).args
    assert plus in minus.args
    found = evaluate(minus, {x: np.array([[1, 2, 4], [1, -1, 0]], "float32")})
    assert found.tolist() == [-7, 0] and not np.signbit(found[1])


def test_descent_on_a_sparse_gradient_scatters_into_the_table():
    params, step = descent("float32")
    simple = simplify(step)
    assert simple.op is op.scatter and simple.args[0] is params[0]
    data = np.ones(4, "float32"), np.array([2, 2, 0]), np.full(3, 2**14, "float32")
    sizes = {gs.ir.dims.Symbol("n"): 3}
    assert evaluate(simple, dict(zip(params, data, strict=True)), sizes).tolist() == [0, 1, -1, 1]


def test_half_precision_updates_are_added_up_before_they_are_scaled():
    params, step = descent("float16")
    data = np.zeros(4, "float16"), np.zeros(4096, "int64"), np.full(4096, 2**-12, "float16")
    sizes = {gs.ir.dims.Symbol("n"): 4096}
    assert evaluate(simplify(step), dict(zip(params, data, strict=True)), sizes)[0] == -(2**-14)
