"""Whole models as their exporters wrote them: they predict, train, and go home again."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.onnx.models import assert_same, normal, onnx_runtime


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(4, 5, batch_first=True, bidirectional=kind is nn.GRU)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def encoder():
    # Inside a Sequential, since the exporter would trace the layer's optional flags as tensors.
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True))


@pytest.mark.parametrize(
    ("build", "shape", "opset"),
    [
        (convolutional, (2, 6, 6), 11),
        (encoder, (5, 8), 14),
        (lambda: Recurrent(nn.LSTM), (3, 4), 17),
        (lambda: Recurrent(nn.GRU), (3, 4), 20),
    ],
    ids=["convolutional", "encoder", "lstm", "gru"],
)
def test_trains_as_pytorch_does(build, shape, opset, tmp_path):
    torch.manual_seed(0)
    net, path = build().eval(), tmp_path / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net, (torch.from_numpy(normal(2, *shape)),), path, dynamo=False, opset_version=opset,
            input_names=["x"], dynamic_axes={"x": {0: "batch"}},
            do_constant_folding=False, keep_initializers_as_inputs=True,
        )  # fmt: skip
    trainer = gs.Trainer.create(gs.from_onnx(path), gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for rows in (4, 1, 7):
        x = normal(rows, *shape)
        predicted = net(torch.from_numpy(x))
        target = normal(*predicted.shape)
        loss = nn.functional.mse_loss(predicted, torch.from_numpy(target))
        np.testing.assert_allclose(trainer.update(x, target), loss.item(), 1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    gs.save_onnx(path, trainer, path)
    assert_same(onnx_runtime(path, x), [net(torch.from_numpy(x)).detach().numpy()], 1e-4)


@pytest.mark.models
def test_minilm(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    trainer = gs.Trainer.create(gs.from_onnx(path), gs.loss.MSELoss(), gs.optimizer.AdamW(1e-4))
    for batch, length in ((1, 3), (3, 17)):
        ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        mask = (np.arange(length) < length - 4 * np.arange(batch)[:, None]).astype(np.int64)
        inputs = ids, mask, np.zeros_like(ids)
        (expected,) = onnx_runtime(path, *inputs)
        assert_same([trainer.predict(*inputs)], [expected], 1e-4)
    target = np.roll(expected, 1, axis=0)
    losses = [float(trainer.update(inputs, target)) for _ in range(8)]
    assert losses[0] == pytest.approx(np.mean((expected - target) ** 2), 1e-4)
    assert losses[-1] < 0.6 * losses[0]
    gs.save_onnx(path, trainer, tmp_path / "tuned.onnx")
    assert_same(onnx_runtime(tmp_path / "tuned.onnx", *inputs), [trainer.predict(*inputs)], 1e-4)


def test_equal_layers_train_apart_and_a_layer_called_twice_stays_one(tmp_path):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    clone = copy.deepcopy(first)
    net, (x, y) = nn.Sequential(first, clone, first, clone), torch.randn(2, 3, 5, 4)
    path = tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), path, dynamo=False, opset_version=17)
    trainer = gs.Trainer.create(gs.from_onnx(path), gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    trainer.update(x, y)
    nn.functional.mse_loss(net(x), y).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    gs.save_onnx(path, trainer, path)
    found = [trainer.predict(x), *onnx_runtime(path, x.numpy())]
    assert_same(found, [net(x).detach().numpy()] * 2, 1e-4)
