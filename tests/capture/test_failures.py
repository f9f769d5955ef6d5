"""A step that raises or is refused says where, and changes nothing."""

import math
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, batches, contents, descend


@pytest.mark.parametrize("warm", [False, True])
def test_a_call_that_fails_changes_nothing(warm):
    model, calls = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), []
    optimizer = torch.optim.Adam(model.parameters())

    @gs.jit
    def step(x, y, fail=False):
        calls.append(descend(optimizer, F.cross_entropy(model(x), y)))
        if fail:
            raise KeyError("mine")

    ((x, y),) = batches(5)
    if warm:
        step(x, y)
    before = contents([model, optimizer, calls])
    for error, args in [
        (IndexError, (x, y + 3)),
        (FloatingPointError, (x * math.nan, y)),
        (KeyError, (x, y, True)),
        (RuntimeError, (x[:, :3], y)),
    ]:
        with pytest.raises(error):
            step(*args)
        assert_alike(contents([model, optimizer, calls]), before, 0)


GENERATOR, NUMBERS = np.random.default_rng(0), iter(range(9))
REFUSED = {
    "random number": lambda x: x * random.random(),
    "random number ": lambda x: x * np.random.randn(),
    "random number  ": lambda x: x * GENERATOR.normal(),
    "clock": lambda x: (x, time.time()),
    "iterator": lambda x: x * next(NUMBERS),
    "file": lambda x: open(__file__).close(),
    "generator": lambda x: torch.manual_seed(0),
    "depends on the data": lambda x: x.unique(),
    "grad_fn": lambda x: (x.clone().requires_grad_() * 2).grad_fn.register_hook(print),
    "NumPy": lambda x: x.numpy().sum(),
    "linalg_eig": lambda x: torch.linalg.eig(x),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_compiled_is_one_short_error_with_the_line(words, capfd):
    function = REFUSED[words]
    with pytest.raises(gs.Error, match=words.strip()) as raised:
        gs.jit(function)(torch.ones(3, 3))
    assert raised.value.where == f"{__file__}:{function.__code__.co_firstlineno}"
    assert raised.value.hint and len(str(raised.value)) < 500 and not capfd.readouterr().err
