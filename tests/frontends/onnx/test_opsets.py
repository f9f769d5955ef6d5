from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.onnx.models import (
    assert_same,
    assert_trains_alike,
    compiled,
    exported,
    interpreted,
    model,
    normal,
    onnx_runtime,
)

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
WEIGHTS = {"s": np.float32([1, 1, 2, 1.5]), "a": normal(2), "b": normal(2) ** 2}


def image_model(nodes, opset):
    return model(f"g (float[n, 2, 3, 4] x) => (float[] y) {{ {nodes} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ('y = Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "linear"> (x)', 7),
        ("y = Upsample(x, s)", 9),
        ('y = Resize <mode = "linear"> (x, s)', 10),
        ("y = Resize(x, s)", 10),
        ("z = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 2.0> (x) y = Clip <max = 0.5> (z)", 7),
        ("y = Slice <starts = [1], ends = [-1], axes = [3]> (x)", 8),
        ("y, i = TopK <k = 2> (x)", 9),
        ("z = BatchNormalization <spatial = 1> (x, a, a, a, b) y = Softmax(z)", 7),
        ("z = Dropout(x) y = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (z)", 7),
    ],
)
def test_old_ops_compute_what_onnx_runtime_does(nodes, opset):
    proto, x = image_model(nodes, opset), normal(3, 2, 3, 4)
    assert_same(interpreted(gs.from_onnx(proto), x), onnx_runtime(proto, x))


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("[odd] z = Odd(x) y = Clip <min = 0.0> (z)", 9, r"Odd \(in opset 9\), in odd"),
        ("[up] y = Upsample(x)", 9, "in up\n.*cannot take 1 inputs"),
        ("y = Clip <min = 0.0> (z)", 9, "cannot convert the model from opset 9 .* z is undefined"),
        ("y = BatchNormalization <spatial = 0> (x, a, a, a, b)", 7, "cannot convert .*spatial"),
    ],
)
def test_what_cannot_be_converted(nodes, opset, message):
    with pytest.raises(gs.Error, match=message):
        gs.from_onnx(image_model(nodes, opset))


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_an_old_file_for_one_row_trains_in_batches_and_is_saved_as_it_was(opset, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU6(), nn.Flatten(), nn.Linear(12, 2))
    proto = exported(net, x := torch.randn(1, 2, 6), opset_version=opset)
    trainer = assert_trains_alike(proto, net, [torch.randn(5, 2, 6), torch.randn(3, 2, 6)])
    gs.save_onnx(proto, trainer, tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert_same(onnx_runtime(saved, x.numpy()), [net(x).detach().numpy()])
    for each in (saved, proto):
        each.graph.ClearField("initializer")
    assert saved == proto


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inception_v1", "shufflenet", "squeezenet", "resnet50"])
def test_the_model_zoo_takes_a_batch(name):
    module = gs.from_onnx(LIGHT / f"light_{name}.onnx")
    assert str(module["backbone"].params[0].type) == "float32[batch, 3, 224, 224]"
    if name == "squeezenet":
        x = normal(2, 3, 224, 224)
        rows = [onnx_runtime(LIGHT / f"light_{name}.onnx", row[None])[0] for row in x]
        assert_same(compiled(module)(x), [np.concatenate(rows)], 1e-4)
