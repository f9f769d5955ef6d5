"""Long lines of ops compile in bounded depth and size."""

import numpy as np
import pytest

import gradsmith as gs
from tests.ops.running import compiled, interpreted, value

op = gs.op


def repeated(step, times):
    def body(x):
        for _ in range(times):
            x = step(x)
        return x

    return body


def test_a_long_line_of_additions():
    x = np.arange(600, dtype="float32").reshape(6, 100)
    np.testing.assert_array_equal(value(compiled, repeated(lambda x: x + 1, 700), x), x + 700)


def test_a_long_line_of_ops_that_are_long_themselves():
    body, x = repeated(lambda x: op.random.fold_in(x, x), 45), np.arange(16)
    np.testing.assert_array_equal(value(compiled, body, x), value(interpreted, body, x))


def test_a_long_line_of_shuffles():
    x = np.arange(60, dtype="float32").reshape(6, 10)
    body = repeated(lambda x: op.reshape(op.permute_dims(x), (6, 10)), 30)
    expected = repeated(lambda x: x.T.reshape(6, 10), 30)(x)
    np.testing.assert_array_equal(value(compiled, body, x), expected)


def test_a_long_line_of_lookups():
    table = (np.arange(11) + 1) % 11
    found = value(compiled, lambda t: repeated(lambda x: op.gather(t, [x]), 60)(t), table)
    np.testing.assert_array_equal(found, (table + 60) % 11)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fused_padding_is_rounded_like_stored_padding(dtype):
    def body(x):
        return op.unslice(x.astype(dtype), [1], [3], [1], 0.1).astype("float32")

    tenth = {"float16": 1638 / 2**14, "bfloat16": 205 / 2**11}[dtype]
    assert value(compiled, body, np.ones(1, "float32")).tolist() == [tenth, 1, tenth]
