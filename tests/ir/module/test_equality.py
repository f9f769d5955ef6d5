import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Block, Weight
from tests.script.texts import function_of

BLOCK = "with R.dataflow(): a = -x; b = -y; R.output({})"
ONE, TWO = (f"with R.dataflow(): {name} = -x; R.output({name})" for name in "ab")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("a = x + y | return a", "return R.add(x, y)"),
        ("return R.sum(x, -1)", "return R.sum(x, axis=[1], keepdims=False)"),
        ("a = -x | return a", 'a: R.Tensor(("n", 3), "float32") = -x | return a'),
        (BLOCK.format("a, b") + " | return a", BLOCK.format("b, a") + " | return a"),
        ("return x", 'R.func_attr({"global_symbol": "g"}) | return x'),
        ('return x * float("nan")', 'return x * float("nan")'),
    ],
)
def test_these_are_equal(left, right):
    gs.assert_structural_equal(function_of(left), function_of(right))


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ("return x + y", "return y + x", "variables differ: x against y"),
        ("return x + y", "return x - y", "ops differ: add against subtract"),
        ("return x + x", "return x + y", "variables"),
        ("return R.sum(x, 0)", "return R.sum(x, 1)", "axis"),
        ("return x * 0.0", "return x * -0.0", "constants"),
        ("return R.const(1)", 'return R.const(1, "int64")', "constants"),
        ("a = -x | b = -y | return a + b", "b = -y | a = -x | return a + b", "variables"),
        ("a = -x | return a", "a = -x | b = a | return b", "numbers of bindings"),
        ("t = x, y | return t[0]", "t = x, y | return t[1]", "fields"),
        ("return x", "return (x,)", "result"),
        (BLOCK.format("a") + " | return a", BLOCK.format("a, b") + " | return a", "an output"),
        (ONE + " | return a", "return -x", "outside dataflow"),
        (
            f"{ONE} | {TWO} | return a",
            "with R.dataflow(): a = -x; b = -x; R.output(a, b) | return a",
            "new dataflow block",
        ),
        ('R.func_attr({"a": 1}) | return x', 'R.func_attr({"a": 2}) | return x', "values of a"),
    ],
)
def test_these_differ(left, right, message):
    a, b = function_of(left), function_of(right)
    assert not gs.structural_equal(a, b) and not gs.structural_equal(b, a)
    with pytest.raises(gs.Error, match=message):
        gs.assert_structural_equal(a, b)


@pytest.mark.parametrize(
    ("left", "right", "equal"),
    [
        (("n", "m"), ("m", "n"), True),
        (("a + b", "a", "b"), ("p + q", "q", "p"), True),
        (("a * b * b",), ("p * p * q",), True),
        (("n", "n // 2"), ("k", "k // 2"), True),
        (("n", "n"), ("n", "m"), False),
        (("a + 2 * b", "a", "b"), ("a + 2 * b", "b", "a"), False),
        (("n",), (3,), False),
    ],
)
def test_dimensions_are_paired_one_to_one(left, right, equal):
    a, b = (function_of("return x", f"x: R.Tensor({shape})") for shape in (left, right))
    assert gs.structural_equal(a, b) is gs.structural_equal(b, a) is equal


def test_modules_compare_names_and_attributes_but_not_order_or_weights():
    f, g = function_of("return x"), function_of("return y")
    module = gs.IRModule({"f": f, "g": g}, {"state": (np.zeros(3),)})
    weights = {"x": Weight(np.ones(3))}
    assert gs.structural_equal(module, gs.IRModule({"g": g, "f": f}, module.attrs, weights))
    assert not gs.structural_equal(module, gs.IRModule({"f": g, "g": f}, module.attrs))
    for other in (np.ones(3), np.zeros(4), np.zeros(3, np.float32), 0.0):
        assert not gs.structural_equal(module, module.with_attr("state", (other,)))
    assert not gs.structural_equal(module, f)


def test_seams_between_plain_blocks_do_not_count():
    whole = function_of("a = -x | b = -a | return b")
    blocks = [Block((), True), *(Block((binding,)) for binding in whole.bindings)]
    assert gs.structural_equal(whole, gs.Function(whole.params, whole.result, blocks=blocks))


def test_free_variables_are_themselves_unless_mapped():
    a, b = (gs.Var("a", gs.TensorType(())) for _ in range(2))
    assert gs.structural_equal(-a, -a)
    assert not gs.structural_equal(-a, -b)
    assert gs.structural_equal(-a, -b, map_free_vars=True)
    assert not gs.structural_equal(a + b, b + b, map_free_vars=True)
