"""Files that were exported for one row, at other batch sizes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from gradsmith.ir import Call, postorder
from tests.frontends.onnx.models import (
    Net,
    assert_same,
    assert_trains_alike,
    exported,
    interpreted,
    model,
    normal,
    onnx_runtime,
)


def input_shapes(module, count=1):
    return [tuple(map(str, x.shape)) for x in module["backbone"].params[:count]]


def assigned(m, x):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    return y


def shuffled(m, x):
    return x.view(1, 2, 2, 6).transpose(1, 2).reshape(1, -1)


def sampled(m, x):
    return F.grid_sample(x[:, None], x.view(1, 3, 4, 2).tanh(), align_corners=False)


INDEPENDENT = {
    "channel shuffle": lambda: Net(shuffled),
    "class token": lambda: Net(lambda m, x: torch.cat([m.w, x], 1)[:, :3], w=torch.randn(1, 1, 6)),
    "encoder": lambda: nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)),
    "tokens as rows": lambda: Net(lambda m, x: m.f(x.view(4, 6)).view(1, 4, 2), f=nn.Linear(6, 2)),
    "bias for each head": lambda: Net(
        lambda m, x: (x.view(2, 2, 6) + m.w).softmax(1).view(1, 24), w=torch.randn(2, 2, 6)
    ),
    "unwrapped row": lambda: Net(lambda m, x: x[0].cumsum(1)[None]),
    "gather": lambda: Net(lambda m, x: x.gather(1, x.argmax(1, keepdim=True))),
    "pooling at a position": lambda: Net(
        lambda m, x: x[torch.arange(x.shape[0]), x[..., 0].argmax(-1)]
    ),
    "assignment": lambda: Net(assigned),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4)),
    "resize": lambda: Net(lambda m, x: F.interpolate(x[:, None], (5, 9), mode="bilinear")),
    "grid sample": lambda: Net(sampled),
    "lstm": lambda: Net(lambda m, x: m.f(x)[1][0], f=nn.LSTM(6, 3, 2, batch_first=True)),
    "gru": lambda: Net(
        lambda m, x: m.f(x)[0], f=nn.GRU(6, 3, batch_first=True, bidirectional=True)
    ),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_each_row_gets_what_it_got_alone(name):
    torch.manual_seed(0)
    proto = exported(INDEPENDENT[name]().eval(), torch.randn(1, 4, 6), opset_version=17)
    module = gs.from_onnx(proto)
    assert input_shapes(module) == [("batch", "4", "6")]
    x = normal(3, 4, 6)
    alone = [onnx_runtime(proto, row[None])[0] for row in x]
    assert_same(interpreted(module, x), [np.concatenate(alone, int(name == "lstm"))])


def test_layers_stay_whole():
    net = nn.Sequential(nn.Conv1d(4, 4, 3), nn.LayerNorm(4), nn.Flatten(), nn.Softmax(1))
    module = gs.from_onnx(exported(net, torch.randn(1, 4, 6), opset_version=17))
    nodes = postorder([module.graph("backbone").result])
    names = {node.op.name for node in nodes if isinstance(node, Call)}
    assert names >= {"nn.conv1d", "nn.layer_norm", "nn.softmax"}


@pytest.mark.slow
def test_attention_with_the_batch_inside_its_heads_trains():
    torch.manual_seed(0)
    net = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True))
    proto = exported(net, torch.randn(1, 4, 6), do_constant_folding=False, opset_version=14)
    assert_trains_alike(proto, net, [torch.randn(rows, 4, 6) for rows in (4, 1, 2)])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax <axis = 0> (x)",
        "m = ReduceMean(x) y = Sub(x, m)",
        "t = Transpose(x) y = MatMul(x, t)",
        "t = Transpose(x) y = MatMul(t, x)",
        "y = CumSum(x, zero)",
        "y = Concat <axis = 0> (x, x)",
        "y = Gather(x, zeros)",
        "r = Gather(x, zero) y = Sub(x, r)",
        "y = Squeeze(x)",
        "u = Unsqueeze(x, two) t = Concat <axis = 2> (u, u)"
        "y, m, v = BatchNormalization <training_mode = 1> (t, a, b, c, d)",
    ],
)
def test_rows_that_would_mix_stay_one(nodes):
    weights = {name: normal(4) ** 2 + index for index, name in enumerate("abcd")}
    text = f"g (float[1, 4] x) => (float[] y) {{ {nodes} }}"
    module = gs.from_onnx(model(text, zero=0, zeros=[0], two=[2], **weights))
    assert input_shapes(module) == [("1", "4")]


def test_inputs_of_one_row_share_the_batch_and_others_stay():
    text = """g (float[1, t] x, float[3] w, float[1] s) => (float[] y, float[] z) {
        y = Mul(x, x)  u = Unsqueeze(s, one)  z = Add(u, w) }"""
    module = gs.from_onnx(model(text, one=[1]))
    assert input_shapes(module, 3) == [("batch", "t"), ("3",), ("batch",)]
    x, w, s = normal(2, 5), normal(3), normal(2)
    assert_same(interpreted(module, x, w, s), [x * x, s[:, None] + w])


def test_a_file_with_a_batch_of_its_own_is_left_alone():
    for rows in ("n", "8"):
        text = f"g (float[{rows}, 4] x, float[1, 4] w) => (float[] y) {{ y = Add(x, w) }}"
        assert input_shapes(gs.from_onnx(model(text)), 2) == [(rows, "4"), ("1", "4")]


def test_dynamic_renames_the_batch_or_keeps_an_input_at_one_row():
    proto = model("g (float[1, 4] x, float[1, 4] w) => (float[] y) { y = Add(x, w) }")
    module = gs.from_onnx(proto, {"x": {0: "rows"}, "w": {0: None}})
    assert input_shapes(module, 2) == [("rows", "4"), ("1", "4")]


def test_dynamic_finds_the_rows_on_another_axis():
    net = Net(lambda m, x, h: m.cells(x, h)[0].view(4, 1, 3), cells=nn.GRU(6, 3, 2))
    proto = exported(net, torch.randn(4, 1, 6), torch.randn(2, 1, 3))
    module = gs.from_onnx(proto, {"x0": {1: "batch"}, "x1": {1: "batch"}})
    x, h = torch.randn(4, 5, 6), torch.randn(2, 5, 3)
    assert_same(interpreted(module, x, h), [net.cells(x, h)[0].detach().numpy()])


def test_dynamic_lets_rows_mix_as_onnx_defines():
    text = "g (float[1, 2, 2] x) => (float[] y) { f = Reshape(x, s) y = Softmax <axis = 0> (f) }"
    module, x = gs.from_onnx(model(text, s=[1, -1]), {"x": {0: "batch"}}), torch.randn(3, 2, 2)
    assert_same(interpreted(module, x), [x.view(3, 4).softmax(0).numpy()])


@pytest.mark.parametrize("rows", [1, 3])
def test_dynamic_frees_other_axes_through_fixed_reshapes(rows):
    torch.manual_seed(0)
    net = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True))
    proto = exported(net, torch.randn(rows, 5, 8), opset_version=17)
    module, x = gs.from_onnx(proto, {"x0": {0: "n", 1: "length"}}), torch.randn(4, 7, 8)
    assert input_shapes(module) == [("n", "length", "8")]
    assert_same(interpreted(module, x), [net(x).detach().numpy()])


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"x": {1: "width"}}, "in sum\nAdd: it works only where width is 4"),
        ({"z": {1: "width"}}, "dynamic names 'z', but the inputs are x"),
        ({"x": {5: "width"}}, "no axis 5"),
        ({"x": {2: None}}, "no size to fix"),
        ({"x": {0: "n", 1: "n"}}, "n is 4 in x, but 1"),
        (["x"], "dynamic must look like"),
    ],
)
def test_bad_dynamic(dynamic, message):
    text = "g (float[1, 4, t] x) => (float[] y) { [sum] y = Add(x, w) }"
    with pytest.raises(gs.Error, match=message):
        gs.from_onnx(model(text, w=normal(4, 1)), dynamic)
