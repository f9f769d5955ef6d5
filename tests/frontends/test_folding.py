"""Shape arithmetic as exporters write it. `s` is the shape (n, m, 6), and `r` becomes a shape."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from tests.frontends.onnx.models import assert_same, interpreted, model, normal, onnx_runtime

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "three": [3], "minus": [-1], "swap": [1, 0]}
AS_FLOAT = "f = Cast <to = 1> (s)"


def shaped_by(nodes):
    text = f"g (float[n, m, 6] x) => (float[] y) {{ s = Shape(x) {nodes} y = ConstantOfShape(r) }}"
    proto = model(text, half=np.float32(1.5), third=np.float32(3), odd=np.float32(0.3), **CONSTANTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("r = Gather(s, swap)", ("m", "n")),
        ("a = Slice(s, zero, minus)  r = Concat <axis = 0> (a, two)", ("n", "m", 2)),
        ("r = ReduceProd(s)", ("6 * n * m",)),
        ("a = Size(x)  b = Gather(s, one)  r = Div(a, b)", ("6 * n",)),
        ("a = Add(s, one)  r = Div(a, two)", ("(n + 1) // 2", "(m + 1) // 2", 3)),
        ("r = Mod(s, three)", ("n % 3", "m % 3", 0)),
        ("r = Min(s, three)", ("min(n, 3)", "min(m, 3)", 3)),
        ("a = Cast <to = 6> (s)  b = Mul(a, a)  r = Cast <to = 7> (b)", ("n * n", "m * m", 36)),
        (
            "a = Concat <axis = 0> (s, minus)  e = Equal(a, minus)  r = Where(e, one, a)",
            ("n", "m", 6, 1),
        ),
        (
            f"{AS_FLOAT}  a = Mul(f, half)  b = Floor(a)  r = Cast <to = 7> (b)",
            ("3 * n // 2", "3 * m // 2", 9),
        ),
        (
            f"{AS_FLOAT}  a = Div(f, third)  b = Ceil(a)  r = Cast <to = 7> (b)",
            None,
        ),
        ("a = Sub(s, three)  b = Div(a, two)  r = Add(b, three)", None),  # rounds toward zero
        ("a, b, c = Split <num_outputs = 3> (s)  r = Concat <axis = 0> (c, a)", (6, "n")),
    ],
)
def test_folds_into_dimensions(nodes, shape):
    proto = shaped_by(nodes)
    module = gs.from_onnx(proto)
    if shape is not None:
        assert module["backbone"].ret_type == gs.TensorType(shape)
    for x in (normal(1, 2, 6), normal(7, 4, 6)):
        assert_same(interpreted(module, x), onnx_runtime(proto, x))


@pytest.mark.parametrize(
    "nodes",
    [
        "e = Equal(s, one)  r = Where(e, two, s)",
        f"{AS_FLOAT}  a = Mul(f, odd)  r = Cast <to = 7> (a)",
        "a = Cast <to = 3> (s)  r = Cast <to = 7> (a)",
    ],
)
def test_refuses_what_is_no_polynomial(nodes):
    with pytest.raises(UnsupportedError, match="ConstantOfShape"):
        gs.from_onnx(shaped_by(nodes))
