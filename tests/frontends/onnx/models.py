"""Small ONNX models for tests, and three ways to run them."""

import numpy as np
import onnx
import onnxruntime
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
