import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Origin, Tuple, located

x = gs.Var("x", gs.TensorType(("n", 3)))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.5, "float32"), ([1, 2], "int32"), (True, "bool"), (np.ones(2), "float64")],
)
def test_constants_have_default_dtypes(value, dtype):
    assert gs.const(value).dtype == dtype


def test_a_constant_owns_its_data():
    data = np.ones(2, np.float32)
    constant = gs.const(data)
    data[0] = 5
    assert constant.data.tolist() == [1, 1]
    assert not constant.data.flags.writeable


@pytest.mark.parametrize(
    "args", [(1.5, "int32"), (300, "uint8"), (1 << 70,), ("1",), ([[1], [1, 2]],), (1j,)]
)
def test_a_constant_that_would_change_is_refused(args):
    with pytest.raises(gs.Error):
        gs.const(*args)


def test_operators_call_ops_in_the_order_written():
    difference = 1 - x
    assert difference.op is gs.op.subtract
    assert difference.args[1] is x and difference.args[0].dtype == "float32"
    assert (np.ones(3, np.float32) * x).op is gs.op.multiply
    assert (x > 0).dtype == "bool"
    assert x.struct_info is x.type


def test_tuples_index_and_unpack():
    pair = Tuple([x, [x, 1]])
    assert pair[-1].index == 1
    assert [each.type for each in pair[1]] == [x.type, gs.TensorType((), "int32")]
    with pytest.raises(IndexError, match="no field 2"):
        pair[2]


@pytest.mark.parametrize("misuse", [bool, list, lambda x: x[0], lambda x: Tuple([x]).shape])
def test_tensors_and_tuples_are_not_confused(misuse):
    with pytest.raises(gs.Error):
        misuse(x)


def test_nodes_and_errors_take_the_current_origin():
    origin = Origin(layer="head", file="net.py", line=3)
    with pytest.raises(gs.Error, match=r"net\.py:3: in head"), located(origin):
        assert (-x).origin == origin
        x + gs.const([1.0, 2.0])


@pytest.mark.parametrize(
    "compare",
    [
        lambda a, b: a == 0,
        lambda a, b: 2.0 != a,  # noqa: SIM300
        lambda a, b: np.float32([0, 1, 5]) == a,
        lambda a, b: a == b,
        lambda a, b: a != b,
        lambda a, b: a != a,
        lambda a, b: ~(a == b) ^ ((a != 0) & (a != b)),
        lambda a, b: (a == b) == (a == 1),
        lambda a, b: a == a.shape[0],
    ],
)
def test_a_comparison_is_a_mask(compare):
    y, arrays = gs.Var("y", x.type), np.float32([[[0, 1, 2], [np.nan, 1, 0]], [[0, 2, 2]] * 2])
    function = gs.Function([x, y], compare(x, y))
    np.testing.assert_array_equal(gs.testing.interpret(function, *arrays), compare(*arrays))
    gs.assert_structural_equal(gs.parse(function.script()), function)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: 1 if x == 0 else 2,
        lambda: x == [0, 1, 2],
        lambda: x * (x is not None),
        lambda: x * (x == gs.const([1.0, 2.0])),
    ],
)
def test_a_comparison_that_is_no_mask_is_an_error(misuse):
    with pytest.raises(gs.Error):
        misuse()


def test_containers_find_nodes_by_identity():
    twin, pair = gs.Var("x", x.type), Tuple([x])
    assert [None, "x", pair, twin, x].index(x) == 4
    assert (x, twin) == (x, twin) != (x, x)
    assert twin not in {x}
