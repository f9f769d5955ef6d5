"""Optimizers inside a jitted function, and the state that they share with eager code."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.capture.twins import batches, descend, same_as_eager

OPTIMIZERS = {
    name: {}
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}  # SparseAdam is in test_sparse.py


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *OPTIMIZERS.items(),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
        ("Adam", {"amsgrad": True, "maximize": True, "foreach": True}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ],
    ids=str,
)
def test_every_optimizer(name, options):
    def script(jit):
        model = nn.Linear(4, 3, bias=name != "Muon")
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, **options)
        # Its gradient has full rank. In any other, Muon magnifies the rounding.
        step = jit(lambda x, y: descend(optimizer, F.mse_loss(model(x), y)))
        for _ in range(8):
            yield step(torch.randn(32, 4), torch.randn(32, 3)), model, optimizer
            optimizer.param_groups[0]["lr"] *= 0.9

    # Muon computes in bfloat16. Some rules branch on their step or their gradient.
    assert same_as_eager(script, 0.05 if name == "Muon" else 2e-4) <= 3


@pytest.mark.slow
def test_a_step_that_looks_at_the_optimizers_state_finds_none_at_first():
    def script(jit):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        step = jit(lambda x: (len(optimizer.state), descend(optimizer, model(x).square().mean())))
        for x, _ in batches(5, 5, 5):
            yield step(x), model, optimizer

    assert same_as_eager(script) == 2


def test_an_optimizer_written_by_hand():
    def script(jit):
        w, average = torch.randn(4, 3, requires_grad=True), torch.zeros(4, 3)

        @jit
        def step(x, y, rate):
            F.cross_entropy(x @ w, y).backward()
            w.data = w.data - rate * w.grad
            w.grad.zero_()
            average.lerp_(w.detach(), 0.5)

        for number, batch in enumerate(batches(5, 5, 5, 5, 5)):
            yield step(*batch, 1 / (number + 1)), w, w.grad, average

    assert same_as_eager(script) == 2


@pytest.mark.slow
def test_attributes_of_tensors():
    def script(jit):
        w = nn.Parameter(torch.randn(4))

        @jit
        def step(x):
            (gradient,) = torch.autograd.grad((x @ w).square().sum(), w)
            w.velocity = 0.9 * getattr(w, "velocity", 0) + gradient
            w.data.sub_(w.velocity, alpha=getattr(w, "rate", 0.01))

        for number, (x, _) in enumerate(batches(5, 5, 5, 5)):
            yield step(x), w.data, w.velocity
            if number == 2:
                w.rate = 0.1

    assert same_as_eager(script) == 3


@pytest.mark.slow
def test_state_is_shared_with_eager_code_and_other_steps():
    def script(jit):
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        plain = lambda x, y: descend(optimizer, F.cross_entropy(model(x), y))  # noqa: E731
        step, predict = jit(plain), jit(torch.no_grad()(lambda x: model(x)))
        (x, y), file = batches(6)[0], io.BytesIO()
        yield step(x, y), plain(x, y), step(x, y)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        yield step(x, y), copy.deepcopy(model), file.tell()
        file.seek(0)
        weights, state = torch.load(file)
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        yield step(x, y), model, optimizer
        model.eval()
        yield predict(x), model
        model[0].weight.data = torch.ones(3, 4)
        yield predict(x)

    same_as_eager(script)
