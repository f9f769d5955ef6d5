"""Gradients inside a jitted function, and those that it leaves."""

import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import batches, descend, mlp, same_as_eager


@pytest.mark.slow
def test_two_optimizers_and_a_gradient_penalty():
    def script(jit):
        maker, critic = mlp(2, 8, 4), mlp(4, 8, 1)
        first, second = (torch.optim.Adam(net.parameters(), 0.01) for net in (maker, critic))

        @jit
        def step(real, noise):
            fake = maker(noise)
            mixed = ((real + fake) / 2).detach().requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            # The last bias cancels, and Adam would magnify any rounding that its gradient kept.
            gap = (critic(fake.detach()) - critic(real)).square().mean()
            critic_loss = descend(second, gap + (slope.norm(dim=1) - 1).square().mean())
            return critic_loss, descend(first, -critic(fake).mean())

        for rows in (6, 6, 3):
            yield step(torch.randn(rows, 4), torch.randn(rows, 2)), maker, second

    assert same_as_eager(script, 2e-3) == 1


@pytest.mark.slow
def test_a_parameter_that_only_a_derivative_leaves_out_is_not_decayed():
    def script(jit):
        model = mlp(1, 4, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=1)

        @jit
        def step(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (curve,) = torch.autograd.grad(slope, x, torch.ones_like(x), create_graph=True)
            return descend(optimizer, (curve - 1).square().mean())

        yield step(torch.randn(5, 1)), model, optimizer

    same_as_eager(script)


@pytest.mark.slow
def test_torch_func():
    def script(jit):
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_of(weights, x, y):
            return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

        @jit
        def step(x, y):
            weights = dict(model.named_parameters())
            inner = torch.func.grad(loss_of)(weights, x, y)
            adapted = {name: weights[name] - 0.5 * inner[name] for name in weights}
            _, tangent = torch.func.jvp(torch.vmap(model), (x,), (x,))
            return descend(optimizer, loss_of(adapted, x, y) + tangent.square().mean())

        for batch in batches(5, 5):
            yield step(*batch), model

    same_as_eager(script)


@pytest.mark.slow
def test_gradients_accumulate_across_calls():
    def script(jit):
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @jit
        def step(x, y, number):
            F.cross_entropy(model(x), y).backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

        for number, batch in enumerate(batches(*[5] * 12)):
            step(*batch, number)
            yield model, [p.grad for p in model.parameters()]

    assert same_as_eager(script) <= 5


def test_a_gradient_that_the_optimizer_has_consumed_is_none():
    model = mlp(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gs.jit(lambda x: descend(optimizer, model(x).sum()))(torch.ones(2, 4))
    assert [p.grad for p in model.parameters()] == [None, None]


def test_a_gradient_that_is_read_before_it_is_cleared_is_kept():
    def script(jit):
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @jit
        def step(x):
            model(x).sum().backward()
            return model[0].weight.grad.norm(), descend(optimizer, model(x).square().sum())

        for _ in range(3):
            yield step(torch.randn(5, 4))

    same_as_eager(script)


def test_a_differentiable_write_to_a_detached_view_is_refused():
    weight = torch.ones(3, requires_grad=True)

    def step(x, copied):
        y = (x + 1).detach().clone() if copied else (x + 1).detach()
        y[0] = weight
        return torch.autograd.grad((y.sum() + weight.sum()), weight)[0]

    with pytest.raises(gs.Error, match=r"detach\(\)\.clone\(\)"):
        gs.jit(step)(torch.ones(2, 3), False)
    assert gs.jit(step)(torch.ones(2, 3), True).tolist() == [2, 2, 2]
