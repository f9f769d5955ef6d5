"""Recurrent layers, loops and branches, whose steps and paths are not known at import."""

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, postorder
from tests.frontends.onnx.models import (
    Net,
    assert_same,
    assert_trains_alike,
    compiled,
    exported,
    interpreted,
    model,
    normal,
    onnx_runtime,
)


def op_names(module):
    nodes = postorder([module.graph("backbone").result])
    return [node.op.name for node in nodes if isinstance(node, Call)]


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_takes_any_lengths(kind, gates):
    text = f"""g (float[t, n, 4] x, int32[n] lengths) => (float[] y, float[] h) {{
        y, h = {kind} <hidden_size = 5, direction = "bidirectional"> (x, w, r, b, lengths) }}"""
    weights = {"w": (2, gates * 5, 4), "r": (2, gates * 5, 5), "b": (2, gates * 10)}
    proto = model(text, **{name: normal(*shape) / 2 for name, shape in weights.items()})
    module = gs.from_onnx(proto)
    for lengths in ([1], [3, 9, 1]):
        x, lengths = normal(9, len(lengths), 4), np.int32(lengths)
        assert_same(interpreted(module, x, lengths), onnx_runtime(proto, x, lengths))
    with pytest.raises(gs.Error, match="length 10"):
        interpreted(module, x, lengths + 1)


@pytest.mark.slow
def test_an_lstm_for_one_row_trains_at_any_batch_and_length():
    torch.manual_seed(0)
    net = Net(lambda m, x: m.cells(x)[0], cells=nn.LSTM(3, 4, batch_first=True))
    proto = exported(net, torch.randn(1, 5, 3), dynamic_axes={"x0": {1: "length"}})
    assert_trains_alike(proto, net, [torch.randn(2, 30, 3), torch.randn(3, 1, 3)] * 2)


STEP = "a = MatMul(h, w)  b = Add(a, v)  next = Tanh(b)"
LOOPS = {
    "scan": f"""h0 = ReduceMax <keepdims = 0> (x, one)
        y, z = Scan(h0, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -2],
            scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            body = f (float[n, 3] h, float[n, 3] v, float[n, 3] u) => (float[] next, float[] out) {{
                {STEP}  out = Mul(next, u) }}>""",
    "counted": f"""h0 = ReduceMax <keepdims = 0> (x, one)  t = Shape <start = 1, end = 2> (x)
        m = Squeeze(t)
        y, z = Loop(m, yes, h0) <body = f (int64 i, bool c, float[n, 3] h)
            => (bool d, float[n, 3] next, float[n, 3] out) {{
            v = Gather <axis = 1> (x, i)  {STEP}  d = Identity(c)  out = Neg(next) }}>""",
    "appending": f"""h0 = ReduceMax <keepdims = 0> (x, one)  t = Shape <start = 1, end = 2> (x)
        m = Squeeze(t)  empty = SequenceEmpty()
        y, all = Loop(m, yes, h0, empty) <body = f (int64 i, bool c, float[n, 3] h, seq(float[]) s)
            => (bool d, float[n, 3] next, seq(float[]) longer) {{
            j = Add(i, unit)  from = Unsqueeze(i, zero)  to = Unsqueeze(j, zero)
            cut = Slice(x, from, to, one)  v = Squeeze(cut, one)  {STEP}  d = Identity(c)
            longer = SequenceInsert(s, next) }}>
        z = ConcatFromSequence <axis = 1> (all)""",
}


@pytest.mark.parametrize("rows", ["n", "1"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_a_symbolic_length(name, rows):
    text = f"g (float[n, t, 3] x) => (float[] y, float[] z) {{ {LOOPS[name]} }}"
    weights = {"w": normal(3, 3), "zero": [0], "one": [1], "unit": 1, "yes": True}
    module = gs.from_onnx(model(text.replace("[n,", f"[{rows},"), **weights))
    assert op_names(module).count("scan") == 1
    for x in (normal(2, 1, 3), normal(3, 12, 3)):
        assert_same(interpreted(module, x), onnx_runtime(model(text, **weights), x))


def halving(limit, collects=False):
    """A loop that halves `x` until its sum is below 1."""
    result = "total = ReduceSum(all)  y = Add(last, total)" if collects else "y = Neg(last)"
    text = f"""g (float[n] x, int64 m) => (float[n] y) {{
        last{", all" * collects} = Loop({limit}, yes, x) <body = f (int64 i, bool c, float[n] h)
            => (bool d, float[n] next{", float s" * collects}) {{
            next = Mul(h, half)  s = ReduceSum <keepdims = 0> (next)  d = Greater(s, unit) }}>
        {result} }}"""
    scalars = {"half": np.float32(0.5), "unit": np.float32(1), "endless": 2**63 - 1}
    return model(text, yes=True, twenty=20, **scalars)


@pytest.mark.parametrize(
    ("limit", "collects"), [("", False), ("endless", False), ("m", False), ("twenty", True)]
)
def test_a_loop_that_the_data_end(limit, collects):
    proto = halving(limit, collects)
    run = compiled(gs.from_onnx(proto))
    for x, m in (([0.5, 0.1], 5), ([40, 3, 1], 9), ([1e9], 3), ([7], 0)):
        inputs = np.float32(x), np.array(m)
        assert_same(run(*inputs), onnx_runtime(proto, *inputs))


def test_a_loop_that_never_ends_is_an_error():
    with pytest.raises(gs.Error, match="1024 steps"):
        compiled(gs.from_onnx(halving("")))(np.float32([np.inf]), np.array(0))


def test_a_counter_bounds_a_loop():
    text = """g (float[n] x) => (float[n] y) {
        k, y = Loop(, yes, start, x) <body = f (int64 i, bool c, int64 j, float[n] h)
            => (bool d, int64 l, float[n] next) {
            l = Add(j, two)  d = Less(l, end)  next = Add(h, x) }> }"""
    run = compiled(gs.from_onnx(model(text, yes=True, start=1, two=2, end=4000)))
    assert_same(run(np.float32([1, 2])), [np.float32([2001, 4002])])


GROWING = """y = Loop(m, , x) <body = f (int64 i, bool c, float[] h) => (bool d, float[] next) {
    d = Identity(c)  next = Concat <axis = 0> (h, x) }>"""


def test_a_loop_whose_state_grows_is_unrolled_if_it_can_be():
    module = gs.from_onnx(model(f"g (float[n] x) => (float[] y) {{ {GROWING} }}", m=11))
    assert_same(interpreted(module, normal(2)), [np.tile(normal(2), 12)])
    with pytest.raises(UnsupportedError, match=r"Loop \(whose step turns float32\[n\] into"):
        gs.from_onnx(model(f"g (float[n] x, int64 m) => (float[] y) {{ {GROWING} }}"))


def test_a_mask_in_a_body_is_told_from_a_bias():
    text = """g (float[t, 3] x) => (float[] y) { y = Scan(x) <num_scan_inputs = 1,
        body = f (float[3] v) => (float[3] out) { a = Mul(v, mask)  out = Add(a, bias) }> }"""
    module = gs.from_onnx(model(text, mask=np.float32([1, 0, 1]), bias=np.float32([0, 1, 0])))
    roles = {name: weight.role for name, weight in module.weights.items()}
    assert roles == {"mask": "frozen", "bias": "parameter"}


def test_only_the_branch_that_is_taken_checks_its_indices():
    text = """g (float[3] x, int64 i) => (float y) { c = Less(i, three)
        y = If(c) <then_branch = t () => (float p) { p = Gather(x, i) },
                   else_branch = e () => (float q) { q = ReduceSum <keepdims = 0> (x) }> }"""
    run, x = compiled(gs.from_onnx(model(text, three=3))), np.float32([1, 2, 4])
    assert [float(run(x, np.array(i))[0]) for i in (1, 7)] == [2, 7]


def test_statistics_cannot_be_updated_in_a_branch():
    text = """g (float[n, 2] x, bool c) => (float[n, 2] y) {
        y = If(c) <else_branch = e () => (float[n, 2] q) { q = Neg(x) },
            then_branch = t () => (float[n, 2] p) {
                p, m, v = BatchNormalization <training_mode = 1> (x, a, a, mean, variance) }> }"""
    with pytest.raises(UnsupportedError, match="around a batch norm"):
        gs.from_onnx(model(text, a=normal(2), mean=normal(2), variance=normal(2) ** 2))
