import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.ir.dims import Symbol
from gradsmith.ops.interpreter import evaluate
from gradsmith.script import I, R
from tests.script.texts import function_of, round_trip


def block(statements, outputs, result=None):
    return f"with R.dataflow(): {statements}; R.output({outputs}) | return {result or outputs}"


BACKBONE = block("a = x + y", "a")
LOSS_PARAMS = 'p: R.Tensor(("m", 3)), t: R.Tensor(("m", 3))'
LOSS = block("d = p - t; s = R.sum(d)", "s")


def append(backbone=BACKBONE, loss=LOSS, params=LOSS_PARAMS, name="main", **options):
    module = gs.IRModule({"main": function_of(backbone)})
    return gs.AppendLoss(name, function_of(loss, params), **options)(module)


def test_bindings_are_joined_whole_and_over_fresh_variables():
    @I.ir_module
    class Before:
        I.module_attrs({"param_num": 1})

        @R.function
        def main(x: R.Tensor(("n", 3)), w: R.Tensor((3, 3))):
            with R.dataflow():
                dead = R.exp(x)  # noqa: F841
                logits = R.matmul(x, w)
                alias = logits
                R.output(alias)
            return alias

    @R.function
    def loss(predictions: R.Tensor(("m", 3)), targets: R.Tensor(("m", 3))):
        with R.dataflow():
            error = predictions - targets
            mean = R.sum(error) / predictions.type.shape[0]
            R.output(mean)
        return mean

    @R.function
    def expected(x: R.Tensor(("n", 3)), w: R.Tensor((3, 3)), targets: R.Tensor(("n", 3))):
        with R.dataflow():
            dead = R.exp(x)  # noqa: F841
            logits = R.matmul(x, w)
            alias = logits
            error = alias - targets
            mean = R.sum(error) / x.type.shape[0]
            R.output(mean)
        return mean

    before = Before.with_weights({"w": Weight(np.eye(3))})
    after = gs.AppendLoss("main", loss)(before)
    joined = after["main_loss"]
    gs.assert_structural_equal(joined, expected)
    assert list(before) == ["main"] and after["main"] is before["main"]
    assert (after.attrs, after.weights) == (before.attrs, before.weights)
    assert [param.name_hint for param in joined.params] == ["x", "w", "targets"]
    ours, *theirs = ({*f.params, *dict(f.bindings)} for f in (joined, before["main"], loss))
    assert all(ours.isdisjoint(each) for each in theirs)
    assert gs.well_formed(round_trip(after))


@pytest.mark.parametrize(
    ("result", "count", "expected"),
    [
        ("a, b", 1, block("a = -x; b = -y; d = a - t; s = R.sum(d)", "s, b")),
        ("a, a, b", 1, block("a = -x; b = -y; d = a - t; s = R.sum(d)", "s, a, b")),
        ("a, b", 2, block("a = -x; b = -y; d = a - b; s = R.sum(d)", "s")),
        ("x, b, a, y", 2, block("a = -x; b = -y; d = x - b; s = R.sum(d)", "s, a", "s, a, y")),
        ("a,", 1, block("a = -x; b = -y; d = a - t; s = R.sum(d)", "s, b", "s")),
    ],
)
def test_other_results_follow_the_loss(result, count, expected):
    backbone = block("a = -x; b = -y", "a, b", result)
    module = append(backbone, num_backbone_outputs=count, new_func_name="both")
    params = ", ".join(f'{name}: R.Tensor(("n", 3))' for name in "xyt"[: 4 - count])
    gs.assert_structural_equal(module["both"], function_of(expected, params))


def test_a_variable_that_holds_a_tuple_is_taken_apart():
    module = append(block("pair = R.split(R.concat([x, y], 1), 2, 1)", "pair"))
    params, result = module.graph("main_loss")
    values = [np.full((2, 3), fill, np.float32) for fill in (5, 7, 1)]
    loss, other = evaluate(result, dict(zip(params, values, strict=True)), {Symbol("n"): 2})
    assert loss == 24 and np.array_equal(other, values[1])
    assert gs.well_formed(module)


def test_a_dimension_of_the_loss_alone_is_not_captured_by_the_backbone():
    module = append(params=LOSS_PARAMS + ', extra: R.Tensor(("n",))')
    x, _, targets, extra = module["main_loss"].params
    assert targets.shape == x.shape and extra.shape[0] != x.shape[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "return x + y"}, "backbone main must be exactly one dataflow block"),
        ({"backbone": "return x"}, "backbone main must be exactly one dataflow block"),
        ({"backbone": block("a = -x", "a", "-a")}, "then bindings outside one"),
        ({"backbone": BACKBONE.replace("return a", BACKBONE)}, "then a dataflow block"),
        ({"loss": block("s = R.sum(p)", "s", "-s")}, "loss f must be exactly one dataflow block"),
        ({"backbone": block("a = -x", "a", "a, (a, a)")}, "nested tuple"),
        ({"loss": block("s = R.sum(p)", "s", "s, s")}, "scalar, not the tuple"),
        ({"loss": block("s = -p", "s")}, r"scalar, not float32\[m, 3\]"),
        ({"num_backbone_outputs": 2}, "has 1 results"),
        ({"backbone": block("a = -x", "a", "a, a, a"), "num_backbone_outputs": 3}, "2 parameters"),
        ({"num_backbone_outputs": 0}, "positive integer"),
        ({"params": LOSS_PARAMS.replace("3", "4")}, r"parameter p must have the shape \(m, 4\)"),
        ({"params": LOSS_PARAMS.replace("3)", '3), "float64"')}, "must have the type float64"),
        ({"name": "missing"}, "no function 'missing'"),
        ({"new_func_name": "main"}, "already has a function 'main'"),
    ],
)
def test_each_fault_is_named(options, message):
    with pytest.raises(gs.Error, match=message):
        append(**options)
