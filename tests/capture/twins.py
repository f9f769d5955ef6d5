"""Running one script twice, with the decorator and without, and comparing all that it leaves."""

import dataclasses
import itertools

import numpy as np
import torch

import gradsmith as gs


def contents(value):
    """`value` as nested lists of tensors and plain values, models and optimizers included."""
    if isinstance(value, torch.nn.Module):
        return contents(value.state_dict())
    if isinstance(value, torch.optim.Optimizer):
        saved = value.state_dict()
        return contents([dict(sorted(saved["state"].items())), saved["param_groups"]])
    if dataclasses.is_dataclass(value) and not isinstance(value, dict):
        return [type(value).__name__, contents(vars(value))]
    if isinstance(value, dict):
        return [type(value).__name__, *([key, contents(each)] for key, each in value.items())]
    if isinstance(value, tuple | list):
        return [type(value).__name__, *map(contents, value)]
    return value.detach().clone() if torch.is_tensor(value) else value


def assert_alike(found, expected, tolerance=2e-4, path="it"):
    assert type(found) is type(expected), f"{path} is {found!r}, not {expected!r}"
    if isinstance(expected, list):
        assert len(found) == len(expected), f"{path} is {found!r}, not {expected!r}"
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, tolerance, f"{path}[{position}]")
    elif isinstance(expected, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance / 10, msg=lambda text: f"{path}: {text}"
        )
    else:
        assert found == expected, path


class Counting:
    """`gs.jit`, keeping the functions that it has made."""

    def __init__(self, **options):
        self.options, self.made = options, []

    def __call__(self, function):
        self.made.append(gs.jit(function, **self.options))
        return self.made[-1]

    @property
    def variants(self):
        return sum(len(each._variants) for each in self.made)


def same_as_eager(script, tolerance=2e-4, **options):
    """Compare what `script(jit)` yields. Returns the number of variants that were compiled."""
    jit, runs = Counting(**options), []
    for decorator in (lambda function: function, jit):
        torch.manual_seed(0)
        runs.append([contents(each) for each in script(decorator)])
    assert runs[0], "the script yields nothing"
    assert_alike(runs[1], runs[0], tolerance)
    return jit.variants


def mlp(*widths):
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [torch.nn.Linear(before, after), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def batches(*rows, width=4):
    return [(torch.randn(n, width), torch.randint(3, (n,))) for n in rows]
