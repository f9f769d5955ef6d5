"""Python loops over a symbolic length."""

import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from tests.frontends.torch.agreement import Lambda, check

LENGTH = {"x": {1: "length"}}


def sequences(count):
    return (torch.randn(count, 2 * count, 3),)


def cells(x, cell):
    state, outputs = None, []
    for t in range(x.shape[1]):
        state = cell(x[:, t], state)
        outputs.append(state[0])
    return torch.stack(outputs, 1), state[1]


def differences(x, cell):
    total, steps = 0, [x[:, :1]]
    for t in range(1, x.shape[1]):
        step = (x[:, t : t + 1] - x[:, t - 1 : t]) * cell.bias_ih[:3]
        total += step.square().sum()
        steps.append(step + torch.tensor([1.0, 2, 3]))
    return torch.cat(steps, dim=1), total


def last_turn_only(x, cell):
    h = x.new_ones(x.shape[0], 3)
    for t in range(x.size(1)):
        seen = h @ cell.weight_ih.T
        h = x[..., t, :] if t == 0 else (h * x[..., t, :]).tanh()
    return seen


@pytest.mark.parametrize(
    "function",
    [cells, *(pytest.param(f, marks=pytest.mark.slow) for f in (differences, last_turn_only))],
)
def test_a_loop_becomes_a_scan(function):
    module = check(Lambda(function, nn.LSTMCell(3, 2)).eval(), sequences, (1, 5), LENGTH)
    assert "scan" in module.script()


def counts_its_outputs(x):
    outputs = [x[:, t] for t in range(x.shape[1])]
    return torch.stack(outputs).sum(0) / len(outputs)


def adds_up_its_outputs(x):
    return sum([x[:, t] for t in range(x.shape[1])])


def has_a_counter(x):
    h, turns = x[:, 0], 0
    for t in range(x.shape[1]):
        h, turns = h + x[:, t] if turns < 7 else h, turns + 1
    return h


def treats_one_turn_apart(x):
    return torch.stack([x[:, t] * (2 if t == 7 else 1) for t in range(x.shape[1])])


def looks_two_turns_back(x):
    before, last = x[:, 0].sin(), x[:, 0].cos()
    for t in range(x.shape[1]):
        before, last = last, before * x[:, t]
    return last


def stops_early(x):
    h = x[:, 0]
    for t in range(x.shape[1]):
        h = h + x[:, t]
        if t > 0:
            break
    return h


def writes_outside(x):
    y = torch.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, t] = x[:, t]
    return y


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counts_its_outputs, "other results"),
        (adds_up_its_outputs, "other than by torch.stack"),
        (has_a_counter, "a Python number changes"),
        (treats_one_turn_apart, "other than to index"),
        (looks_two_turns_back, "more than the turn before it"),
        (stops_early, "run to its end"),
        (writes_outside, "fixes its size"),
    ],
)
def test_turns_that_may_differ_fix_the_length(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        gs.from_torch(Lambda(function).eval(), torch.randn(2, 3, 3), LENGTH)
