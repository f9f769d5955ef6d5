"""Sizes that depend on data, in a jitted step."""

import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import batches, descend, mlp, same_as_eager
from tests.frontends.torch.test_selection import SELECTIONS


@pytest.mark.slow
@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_of_some_none_and_all(name):
    def script(jit):
        w = torch.tensor([0.5, -1, 2, 0.25], requires_grad=True)

        @jit
        def step(x):
            y = SELECTIONS[name](x, w)
            total = (y[-1] if isinstance(y, tuple) else y).sin().sum()
            return y, torch.autograd.grad(total, w)

        for x in (torch.randn(5, 4), torch.randn(9, 4), -torch.rand(2, 4), torch.rand(2, 4)):
            yield step(x)

    assert same_as_eager(script) == 1


def test_a_step_on_the_rows_that_have_labels():
    def script(jit):
        model, seen = mlp(4, 8, 3), []
        optimizer = torch.optim.Adam(model.parameters())

        @jit
        def step(x, y):
            scores, labels = model(x[y > 0]), y[y > 0]
            if len(labels) == 0:
                return None
            seen.append(scores.detach())
            loss = F.cross_entropy(scores, labels) + scores.max() / len(labels)
            return descend(optimizer, loss), len(labels)

        data = batches(6, 20, 3, 30)
        data[2][1].zero_()
        for x, y in data:
            yield step(x, y), model, seen

    assert same_as_eager(script) <= 4


def test_a_loop_over_a_selection_is_traced_for_each_count():
    def script(jit):
        @jit
        def step(x):
            torch._check_tensor_all(x < 9)
            return [x[place[0]] * 2 for place in (x > 0).nonzero()]

        for x in ([1.0, -2, 3], [4.0, -1, 2], [1.0, 2, 3], [-1.0, -1, -1]):
            yield step(torch.tensor(x))

    assert same_as_eager(script) == 3


def test_a_mask_that_changes_is_counted_again():
    def script(jit):
        @jit
        def step(x):
            mask = x > 0
            before = x[mask]
            mask[0] = False
            return before, x[mask]

        yield step(torch.tensor([1.0, -2, 3]))

    same_as_eager(script)


def test_selections_that_must_match_are_checked_before_anything_changes():
    total = torch.zeros(())

    @gs.jit
    def step(x):
        total.add_((x[x > 0] * x[x < 0]).sum())

    step(torch.tensor([1.0, -2, 3, -4]))
    with pytest.raises(gs.Error):
        step(torch.tensor([1.0, -2, 3, -4, 5]))
    assert total == -14
