import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradsmith as gs
from gradsmith.errors import InvalidTypeError, ShapeError
from gradsmith.ir import TensorType, TupleType, symbol
from gradsmith.ir.dims import Symbol
from gradsmith.ir.types import ShapeType, broadcast_shapes, same_type, substitute_type

n, m = symbol("n"), symbol("m")
shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)


def test_a_tensor_type_is_canonical():
    type_ = TensorType(["n", np.int64(3)], np.float16)
    assert type_ == TensorType((n, 3), "float16")
    assert (type_.ndim, type_.size, type_.nbytes) == (2, 3 * n, 6 * n)
    assert repr(type_) == "float16[n, 3]"
    assert int(type_.shape[1]) == 3
    assert TensorType(()).dtype == "float32"
    assert gs.TensorStructInfo is TensorType


@pytest.mark.parametrize("shape", [(-1,), (1 << 63,), (1.5,), (None,)])
def test_bad_sizes_are_refused(shape):
    with pytest.raises(ShapeError):
        TensorType(shape)


@pytest.mark.parametrize("dtype", ["complex64", "f32", None, object()])
def test_bad_dtypes_are_refused(dtype):
    with pytest.raises(InvalidTypeError, match="not one of"):
        TensorType((), dtype)


@settings(deadline=None, derandomize=True, database=None)
@given(shapes, shapes)
def test_broadcasting_agrees_with_numpy(a, b):
    try:
        expected = np.broadcast_shapes(a, b)
    except ValueError:
        with pytest.raises(ShapeError):
            broadcast_shapes(a, b)
    else:
        assert broadcast_shapes(a, b) == expected


def test_only_a_literal_one_stretches():
    assert broadcast_shapes((n, 1), (m,)) == (n, m)
    with pytest.raises(ShapeError, match="n against m"):
        broadcast_shapes((n,), (m,))


def test_substitution_reaches_tuples_and_known_shapes():
    before = TupleType([TensorType((n, 2)), [ShapeType([n + 1])]])
    after = TupleType([TensorType((4, 2)), [ShapeType([5])]])
    assert substitute_type(before, {Symbol("n"): 4}) == after
    assert not same_type(before, after)
    assert not same_type(TupleType([TensorType(())]), TensorType(()))
