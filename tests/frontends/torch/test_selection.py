"""Masks that select, from PyTorch: sizes that depend on data."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from gradsmith.errors import DecisionError, UnsupportedError
from tests.frontends.torch.agreement import Lambda, assert_agrees


def written(x, w):
    y, mask = x * w, x[:, 0] > 0
    y[mask] = y[mask].flip(1) * 2
    y[:, w > 0] += x[:, w > 0]
    y[x < -1] = w[0]
    y[mask, 1] = x[mask, 2]
    return y


def by_coordinates(x, w):
    rows, columns = torch.where(x > 0)
    return torch.zeros_like(x).index_add(0, rows, w[columns, None] * x[rows])


SELECTIONS = {
    "elements": lambda x, w: (x * w)[x > 0],
    "rows": lambda x, w: ((x * w)[x[:, 0] > 0] @ w).tanh(),
    "columns": lambda x, w: (x * w)[:, x[0] > 0],
    "twice": lambda x, w: (y := (x * w)[x[:, 0] > 0])[y < 0.5],
    "nonzero": lambda x, w: ((x > 0).nonzero(), *x.relu().nonzero(as_tuple=True), w * 2),
    "masked_select": lambda x, w: (x * w).masked_select(x[:, :1] > 0),
    "masked_scatter": lambda x, w: x.masked_scatter(x > 0, (x * w).T),
    "masked_scatter of rows": lambda x, w: x.masked_scatter(x[:, :1] > 0, (x * w).flip(0)),
    "where": by_coordinates,
    "assignment": written,
    "size alone": lambda x, w: x * w * x[x > 0].shape[0],
    "len": lambda x, w: (x * w).sum(0) / (len(x[x > 0]) + len(x)),
    "equal masks": lambda x, w: F.mse_loss((x * w)[x > 0], x[x > 0], reduction="sum"),
    "joined": lambda x, w: torch.cat([(x * w)[x > 0], w]).softmax(0),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_of_some_none_and_all(name):
    model = Lambda(SELECTIONS[name], torch.tensor([0.5, -1, 2, 0.25]))
    module = gs.from_torch(model.eval(), torch.randn(3, 4))
    for x in (torch.randn(5, 4), torch.randn(1, 4), -torch.rand(2, 4), torch.rand(2, 4)):
        assert_agrees(module, model, (x,))


def test_a_mean_over_a_selection_trains_and_the_selection_is_predicted():
    def forward(x, w):
        chosen = (x * w)[x > 0]
        return chosen.square().mean(), chosen

    model = Lambda(forward, torch.randn(4))
    trainer = gs.Trainer.create(
        gs.from_torch(model, torch.randn(3, 4)), None, gs.optimizer.SGD(0.5)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x in (torch.randn(5, 4), torch.randn(40, 4)):
        optimizer.zero_grad()
        (loss := model(x)[0]).backward()
        optimizer.step()
        assert trainer.update(x, ()) == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(trainer.predict(x)[1], model(x)[1].detach(), atol=1e-6)
    with pytest.raises(gs.Error, match="loss is nan"):  # as PyTorch's mean of nothing is
        trainer.update(-torch.rand(2, 4), ())


def test_a_loss_selects_too():
    def loss(scores, y):
        return (scores - y)[y > 0].square().mean()

    model = Lambda(lambda x, w: x * (x * w)[x < 0].mean(), torch.randn(4))
    x, y = torch.randn(2, 6, 4)
    trainer = gs.Trainer.create(gs.from_torch(model, x), loss, gs.optimizer.SGD(0.5))
    assert trainer.update(x, y) == pytest.approx(loss(model(x), y).item(), rel=1e-5)


def test_a_branch_on_a_count_is_checked():
    def forward(x):
        chosen = x[x > 0]
        return chosen.max() if chosen.numel() > 0 else x.sum()

    module = gs.from_torch(Lambda(forward), torch.ones(2))
    run = gs.VirtualMachine(gs.compile(module), gs.cpu())["backbone"]
    assert run(np.float32([1, -2, 3])) == 3
    with pytest.raises(DecisionError, match="only the path on which"):
        run(np.float32([-1, -2]))


def test_values_for_a_mask_must_be_as_many_as_it_selects():
    def forward(x):
        y = x.clone()
        y[x > 0] = torch.tensor([7.0, 8])
        return y

    module = gs.from_torch(Lambda(forward), torch.tensor([1.0, 1, -1]))
    run = gs.VirtualMachine(gs.compile(module), gs.cpu())["backbone"]
    assert run(np.float32([1, -2, 3, -4])).tolist() == [7, -2, 8, -4]
    for x in ([1, -1], [1, 1, 1]):
        with pytest.raises(ValueError, match="places"):
            run(np.float32(x))


def test_the_line_that_fixes_an_axis_is_named():
    def forward(x):
        y = x * len(x)
        return y * torch.tensor([[1.0], [2], [3]])

    with pytest.raises(UnsupportedError, match="the model fixes its size") as caught:
        gs.from_torch(Lambda(forward), torch.ones(3, 2))
    assert caught.value.where.endswith(f":{forward.__code__.co_firstlineno + 2}")


def test_rows_that_are_listed_and_joined_again_stay_symbolic():
    def forward(x, w):
        rows = list(x * w)
        return torch.cat(rows) / len(rows), torch.cat(rows, -1), torch.stack(rows, dim=1)

    model = Lambda(forward, torch.randn(4))
    module = gs.from_torch(model, torch.randn(3, 2, 4))
    for size in (1, 5):
        assert_agrees(module, model, (torch.randn(size, 2, 4),))


@pytest.mark.parametrize(
    "function", [lambda x: torch.stack([row * 2 for row in x]), lambda x: x * sum(1 for _ in x)]
)
def test_going_through_rows_one_by_one_fixes_them(function):
    with pytest.raises(UnsupportedError, match="the model fixes its size") as caught:
        gs.from_torch(Lambda(function), torch.ones(3, 2))
    assert caught.value.where.endswith(f":{function.__code__.co_firstlineno}")


@pytest.mark.parametrize("limits", [(0, 0), (-1, 1.5)])
def test_histc(limits):
    model = Lambda(lambda x: torch.histc(x, 5, *limits))
    module = gs.from_torch(model, torch.randn(3, 4))
    for x in (torch.randn(20, 4), torch.full((1, 4), 1.5)):
        assert_agrees(module, model, (x,), training=False)
