"""Small ONNX models for tests, and three ways to run them."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

import gradsmith as gs
from gradsmith.ir.unify import Match, solve_dims
from gradsmith.ops.interpreter import evaluate


def model(text, opset=21, functions="", **initializers):
    """A model from a graph in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    parsed = onnx.parser.parse_model(f"{header} {text} {functions}")
    for name, value in initializers.items():
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return parsed


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def _arguments(module, inputs):
    return [*map(np.asarray, inputs), *(weight.array for weight in module.weights.values())]


def _listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def interpreted(module, *inputs):
    params, result = module.graph("backbone")
    values = dict(zip(params, _arguments(module, inputs), strict=True))
    sizes = solve_dims([Match(var.name_hint, var.shape, x.shape) for var, x in values.items()])
    return _listed(evaluate(result, values, sizes))


def compiled(module):
    backbone = gs.VirtualMachine(gs.compile(module), gs.cpu())["backbone"]
    return lambda *inputs: _listed(backbone(*_arguments(module, inputs)))


def onnx_runtime(source, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) >= len(expected)  # a backbone also returns its states
    for ours, theirs in zip(actual, expected, strict=False):
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance, strict=True)


def exported(net, *inputs, **options):
    """What PyTorch's TorchScript exporter makes of `net`. The inputs are named x0, x1 and so on."""
    file, names = io.BytesIO(), [f"x{position}" for position in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, inputs, file, dynamo=False, input_names=names, **options)
    return onnx.load_from_string(file.getvalue())


class Net(torch.nn.Module):
    """A model whose forward is `body(self, *inputs)`. Tensors among `parts` become parameters."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def assert_trains_alike(proto, net, batches, **options):
    """Train the file and `net` on `batches`, comparing their losses."""
    backbone = gs.from_onnx(proto, **options)
    trainer = gs.Trainer.create(backbone, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x in batches:
        predicted = net(x)
        loss = torch.nn.functional.mse_loss(predicted, target := torch.randn(predicted.shape))
        np.testing.assert_allclose(trainer.update(x, target), loss.item(), 1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return trainer
