"""Recurrent layers and PyTorch's loops and branches, through each of the three ways in."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import cond, nn
from torch._higher_order_ops import scan, while_loop

import gradsmith as gs
from gradsmith.capture.trace import StepTrace
from gradsmith.dynamo import backend
from tests.frontends.torch.agreement import Lambda, assert_agrees, run, tensors_in


def python_scan(step, carry, xs, dim, reverse):
    ys = {}
    for index in range(xs.shape[dim])[:: -1 if reverse else 1]:
        carry, ys[index] = step(carry, xs.select(dim, index))
    return carry, torch.stack([ys[index] for index in sorted(ys)], dim)


def python_while(condition, body, carry):
    while condition(*carry):
        carry = body(*carry)
    return carry


def in_python():
    """For the expected values. PyTorch's own forms compile their bodies even in eager mode."""
    forms = {"scan": python_scan, "while_loop": python_while}
    return patch.dict(globals(), forms, cond=lambda p, yes, no, xs: (yes if p else no)(*xs))


def branching(x, layer):
    return cond(x.mean() > 0, lambda x: layer(x.abs().sqrt()), lambda x: layer(x).sin(), (x,))


def scanning(x, layer):
    def step(h, v):
        h = torch.tanh(layer(h) + v)
        return h, h * v

    return scan(step, torch.zeros_like(x[:, 0]), x, dim=1, reverse=True)


def looping(x, layer):
    def goes_on(i, h):
        return (i < 1500) & (h.abs().mean() > 0.1)

    return while_loop(goes_on, lambda i, h: (i + 1, h * layer(h).sigmoid()), (torch.tensor(0), x))[
        1
    ]


def with_state(x, cells):
    return cells(x, x[None, :, 0].contiguous())


MODELS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: Lambda(with_state, nn.GRU(3, 3, batch_first=True)),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False, batch_first=True),
    "cond": lambda: Lambda(branching, nn.Linear(3, 3)),
    "scan": lambda: Lambda(scanning, nn.Linear(3, 3)),
    "while_loop": lambda: Lambda(looping, nn.Linear(3, 3)),
}


def sequences(size):
    return (torch.randn(size, 2 * size - 1, 3) + (-1) ** (size // 2),)


@pytest.mark.parametrize(
    "name",
    ["lstm", "gru", "rnn", *(pytest.param(n, marks=pytest.mark.slow) for n in [*MODELS][3:])],
)
def test_from_torch_at_any_length(name):
    model = MODELS[name]()
    dynamic = {"input" if name in ("lstm", "rnn") else "x": {1: "length"}}
    module = gs.from_torch(model.eval(), sequences(2), dynamic)
    with in_python():
        for size in (1, 3):
            assert_agrees(module, model, sequences(size))


@pytest.mark.slow
def test_a_program_that_pytorch_exported_with_a_branch():
    model = MODELS["cond"]()
    module = gs.from_torch(torch.export.export(model, sequences(2)))
    with in_python():
        for sign in (1, -1):
            assert_agrees(module, model, (sign * torch.rand(2, 3, 3),))


def test_a_branch_inside_a_loop():
    def nested(x, layer):
        return scan(lambda h, v: (branching(h + v, layer), h), x[:, 0], x, dim=1, reverse=False)

    module = gs.from_torch(model := Lambda(nested, nn.Linear(3, 3)).eval(), sequences(2))
    with in_python():
        assert_agrees(module, model, (torch.randn(4, 3, 3) + torch.tensor([[3], [-9], [9]]),))


def assert_steps_as_eager(model, wrap, sizes):
    """`wrap(step, model)` gives the step under test, on a model that it may wrap instead."""

    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, forward=model):
            optimizer.zero_grad()
            loss = sum(y.sin().mean() for y in tensors_in(forward(x)))
            loss.backward()
            optimizer.step()
            return loss

        return step

    eager = copy.deepcopy(model)
    ours, theirs = wrap(step_of(model), model), step_of(eager)
    for size in sizes:
        x = sequences(size)
        with in_python():
            expected = theirs(*x)
        torch.testing.assert_close(ours(*x), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "gru")) for n in MODELS]
)
def test_jit_traces_once_for_all_lengths(name):
    def jitted(step, _):
        return gs.jit(step, dynamic={"x": {1: "length"}})

    with patch.object(StepTrace, "run", autospec=True, side_effect=StepTrace.run) as traces:
        assert_steps_as_eager(MODELS[name](), jitted, (2, 4, 5))
    assert traces.call_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru", "cond", "scan"])
def test_the_backend_takes_them_in_one_graph(name):
    model = Lambda(lambda x, inner: inner(x), MODELS[name]())

    def compiled(step, model):
        forward = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        return lambda x: step(x, forward)

    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_steps_as_eager(model, compiled, (4, 5, 6))
    assert not torch._dynamo.config.allow_rnn


def test_dropout_acts_between_layers_in_training_only():
    cells = nn.RNN(1, 1, 2, "relu", bias=False, dropout=0.5, batch_first=True)
    for name, weight in cells.named_parameters():
        nn.init.constant_(weight, float("_ih_" in name))
    module, x = gs.from_torch(cells, torch.ones(2, 50, 1)), torch.ones(8, 50, 1)
    dropped = run(module, x, training=True)[0]
    assert set(dropped.flat) == {0, 2}
    assert dropped.mean() == pytest.approx(1, abs=0.2)
    assert set(run(module, x)[0].flat) == {1}


def test_each_step_of_a_jitted_scan_draws_anew():
    @gs.jit
    def step(x):
        return scan(lambda h, v: (h + v, torch.rand(4)), x[0], x)[1]

    assert len(set(step(torch.ones(5, 2)).flatten().tolist())) == 20


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda h, v, outer: (h + outer.add_(v), v), "changes a tensor that it did not make"),
        (lambda h, v, outer: (h + v if h.sum() > 0 else h, v), "takes a value from a tensor in"),
        (lambda h, v, outer: (torch.cat([h, v]), v), "in scan, .*next carry"),
    ],
)
def test_what_a_jitted_body_cannot_do(body, message):
    outer = torch.zeros(2)

    @gs.jit
    def step(x):
        return scan(lambda h, v: body(h, v, outer), x[0], x)[0]

    with pytest.raises(gs.Error, match=message):
        step(torch.ones(5, 2))
    assert not outer.any()
