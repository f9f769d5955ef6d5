"""Running a Python function of ops on arrays, by the interpreter and by the compiler."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.passes.autodiff.reverse import gradients


def interpreted(module, name):
    return lambda *args: gs.testing.interpret(module, name, *args)


def compiled(module, name):
    return gs.VirtualMachine(gs.compile(module), gs.cpu())[name]


both_runners = pytest.mark.parametrize("runner", [interpreted, compiled])


def tensor(*shape, dtype="float32", name="x"):
    return gs.Var(name, gs.TensorType(shape, dtype))


def function_of(runner, params, result):
    return runner(gs.IRModule.from_expr(gs.Function(params, result)), "main")


def _variables(arrays):
    return [tensor(*a.shape, dtype=a.dtype, name=f"x{i}") for i, a in enumerate(arrays)]


def value(runner, body, *arrays):
    """`body` of the arrays."""
    arrays = [np.asarray(each) for each in arrays]
    params = _variables(arrays)
    return function_of(runner, params, body(*params))(*arrays)


def slopes(runner, body, *arrays):
    """The gradient of the sum of `body`, for each of the arrays."""
    return value(runner, lambda *xs: gradients(gs.op.sum(body(*xs)), xs), *arrays)
