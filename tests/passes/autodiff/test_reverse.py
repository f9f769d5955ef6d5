import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, Origin, TupleType, located, postorder
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.script import I, R
from gradsmith.testing import assert_allclose, interpret
from gradsmith.transform import Gradient
from tests.ops.running import both_runners, function_of, interpreted, slopes, tensor

X, Y = np.array([1.0, 2, 3], "float32"), np.array([4.0, 5, 6], "float32")


@I.ir_module
class Dot:
    @R.function
    def main(x: R.Tensor(("n",), "float32"), k: R.Tensor((), "int32"), y: R.Tensor(("n",))):
        with R.dataflow():
            alias = x
            total = R.sum(alias * y)
            squares = R.sum(x * x)
            R.output(total, squares)
        return (total, squares, k)


def module_of(params, result):
    return gs.IRModule.from_expr(gs.Function(params, result))


def calls(*roots):
    return [node for node in postorder(roots) if isinstance(node, Call)]


@pytest.fixture
def double():
    """An op of the user's, whose rule a test may replace."""

    @gs.composite
    def double(x):
        return x + x

    return double


@both_runners
def test_the_adjoint_returns_the_result_and_every_floating_gradient(runner):
    mod = Gradient("main")(Dot)
    assert list(mod) == ["main", "main_adjoint"] and list(Dot) == ["main"]
    assert gs.well_formed(mod)
    gs.assert_structural_equal(gs.parse(mod.script()), mod)
    assert_allclose(runner(mod, "main_adjoint")(X, 7, Y), ((32, 14, 7), (Y, X)))


def test_require_grads_chooses_and_orders():
    x, _, y = Dot["main"].params
    for wanted, expected in [(y, (X,)), ("x", (Y,)), (["y", x], (X, Y)), ([], ())]:
        found = interpret(Gradient("main", wanted)(Dot), "main_adjoint", X, 7, Y)[1]
        assert_allclose(found, expected)


def test_target_index_and_zeros_for_an_unused_parameter():
    found = interpret(Gradient("main", target_index=1)(Dot), "main_adjoint", X, 7, Y)[1]
    assert_allclose(found, (2 * X, 0 * Y))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("other",), "no function 'other'"),
        (("main", "z"), r"'z' is not one of the parameters of main \(x, k, y\)"),
        (("main", tensor("n")), "x is not one of the parameters"),
        (("main", ["x", "x"]), "lists x twice"),
        (("main", "k"), r"k is int32\[\], and only floats"),
        (("main", 3), "require_grads lists parameters"),
        (("main", None, 2), r"floating scalar .* int32\[\]"),
        (("main", None, 3), "target_index is 3"),
    ],
)
def test_bad_requests(args, message):
    with pytest.raises(gs.Error, match=message):
        Gradient(*args)(Dot)


def test_a_vector_target_and_a_taken_name_are_errors():
    x = tensor(3)
    with pytest.raises(gs.Error, match=r"the target is float32\[3\]"):
        Gradient("main")(module_of([x], x * x))
    with pytest.raises(gs.Error, match="already has a function 'main_adjoint'"):
        Gradient("main")(Gradient("main")(Dot))


@both_runners
def test_tuple_parameters_get_tuples(runner):
    vector, count = gs.TensorType((3,)), gs.TensorType((), "int64")
    p = gs.Var("p", TupleType([vector, TupleType([count, vector, vector])]))
    repacked = gs.ir.Tuple([p[1], p[0]])
    mod = Gradient("main")(module_of([p], op.sum(repacked[0][2] * repacked[1] + p[1][2])))
    _, (found,) = runner(mod, "main_adjoint")((X, (1, X, Y)))
    assert_allclose(found, (Y, (0, 0 * X, X + 1)))


def test_a_parameter_or_a_constant_as_the_target():
    x = tensor()
    assert interpret(Gradient("main")(module_of([x], x)), "main_adjoint", 5) == (5, (1,))
    assert interpret(Gradient("main")(module_of([x], 2.0)), "main_adjoint", 5) == (2, (0,))


@both_runners
def test_calls_of_other_functions_and_second_derivatives(runner):
    first = Gradient("cube")(
        gs.parse(
            """
@I.ir_module
class Module:
    @R.function
    def square(v: R.Tensor(("m",), "float32")):
        return v * v

    @R.function
    def cube(x: R.Tensor(("n",), "float32")):
        return R.sum(Module.square(x) * x)
"""
        )
    )
    params, adjoint = first.graph("cube_adjoint")
    slope = gs.Function(params, op.sum(adjoint.args[1].args[0]))
    second = Gradient("slope")(first.with_functions({"slope": slope}))
    assert_allclose(runner(second, "slope_adjoint")(X), (np.sum(3 * X**2), (6 * X,)))


@pytest.mark.parametrize(
    "body",
    [
        op.sigmoid,
        op.prod,
        op.std,
        lambda x: op.logsumexp(x, 1),
        lambda x: op.rsqrt(op.mean(x * x, 0)),
        lambda x: op.take(x, gs.const([1, 1, 0]), 1),
        lambda x: op.multiply(*op.split(x, 2)) @ op.permute_dims(x),
        lambda x: op.grad.end_checkpoint(op.tanh(op.grad.start_checkpoint(x))),
    ],
)
def test_second_derivatives_match_differences(body):
    x = tensor(2, 3, dtype="float64")
    gs.testing.check_grad(gs.Function([x], gradients(op.sum(op.sin(body(x))), [x])))


@both_runners
def test_gradients_come_back_in_each_inputs_shape_and_dtype(runner):
    half, wide = np.ones((3, 1), "float16"), np.array([0.5, 2])
    found = slopes(runner, lambda a, b: a.astype("float64") * b, half, wide)
    assert [each.dtype for each in found] == [half.dtype, wide.dtype]
    assert_allclose(found, (half * 2.5, [3, 3]))


def test_only_what_is_wanted_is_computed():
    x, w = tensor("n", 3), tensor(3, 2, name="w")
    found = calls(*gradients(op.sum(x @ w), [w]))
    assert [call.shape for call in found if call.op is op.contract] == [(3, 2)]


def test_an_op_needs_a_rule_only_on_a_path_from_a_wanted_input(monkeypatch):
    monkeypatch.setattr(op.exp, "gradient_rule", None)
    x, y = tensor(), tensor(name="y")
    target = x * op.exp(y) + op.exp(op.stop_gradient(x)) + op.stop_gradient(op.exp(x))
    assert function_of(interpreted, [x, y], gradients(target, [x]))(5, 0) == (1,)
    with pytest.raises(gs.Error, match=r"^exp has no gradient"):
        gradients(target, [y])


def test_a_registered_rule_replaces_the_bodys(double):
    assert_allclose(slopes(interpreted, double, X), ([2, 2, 2],))
    gs.register_gradient("double")(lambda call, grad: [grad * call.args[0] * call.result])
    assert_allclose(slopes(interpreted, double, X), (2 * X * X,))


def test_the_rule_of_a_tuple_valued_op_gets_zeros_for_unused_fields():
    @gs.composite
    def pair(x):
        return x * 2, x * 3

    gs.register_gradient(pair)(lambda call, grad: [grad[0] * 10 + grad[1] * 100])
    assert_allclose(slopes(interpreted, lambda x: pair(x)[1], 1.0), (100,))
    assert_allclose(slopes(interpreted, lambda x: op.add(*pair(x)), 1.0), (110,))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda call, dy: [dy, dy], "each of its 1 arguments, but returned 2 values"),
        (lambda call, dy: None, "but returned None"),
        (lambda call, dy: [op.sum(dy)], r"gave float32\[\] for argument 0, float32\[3\]"),
        (lambda call, dy: [op.tile(dy, 2)], r"gave float32\[6\] for argument 0, float32\[3\]"),
        (lambda call, dy: [dy > 0], r"gave bool\[3\]"),
        (lambda call, dy: [2.0], "gave 2.0"),
    ],
)
def test_a_faulty_rule_is_named_and_placed(double, rule, message):
    gs.register_gradient(double)(rule)
    x = tensor(3)
    with located(Origin(layer="head")):
        y = double(x)
    with pytest.raises(gs.Error, match=f"in head\nthe gradient rule of double .*{message}"):
        gradients(op.sum(y), [x])


def test_gradients_inherit_the_origin_of_their_forward_node():
    x, w = tensor(2, 3), tensor(4, 3, name="w")
    with located(Origin(layer="dense")):
        y = op.linear(x, w)
    assert [each.origin.layer for each in gradients(op.sum(y), [x, w])] == ["dense", "dense"]


@both_runners
def test_a_check_fails_even_if_only_gradients_are_used(runner):
    x, i = tensor(), tensor(dtype="int64", name="i")
    mod = Gradient("main")(module_of([x, i], x + op.take(gs.const(X), i)))
    params, adjoint = mod.graph("main_adjoint")
    run = function_of(runner, params, adjoint.args[1])
    assert run(np.nan, 2) == (1,)
    with pytest.raises(IndexError, match="index 3"):
        run(0, 3)


def test_a_deep_graph_meets_no_recursion_limit():
    x = y = tensor(dtype="float64")
    for _ in range(5000):
        y = y + x
    assert interpret(Gradient("main")(module_of([x], y)), "main_adjoint", 2) == (10002, (5001,))
