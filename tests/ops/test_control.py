"""Loops and branches as users write them. Their values and gradients are in cases_control.py."""

import copy
import pickle

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.errors import InvalidTypeError, ShapeError, UnsupportedError
from gradsmith.ir import Tuple
from gradsmith.passes.mode import set_mode
from tests.ops.running import both_runners, compiled, function_of, interpreted, tensor, value

TABLE = np.arange(6, dtype="float32").reshape(3, 2)


def running_total(xs):
    return Tuple(
        op.scan(lambda total, x: (total + x, total), op.zeros(xs.shape[1:], "float32"), xs)
    )


@both_runners
def test_one_function_takes_any_length(runner):
    xs = tensor("t", "n")
    run = function_of(runner, [xs], running_total(xs))
    for shape in [(0, 3), (1, 1), (50, 0), (7, 19)]:
        data = np.random.default_rng(0).integers(-9, 9, shape).astype("float32")
        total, before = run(data)
        np.testing.assert_array_equal(total, data.sum(0))
        np.testing.assert_array_equal(before, data.cumsum(0) - data)


def test_results_have_the_structure_of_the_trees():
    x = tensor(4, 2)
    carry, ys = op.scan(lambda c, x: (c, [x[0], None, (x[1],)]), (1.0, [None, 2]), [x, x])
    assert [type(each) for each in (carry, carry[1], ys, ys[2])] == [tuple, list, list, tuple]
    assert (carry[1][0], ys[1], ys[0].shape, carry[1][1].dtype) == (None, None, (4, 2), "int32")


@both_runners
def test_only_the_branch_that_is_taken_is_checked(runner):
    table, i = tensor(3, 2), tensor(dtype="int64", name="i")
    limit = tensor(dtype="int64", name="limit")
    row = op.cond(i < limit, lambda: op.take(table, i, 0), lambda: op.zeros((2,), "float32"))
    run = function_of(runner, [table, i, limit], row)
    np.testing.assert_array_equal(run(TABLE, np.array(2), np.array(3)), TABLE[2])
    np.testing.assert_array_equal(run(TABLE, np.array(7), np.array(3)), [0, 0])
    with pytest.raises(IndexError, match="7 is out of range"):
        run(TABLE, np.array(7), np.array(9))


@both_runners
def test_the_other_branch_cannot_spoil_a_gradient(runner):
    def slope(x):
        return gs.grad(op.cond(x > 0, op.sqrt, lambda x: x * 3, x), x)

    assert value(runner, slope, np.float32(-4)) == 3


@both_runners
def test_a_bad_index_that_a_step_computes_is_reported(runner):
    def walk(links, start):
        return op.scan(lambda at, _: (op.take(links, at, 0), None), start, length=4)[0]

    links = np.array([1, 2, 0, 9])
    np.testing.assert_array_equal(value(runner, walk, links, np.array([0, 1])), [1, 2])
    with pytest.raises(IndexError, match="9 is out of range"):
        value(runner, walk, links, np.array([0, 3]))


@both_runners
def test_a_while_loop_stops_early_or_fails(runner):
    def collatz(max_steps):
        def step(carry):
            n, count = carry
            return op.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

        return lambda n: op.while_loop(lambda c: c[0] > 1, step, (n, 0), max_steps=max_steps)[1]

    assert value(runner, collatz(10**15), np.array(27)) == 111
    assert value(runner, collatz(111), np.array(27)) == 111
    with pytest.raises(ValueError, match="has not finished after max_steps=110"):
        value(runner, collatz(110), np.array(27))


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_each_step_drops_other_elements_and_the_gradient_sees_them(loop):
    x = tensor(4000)

    def add_dropped(total):
        return total + op.nn.dropout(x, 0.5)[0]

    if loop == "scan":
        y = op.scan(lambda total, _: (add_dropped(total), None), x * 0, length=3)[0]
    else:
        step = lambda c: (c[0] + 1, add_dropped(c[1]))  # noqa: E731
        y = op.while_loop(lambda c: c[0] < 3, step, (0, x * 0), max_steps=5)[1]
    ones, trained = np.ones(4000, "float32"), set_mode(y, True, gs.const(5, "int64"))
    both = Tuple([trained, gs.grad(op.sum(trained), x)])
    total, slope = function_of(compiled, [x], both)(ones)
    np.testing.assert_array_equal(total, slope)
    np.testing.assert_array_equal(total, function_of(interpreted, [x], trained)(ones))
    shares = np.bincount(total.astype(int) // 2) / 4000
    np.testing.assert_allclose(shares, [1 / 8, 3 / 8, 3 / 8, 1 / 8], atol=0.03)
    np.testing.assert_array_equal(function_of(interpreted, [x], set_mode(y, False))(ones), 3)


@both_runners
def test_gradients_of_any_order_and_inside_a_body(runner):
    def derivatives(x):
        found = [op.scan(lambda y, _: (y * x, None), x, length=4)[0]]
        for _ in range(3):
            found.append(gs.grad(found[-1], x))
        return Tuple(found)

    assert value(runner, derivatives, np.float32(2)) == (32, 80, 160, 240)

    def descent(x, rate):
        end = op.scan(lambda w, _: (w - rate * gs.grad(w * w, w), None), x, length=3)[0]
        return gs.grad(end, rate)

    assert value(runner, descent, np.float32(1), np.float32(0.25)) == -6 * 0.5**2


def test_a_result_that_is_not_used_gives_no_gradient():
    def slope(x):
        return gs.grad(op.scan(lambda y, _: (y * 2, op.sqrt(y)), x, length=3)[0], x)

    assert value(compiled, slope, np.float32(0)) == 8


def test_bodies_are_copied_pickled_and_resized():
    xs = tensor("t", "n")
    function = gs.Function([xs], running_total(xs))
    for twin in (pickle.loads(pickle.dumps(function)), copy.deepcopy(function)):
        gs.assert_structural_equal(twin, function)
    other = gs.Function(
        [xs], Tuple(op.scan(lambda c, x: (c - x, c), op.zeros(("n",), "float32"), xs))
    )
    assert not gs.structural_equal(other, function)
    fixed = gs.ir.apply_graph(function.graph(), [gs.const(TABLE)])
    np.testing.assert_array_equal(function_of(interpreted, [], fixed)()[0], TABLE.sum(0))


X, XS = tensor(3), tensor(5, 3)
MISTAKES = {
    "next carry is float32\\[6\\]": lambda: op.scan(lambda c, x: (op.concat([c, x]), None), X, XS),
    "next carry has 2 tensors": lambda: op.scan(lambda c, x: ((c, c), None), X, XS),
    "must return a pair": lambda: op.scan(lambda c, x: c, X, XS),
    "needs a length": lambda: op.scan(lambda c, x: (c, None), X),
    "there are 5 steps": lambda: op.scan(lambda c, x: (c, None), X, (XS, X)),
    "has no axis": lambda: op.scan(lambda c, x: (c, None), X, 1.0),
    "negative": lambda: op.scan(lambda c, x: (c, None), X, length=-1),
    "predicate must be one bool": lambda: op.cond(X > 0, lambda: X, lambda: X),
    "if false is float32\\[5, 3\\]": lambda: op.cond(True, lambda: X, lambda: XS),
    "expected a function": lambda: op.cond(True, X, X),
    "condition must be one bool": lambda: op.while_loop(op.sum, op.sin, X, max_steps=2),
    "cannot be by x": lambda: op.cond(True, lambda: gs.grad(op.sum(X), X), lambda: X),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((InvalidTypeError, ShapeError, UnsupportedError, ValueError), match=message):
        MISTAKES[message]()


SCRIPT = """
@R.function
def main(xs: R.Tensor(("t", 2)), w: R.Tensor((2,))):
    def step(total: R.Tensor((2,)), x: R.Tensor((2,)), scale: R.Tensor((2,))):
        return total + x * scale

    return R.scan(step, carry=[R.zeros((2,), "float32")], xs=[xs], captures=[w])[0]
"""


def test_a_script_has_nested_functions():
    w = np.array([1, 10], "float32")
    np.testing.assert_array_equal(gs.testing.interpret(gs.parse(SCRIPT), TABLE, w), [6, 90])
    with pytest.raises(gs.Error, match="cannot use w from around it"):
        gs.parse(SCRIPT.replace("x * scale", "x * w"))
    with pytest.raises(gs.Error, match="the dimension k is not one of"):
        gs.parse(
            SCRIPT.replace("x: R.Tensor((2,)), s", 'x: R.Tensor(("k",)), s').replace("x * ", "")
        )


def test_legalizing_leaves_loops_as_they_are():
    x = tensor(3)
    y = op.cond(op.sum(x) > 0, op.square, op.negative, x)
    module = gs.transform.LegalizeOps()(gs.IRModule.from_expr(gs.Function([x], y)))
    np.testing.assert_array_equal(compiled(module, "main")(TABLE[:, 0].copy()), [0, 4, 16])
