import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.testing import check_grad
from tests.ops.running import tensor


def function(body, *params):
    return gs.Function(params, body(*params))


def with_rule(body, rule):
    custom = gs.composite("custom")(body)
    gs.register_gradient(custom)(rule)
    return custom


def test_cross_entropy_with_a_coarse_step():
    loss = function(op.nn.cross_entropy, tensor(5, 10), tensor(5, 10, name="y"))
    check_grad(loss, eps=0.01, scale=0.1, mean=1)


def test_max_of_small_values():
    check_grad(function(op.max, tensor(3, 4)), scale=1e-3)


def test_a_wrong_rule_is_caught_and_the_element_named():
    def rule(call, grad):
        return [grad * call.args[0] * gs.const([[2.0, 2], [3, 2]])]

    square = function(with_rule(lambda x: x * x, rule), tensor(2, 2, name="pixels"))
    total = gs.Function(square.params, op.sum(square.graph().result))
    message = r"pixels\[1, 0\] is 15, but central differences give 10 \(1 of 4"
    with pytest.raises(AssertionError, match=message):
        check_grad(total, [[[1, 2], [5, 4]]])
    with pytest.raises(AssertionError, match=r"pixels\[1, 0\]"):
        check_grad(square)


def test_errors_that_cancel_in_a_plain_sum_are_caught():
    backwards = with_rule(lambda x: op.flip(x), lambda call, grad: [grad])
    with pytest.raises(AssertionError):
        check_grad(function(backwards, tensor(4)))


def test_a_nan_gradient_is_caught():
    broken = with_rule(lambda x: x * 1, lambda call, grad: [grad * np.nan])
    with pytest.raises(AssertionError, match="x is nan"):
        check_grad(function(broken, tensor()))


def test_differences_are_in_float64_whatever_the_function_uses():
    def body(x):
        return op.mean(op.exp(x.astype("float32")) * 0.1 + 1000, 0).astype("float16")

    check_grad(function(body, tensor("n", "m", dtype="float16")), rtol=3e-3)


def test_given_drawn_and_tuple_inputs_mix():
    pair = gs.Var("pair", [gs.TensorType(("n", "m")), gs.TensorType(("k",))])
    i = tensor("k", dtype="int64", name="i")
    taken = function(lambda p, i: (op.take(p[0], i, 1) * p[1], i, op.sin(p[0])), pair, i)
    check_grad(taken, [None, [0, 0, 2, 1, 0]])
    with pytest.raises(gs.Error, match=r"cannot draw a value for i, which is int64\[k\]"):
        check_grad(taken)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((function(op.argmax, tensor(2)),), "nothing to differentiate"),
        ((function(op.exp, tensor(2)), [[1, 2], [3]]), r"arguments \(x\), but got 2"),
        ((function(op.exp, tensor(2)), np.ones(2)), "inputs is a list"),
        ((function(op.exp, tensor(2)), None, 0), "eps must be positive"),
        ((op.exp,), "expected a Function"),
    ],
)
def test_bad_requests(args, message):
    with pytest.raises(gs.Error, match=message):
        check_grad(*args)
