import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Call, postorder
from gradsmith.passes.mode import set_mode
from tests.frontends.onnx.models import assert_same, interpreted, model, normal, onnx_runtime

NUMBERS = {"eps": 1e-3, "one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "inverse": 0.5**0.5}
ROOT = "p = Pow(d, two)  v = ReduceMean <axes = [-1]> (p)  e = Add(v, eps)  r = Sqrt(e)"
ERF = "e = Erf(a)  s = Add(e, one)"


def ops_for_training(nodes):
    scalars = {name: np.float32(value) for name, value in NUMBERS.items()}
    proto = model(f"g (float[n, 5] x) => (float[n, 5] y) {{ {nodes} }}", 11, **scalars)
    module, x = gs.from_onnx(proto), normal(5, 5)
    assert_same(interpreted(module, x), onnx_runtime(proto, x))
    result = set_mode(module.graph("backbone").result, training=True)
    return [node.op.name for node in postorder([result]) if isinstance(node, Call)]


@pytest.mark.parametrize(
    ("nodes", "whole"),
    [
        (f"m = ReduceMean <axes = [1]> (x)  d = Sub(x, m)  {ROOT}  y = Div(d, r)", "nn.normalize"),
        (f"d = Identity(x)  {ROOT}  i = Reciprocal(r)  y = Mul(i, d)", "nn.normalize"),
        (f"a = Div(x, root)  {ERF}  b = Mul(x, s)  y = Mul(b, half)", "nn.gelu"),
        (f"a = Mul(inverse, x)  {ERF}  b = Mul(half, s)  y = Mul(x, b)", "nn.gelu"),
        ("s = Sigmoid(x)  y = Mul(s, x)", "nn.silu"),
        ("e = Exp(x)  s = ReduceSum <axes = [1]> (e)  l = Log(s)  y = Sub(x, l)", "nn.log_softmax"),
        ("y = LogSoftmax(x)", "nn.log_softmax"),
    ],
)
def test_spelled_out_layers_become_one_op(nodes, whole):
    assert ops_for_training(nodes) == [whole]


@pytest.mark.parametrize(
    "nodes",
    [
        f"m = ReduceMean <axes = [0]> (x)  d = Sub(x, m)  {ROOT}  y = Div(d, r)",
        f"d = Abs(x)  {ROOT}  y = Div(x, r)",
        f"a = Div(x, two)  {ERF}  b = Mul(x, s)  y = Mul(b, half)",
        "e = Exp(x)  s = ReduceSum <axes = [1], keepdims = 0> (e)  l = Log(s)  y = Sub(x, l)",
    ],
)
def test_near_misses_keep_their_meaning(nodes):
    assert len(ops_for_training(nodes)) > 1
