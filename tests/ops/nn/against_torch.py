"""Compiling a function of ops, with its gradients, and comparing it with one of PyTorch."""

import numpy as np
import torch

import gradsmith as gs
from gradsmith.ir.graph import flatten
from gradsmith.ir.nodes import as_expr
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.running import compiled, function_of


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def variables(arrays, symbolic=False):
    """A variable for each array. If `symbolic`, each size above 1 has a name."""
    return [
        gs.Var(
            f"x{i}",
            gs.TensorType([f"d{n}" if symbolic and n > 1 else n for n in a.shape], a.dtype),
        )
        for i, a in enumerate(arrays)
    ]


def run(function, *arrays, symbolic=False):
    """The compiled results of `function` of ops on `arrays`, as a flat list."""
    arrays = [np.asarray(each) for each in arrays]
    params = variables(arrays, symbolic)
    results = flatten(as_expr(function(*params)))
    return [np.asarray(each) for each in function_of(compiled, params, results)(*arrays)]


def with_gradients(function, wrt=None):
    """`function` made to return its result, then the gradients of the sum of its sines."""

    def extended(*params):
        y = function(*params)
        floats = [p for p in params[:wrt] if "float" in p.dtype]
        return y, *gradients(gs.op.sum(gs.op.sin(y)), floats)

    return extended


def assert_matches_torch(ours, theirs, *arrays, symbolic=False, wrt=None):
    """Values and gradients agree to rounding, in float64."""
    tensors = [torch.tensor(each) for each in arrays]
    floats = [t.requires_grad_() for t in tensors[:wrt] if t.is_floating_point()]
    y = theirs(*tensors)
    expected = [y, *torch.autograd.grad(y.sin().sum(), floats, materialize_grads=True)]
    found = run(with_gradients(ours, wrt), *arrays, symbolic=symbolic)
    for actual, desired in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            actual, desired.detach().numpy(), rtol=1e-9, atol=1e-10, strict=True
        )
