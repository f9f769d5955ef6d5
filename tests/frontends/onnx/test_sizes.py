import numpy as np
import pytest

import gradsmith as gs
from tests.frontends.onnx.models import assert_same, compiled, model, normal


def test_any_text_names_a_dimension():
    proto = model("g (float[a, b, c, d, e, f, g] x) => (float[] y) { y = Neg(x) }")
    names = ["past + 1", "past_1", "past + 1", "lambda", "2", "?", "?"]
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    module = gs.from_onnx(proto)
    shape = module["backbone"].params[0].shape
    assert [shape.index(size) for size in shape] == [0, 1, 0, 3, 4, 5, 6]
    gs.assert_structural_equal(gs.parse(module.script()), module)


def test_unnamed_axes_that_meet_must_be_equal():
    text = "g (float[?, 3] a, float[?, 3] b, float[?] c) => (float[?, 3] y) { [sum] y = Add(a, b) }"
    run = compiled(gs.from_onnx(model(text)))
    assert_same(run(normal(5, 3), normal(5, 3), normal(2)), [2 * normal(5, 3)])
    with pytest.raises(gs.Error, match=r"in sum: axis 0 .* 4 against 5"):
        run(normal(5, 3), normal(4, 3), normal(2))


def test_a_slice_of_a_position_table_has_the_length_of_the_sequence():
    text = """g (float[batch, seq] x) => (float[batch, seq] y) {
        n = Shape <start = 1> (x)  p = Slice(table, zero, n)  y = Add(x, p) }"""
    module = gs.from_onnx(model(text, table=normal(8), zero=[0]))
    assert module["backbone"].ret_type == gs.TensorType(("batch", "seq"))
    run = compiled(module)
    for length in (1, 8):
        assert_same(run(normal(2, length)), [normal(2, length) + normal(8)[:length]])
    with pytest.raises(gs.Error, match="8 against 9"):
        run(normal(2, 9))


def test_assumptions_hold_for_an_output_that_reads_only_shapes():
    text = (
        """g (float[n] x) => (float[3] y) { s = Shape(x)  z = ConstantOfShape(s)  y = Add(z, w) }"""
    )
    run = compiled(gs.from_onnx(model(text, w=np.float32([1, 2, 3]))))
    assert_same(run(normal(3)), [np.float32([1, 2, 3])])
    with pytest.raises(gs.Error, match="4 against 3"):
        run(normal(4))


def test_fixed_sizes_that_differ_are_an_error_at_once():
    with pytest.raises(gs.Error, match=r"in y\nAdd: axis 1 .* 4 against 3"):
        gs.from_onnx(model("g (float[n, 3] a, float[n, 4] b) => (float[] y) { y = Add(a, b) }"))
