"""Comparing an imported model with PyTorch: results, new states and gradients."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import gradsmith as gs
from gradsmith.ir import Function, Tuple
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import flatten
from gradsmith.ops.primitives.random import fold_in
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.mode import set_mode


class Lambda(nn.Module):
    """`function(x, *weights)`. Tensors among the weights train; modules are passed as they are."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.count = function, len(weights)
        for index, each in enumerate(weights):
            setattr(self, f"w{index}", nn.Parameter(each) if torch.is_tensor(each) else each)

    def forward(self, x):
        return self.function(x, *(getattr(self, f"w{index}") for index in range(self.count)))


def split_call(arguments):
    return ((), arguments) if isinstance(arguments, dict) else (arguments, {})


def tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf)]


def in_mode(module, training, seed=0):
    params, result = module.graph("backbone")
    key = fold_in(gs.const(seed, "int64"), gs.const(0, "int64"))
    return params, flatten(set_mode(result, training, key))


def interpreted(module, params, results, arguments):
    inputs = [x.detach().numpy() for x in tensors_in(arguments)]
    weights = [module.weights[var.name_hint].array for var in params[len(inputs) :]]
    return gs.testing.interpret(Function(params, Tuple(results)), *inputs, *weights)


def run(module, *arguments, training=False, seed=0):
    """The backbone's results, and then its new states."""
    return interpreted(module, *in_mode(module, training, seed), arguments)


def assert_close(actual, expected, name, tolerance):
    expected = expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    scale = max(np.abs(expected[np.isfinite(expected)] * 1.0).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=name)


def assert_agrees(module, model, arguments, training=True, tolerance=2e-5):
    """A copy of `model` gives what `module` does, in the mode of `update` or of `predict`."""
    before = dict(model.named_buffers())
    model = copy.deepcopy(model) if training else copy.deepcopy(model).eval()
    args, kwargs = split_call(pytree.tree_map_only(torch.Tensor, torch.clone, arguments))
    expected = tensors_in(model(*args, **kwargs))
    params, results = in_mode(module, training)
    states = params[len(params) - module.attrs["state_num"] :] if training else ()
    assert len(results) == len(expected) + module.attrs["state_num"]
    named = {f"output {index}": y for index, y in enumerate(expected)}
    named |= {var.name_hint: model.get_buffer(var.name_hint) for var in states}
    results = results[: len(named)]
    assert all(
        name in named or torch.equal(b, model.get_buffer(name)) for name, b in before.items()
    )

    # The sine makes each element count differently.
    floating = [y for y in results[: len(expected)] if is_float(y.dtype)]
    target = sum(y.sin().sum() for y in expected if y.requires_grad)
    if training and torch.is_tensor(target):
        target.backward()
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        variables = {var.name_hint: var for var in params}
        ours = sum(gs.op.sum(gs.op.sin(y)).astype("float64") for y in floating)
        results += gradients(ours, [variables[name] for name in trained])
        for name, p in trained.items():
            named[f"gradient of {name}"] = torch.zeros_like(p) if p.grad is None else p.grad

    actual = interpreted(module, params, results, arguments)
    for value, (name, wanted) in zip(actual, named.items(), strict=True):
        assert_close(value, wanted, name, tolerance)


def check(model, make_inputs, sizes=(1, 3), dynamic=None, tolerance=2e-5):
    """Import `model` on `make_inputs(2)`, and compare it with PyTorch at each of the `sizes`."""
    module = gs.from_torch(model, make_inputs(2), dynamic)
    for size in sizes:
        assert_agrees(module, model, make_inputs(size), tolerance=tolerance)
    if model.training:
        assert_agrees(module, model, make_inputs(1), training=False, tolerance=tolerance)
    return module
