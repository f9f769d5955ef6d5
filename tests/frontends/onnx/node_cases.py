"""The node cases that ship with the onnx package, and what becomes of each."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import gradsmith as gs
from gradsmith.errors import UnsupportedError


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


def _plain(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        loaded = load_model_tests(kind="node")
    return [
        Case(each.name, each.model, [*map(_plain, ins)], [*map(_plain, outs)], each.rtol, each.atol)
        for each in sorted(loaded, key=lambda each: each.name)
        for ins, outs in each.data_sets
    ]


def with_fixed_operands(case):
    """`case` with its small inputs after the first stored in the model, as exporters store them."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = []
    only_sizes = model.graph.node[0].op_type in ("Range", "ConstantOfShape", "Constant")
    for index, (declared, value) in enumerate(zip(model.graph.input, case.inputs, strict=True)):
        small = isinstance(value, np.ndarray | np.generic) and value.ndim <= 1 and value.size <= 10
        if small and (index or only_sizes or "window" in case.name):
            model.graph.initializer.append(numpy_helper.from_array(np.array(value), declared.name))
        else:
            inputs.append(value)
    return case._replace(model=model, inputs=inputs)


def imported(case):
    """`(how, module, case)`, where `how` is "passes", "passes fixed" or "refused"."""
    try:
        return "passes", gs.from_onnx(case.model), case
    except UnsupportedError:
        fixed = with_fixed_operands(case)
    try:
        return "passes fixed", gs.from_onnx(fixed.model), fixed
    except UnsupportedError:
        return "refused", None, case


def check(case, results):
    """Compare as ONNX's own runner does: dtype, shape, and values at the case's tolerance."""
    assert len(results) >= len(case.outputs)
    for actual, expected in zip(results, map(np.asarray, case.outputs), strict=False):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            wide = (each.astype(np.float64) for each in (actual, expected))
            np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)
