import pytest

from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import TensorType, TupleType, symbol
from gradsmith.ir.unify import unify


def solve(declared, given):
    types = ([TensorType(shape) for shape in shapes] for shapes in (declared, given))
    return {str(name): size for name, size in unify("xy"[: len(given)], *types).items()}


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ([("n", 3)], [(0, 3)], {"n": 0}),
        ([("2 * n + 1",)], [(7,)], {"n": 3}),
        ([("n * m",), ("m",)], [(12,), (4,)], {"n": 3, "m": 4}),
        ([("n // 2",), ("n",)], [(3,), (7,)], {"n": 7}),
        ([("n", "m")], [("m", "n")], {"n": symbol("m"), "m": symbol("n")}),
    ],
)
def test_names_are_solved_from_shapes(declared, given, expected):
    assert solve(declared, given) == expected


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ([("n",), ("n",)], [(2,), (3,)], r"y must have .* n = 2 \(from x\), but has \(3,\)"),
        ([("n", 3)], [(2,)], "x must have the shape"),
        ([("2 * n",)], [(7,)], "x must have the shape"),
        ([("n + 5",)], [(2,)], "x must have the shape"),
        ([(3,)], [("n",)], "x must have the shape"),
        ([("n * m",)], [(6,)], "cannot work out m, n"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(declared, given, message):
    with pytest.raises(ShapeError, match=message):
        solve(declared, given)


def test_a_wrong_dtype_names_the_field():
    declared, given = (TupleType([TensorType((), dtype)]) for dtype in ("float32", "int32"))
    with pytest.raises(InvalidTypeError, match=r"pair\[0\] must have the type float32"):
        unify(["pair"], [declared], [given])
