"""Writes the files of this folder. Run it with c390bf9's gradsmith: later ones must read them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import torch
from safetensors.numpy import save_file

import gradsmith as gs

HERE = Path(__file__).parent
X = np.linspace(-2, 2, 15, dtype="float32").reshape(5, 3)


class Mixed(torch.nn.Module):
    """Parameters in both half precisions, an unused one, and a frozen one with a view."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 4).half(), torch.nn.Linear(4, 3).bfloat16()
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("mix", torch.randn(3, 3))
        self.register_buffer("shift", self.mix[1])

    def forward(self, x):
        hidden = self.first((x @ self.mix).half()).tanh()
        return self.second(hidden.bfloat16()).float() + self.shift


def tied():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 3))
    model[2].weight = torch.nn.Parameter(model[0].weight.t())
    return model


def onnx_model(nodes, **weights):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[n, 3] x) => (float[n, 3] y)'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(3, value, "f"), name))
    return model


def normalized_by_torch():
    norm = torch.nn.InstanceNorm1d(1, affine=True, track_running_stats=True)
    layers = torch.nn.BatchNorm1d(3), torch.nn.Unflatten(1, (1, 3)), norm, torch.nn.Flatten()
    return gs.from_torch(torch.nn.Sequential(*layers), (torch.tensor(X),))


def normalized_by_onnx():
    nodes = "y, m, v = BatchNormalization <training_mode = 1> (x, scale, bias, mean, var)"
    return gs.from_onnx(onnx_model(nodes, scale=2, bias=0.5, mean=0, var=1))


def merged_with_statistics():
    """A bias that is stored as the running mean, and a running variance stored as the scale."""
    nodes = """bias = Identity(mean)  var = Identity(scale)
        h = BatchNormalization(x, scale, bias, mean, var)  y = Mul(h, w)"""
    return gs.from_onnx(onnx_model(nodes, scale=1, mean=0, w=0.5))


def trainer_of(module):
    return gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.Adam(0.01), accumulate=2)


def store(name, model):
    """A run that stops inside a group of calls, and what its next call gave."""
    module = gs.from_torch(model, (torch.tensor(X),))
    gs.save_module(module, HERE / f"{name}.script")
    trainer = trainer_of(module)
    for _ in range(5):
        trainer.update(X, X)
    trainer.save(HERE / f"{name}.checkpoint")
    with tempfile.TemporaryDirectory() as folder:
        trainer.export_library(folder)
        shutil.copy(Path(folder, "model.state"), HERE / f"{name}.state")
    loss = trainer.update(X, X)
    save_file({"loss": loss, **trainer.export_params()}, HERE / f"{name}.next.safetensors")
    return module


if __name__ == "__main__":
    torch.manual_seed(0)
    mixed = store("mixed", Mixed())
    store("tied", tied())
    setup = gs.SetupTrainer(
        gs.loss.MSELoss(), gs.optimizer.SGD(0.1), [gs.TensorType(("batch", 3))] * 2
    )
    gs.save_module(setup(mixed), HERE / "step.script")
    gs.save_module(normalized_by_torch(), HERE / "torch_norms.script")
    gs.save_module(normalized_by_onnx(), HERE / "onnx_norm.script")
    merged = trainer_of(merged_with_statistics())
    for _ in range(3):
        merged.update(X, X)
    merged.save(HERE / "merged.checkpoint")
