"""Python loops of equal steps, against eager PyTorch and against the graph as it was."""

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Tuple, postorder
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.loops.roll import roll_loops
from gradsmith.passes.mode import set_mode
from tests.capture.twins import descend, mlp, same_as_eager
from tests.ops.running import tensor
from tests.passes.loops.models import scans_in

STEPS = 40
X, W, U = (tensor(3, 3, dtype="float64", name=name) for name in "xwu")
XS = tensor(3, STEPS, 3, dtype="float64", name="xs")
LAYERS = [tensor(3, 3, dtype="float64", name=f"w{n}") for n in range(STEPS)]


def cell(h, x=0.0):
    return op.tanh(h @ W + x)


def at(t):
    return op.squeeze(op.strided_slice(XS, [1], [t], [t + 1]), 1)


def states(step, start=X, times=range(STEPS)):
    found = [start]
    for t in times:
        found.append(step(found[-1], t))
    return found[1:]


def two_layers():
    pairs = states(lambda s, t: (h := cell(s[0], at(t)), op.sin(s[1] @ U + h)), (X, X))
    return op.stack([second for _, second in pairs], 1)


def split_in_pairs():
    parts = op.split(XS, STEPS // 2, 1)
    return states(lambda h, t: cell(h, op.sum(parts[t], 1)), times=range(STEPS // 2))[-1]


def logged(found):
    """Every readout is used, but only one is differentiated. The others have infinite slopes."""
    readouts = [op.sqrt(op.abs(h) * float(t == STEPS - 1)) for t, h in enumerate(found)]
    return op.stop_gradient(op.stack(readouts)) + readouts[-1]


ROLLED = {
    "plain": lambda: states(lambda h, t: cell(h))[-1],
    "a clock": lambda: states(lambda h, t: cell(h, 0.1 * t))[-1],
    "slices backward": lambda: states(lambda h, t: cell(h, at(t)), times=range(STEPS)[::-1])[-1],
    "stacked readouts": lambda: op.stack([h @ U for h in states(lambda h, t: cell(h, at(t)))], 2),
    "joined": lambda: op.concat([X, *states(lambda h, t: cell(h))], 1),
    "a loss at each step": lambda: sum(
        op.mean(op.sin(h @ U)) for h in states(lambda h, t: cell(h))
    ),
    "a state in the middle": lambda: (found := states(lambda h, t: cell(h)))[-1] * found[11],
    "dropout": lambda: states(lambda h, t: cell(op.nn.dropout(h, 0.2)[0], X))[-1],
    "two loops": lambda: states(lambda h, t: op.sin(h @ U), states(lambda h, t: cell(h))[-1])[-1],
    "two layers": two_layers,
    "split": split_in_pairs,
}


def leapfrog():
    return states(lambda s, t: (s[1], cell(s[1], s[0])), (X, U))[-1][1]


def by_a_middle_state():
    found = states(lambda h, t: cell(h))
    return gs.grad(op.sum(found[-1]), found[20])


OTHERS = {
    "weights of their own": lambda: states(lambda h, t: op.tanh(h @ LAYERS[t]))[-1],
    "few steps": lambda: states(lambda h, t: cell(h), times=range(8))[-1],
    "elementwise": lambda: states(lambda h, t: h * X + 0.5, times=range(20))[-1],
    "one step differs": lambda: states(lambda h, t: cell(h, U if t == 20 else X))[-1],
    "irregular slices": lambda: states(lambda h, t: cell(h, at(t * t % STEPS)))[-1],
    "leapfrog": leapfrog,
    "a gradient of few readouts": lambda: logged(states(lambda h, t: cell(h))),
    "a gradient by a state": by_a_middle_state,
}


@pytest.mark.parametrize("name", [*ROLLED, *OTHERS])
def test_rolling_changes_no_value_and_no_gradient(name):
    y = set_mode((ROLLED | OTHERS)[name](), True, gs.const(1, "int64"))
    before = Tuple([y, *gs.grad(op.sum(op.sin(y)), [X, W, U, XS])])
    after = roll_loops(before)
    if name in ROLLED:
        assert len(postorder([after])) < len(postorder([before])) / 2
    elif name in list(OTHERS)[:3]:
        assert after is before
    rng = np.random.default_rng(0)
    values = {x: rng.normal(size=x.shape) * 0.6 for x in (X, W, U, XS, *LAYERS)}
    found, expected = (evaluate(expand_gradients(root), values) for root in (after, before))
    for actual, desired in zip(found, expected, strict=True):
        assert np.isfinite(desired).all()
        np.testing.assert_allclose(actual, desired, rtol=1e-9, atol=1e-12 * np.abs(desired).max())


def test_a_jitted_solver_is_one_loop_each_way():
    made = []

    def script(jit):
        model = mlp(3, 8, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @jit
        def step(x):
            for _ in range(20):
                x = x + 0.1 * model(x + 0.05 * model(x))
            return descend(optimizer, x.square().mean())

        made.append(step)
        yield from (step(torch.randn(n, 3)) for n in (14, 3))
        yield model

    same_as_eager(script)
    assert made[1].dump()["scans"].count("R.scan(") == 2


@pytest.mark.slow
def test_an_imported_loop_over_a_cell_is_rolled():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTMCell(3, 4), nn.Linear(4, 2)

        def forward(self, x):
            state, outputs = None, []
            for row in x.unbind(1):
                state = self.cell(row, state)
                outputs.append(self.head(state[0]))
            return torch.stack(outputs, 1)

    model, x = Tagger(), torch.randn(5, 24, 3)
    module = gs.from_torch(model, (x,))
    rolled = roll_loops(module.graph("backbone").result)
    assert scans_in(rolled) and len(postorder([rolled])) < 120
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
    np.testing.assert_allclose(trainer.predict(x.numpy()), model(x).detach(), atol=1e-6)


@pytest.mark.slow
def test_steps_with_a_gradient_rule_of_their_own_are_rolled():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, voltage):
            ctx.save_for_backward(voltage)
            return (voltage > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2

    made = []

    def script(jit):
        layer = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @jit
        def step(x):
            voltage, count = x[:, 0], 0
            for t in range(20):
                voltage = 0.9 * voltage + layer(x[:, t])
                spikes = Spike.apply(voltage)
                voltage, count = voltage - spikes, count + spikes
            return descend(optimizer, count.mean())

        made.append(step)
        yield step(torch.randn(4, 20, 3)), layer

    same_as_eager(script)
    assert "R.scan(" in made[1].dump()["roll"]
