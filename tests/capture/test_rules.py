import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.capture.twins import descend, mlp, same_as_eager
from tests.frontends.torch.rules import MODELS, SECOND_ORDER, Grow, Once, Reverse, Steered, clip

slow = pytest.mark.slow


def training(make, loss=lambda model, x: model(x).sin().mean()):
    def script(jit):
        model = make()
        # The decay tells a gradient of None from one of zeros.
        optimizer = torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.1)
        step = jit(lambda x: descend(optimizer, loss(model, x)))
        yield [step(torch.randn(n, 4)) for n in (5, 3)], model

    return script


@pytest.mark.parametrize("name", MODELS)
def test_a_rule_is_used(name):
    assert same_as_eager(training(MODELS[name])) == 1


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_a_second_derivative_goes_through_the_rule(name):
    def loss(model, x):
        y = model(x := x.clone().requires_grad_()).square().sum()
        return (y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()) / 10

    same_as_eager(training(lambda: Steered(SECOND_ORDER[name]), loss))


def test_rules_read_python_when_the_backward_pass_runs():
    def script(jit):
        model, settings = mlp(4, 4, 2), {"strength": 0.1}

        @jit
        def step(x):
            h = Reverse.apply(model[0](x), settings["strength"])
            factor = 1.0
            h.register_hook(lambda g: g * factor)
            factor = 3.0
            y = model[2](h).sum()
            return [torch.autograd.grad(y, x, retain_graph=True) for x in ([model[0].bias, h], h)]

        for strength in (0.1, 0.2, 0.3, 0.4):
            settings["strength"] = strength
            yield step(torch.randn(3, 4))

    assert same_as_eager(script) == 2


def test_hooks_that_only_look_run_at_every_call_and_in_order():
    def script(jit):
        model, seen, last = mlp(4, 4, 2), [], {}
        for name, param in model.named_parameters():
            param.register_hook(lambda g, name=name: seen.append((name, g.norm().item())))
        model[1].register_full_backward_hook(lambda _, dx, dy: seen.append(("tanh", dy[0].sum())))
        model[2].register_forward_hook(
            lambda _, x, y: y.register_hook(lambda g: last.update(g=g)) and None
        )
        step = jit(lambda x: model(x).square().sum().backward())
        for _ in range(3):
            step(torch.randn(3, 4))
            yield seen, last

    same_as_eager(script)


@slow
def test_hooks_come_and_go_between_calls():
    def script(jit):
        weight = torch.ones(3, requires_grad=True)
        step = jit(lambda x: torch.autograd.grad(weight @ x, weight))
        yield step(x := torch.randn(3))
        with weight.register_hook(torch.neg):
            yield step(x)
            with weight.register_hook(clip):
                yield step(x)
            yield step(x)
        yield step(x)

    same_as_eager(script)


@slow
def test_an_optimizer_that_steps_in_the_backward_pass():
    def script(jit):
        model = mlp(4, 4, 2)
        optimizers = {p: torch.optim.Adam([p], 0.1) for p in model.parameters()}
        for param in optimizers:
            param.register_post_accumulate_grad_hook(
                lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[0]
            )
        step = jit(lambda x: model(x).square().sum().backward())
        yield [step(torch.randn(3, 4)) for _ in range(3)], model

    same_as_eager(script)


@slow
def test_a_rule_may_branch_on_its_gradient():
    def capped(g):
        return g / g.norm() if g.norm() > 1 else g

    def script(jit):
        weight = torch.ones(3, requires_grad=True)

        @jit
        def step(x):
            (h := Reverse.apply(weight, 2.0) * 2).register_hook(capped)
            return torch.autograd.grad(Grow.apply(h) @ x, weight)

        yield [step(torch.full((3,), size)) for size in (0.01, 5.0, 0.02)]

    assert same_as_eager(script) == 2


@slow
def test_two_backward_passes_through_one_rule():
    def loss(model, x):
        model.zero_grad()
        (y := model(x)).sum().backward(retain_graph=True)
        return y.square().mean() * model.first.bias.grad.sum().detach()

    same_as_eager(training(MODELS["hooks_of_modules"], loss))


@slow
def test_a_function_under_torch_func():
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        setup_context = staticmethod(lambda ctx, inputs, y: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, dy: dy * ctx.saved_tensors[0])

    def loss(model, x):
        rows = torch.func.vmap(torch.func.grad(lambda row: Cube.apply(row).sum()))(model(x))
        return (rows * torch.func.vmap(Cube.apply)(model(x))).mean()

    same_as_eager(training(lambda: nn.Linear(4, 3), loss))


@slow
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_rule_in_a_long_loop(is_hooked):
    def recurrent(m, h):
        for _ in range(20):
            h = m.cell(h) if is_hooked else Reverse.apply(Grow.apply(-m.cell(h).square()), -2.0)
        return h

    def make():
        model = Steered(recurrent)
        model.cell = nn.Linear(4, 4)
        if is_hooked:
            model.cell.register_full_backward_hook(lambda _, dx, dy: (dx[0] + clip(dy[0]),))
        return model

    same_as_eager(training(make))


def twice(x, between):
    h = x.requires_grad_() * 2
    handle = h.register_hook(torch.neg)
    h.sum().backward(retain_graph=True)
    between(h, handle)
    h.sum().backward()


def late(x):
    (h := x.requires_grad_() * 2).sum().backward(retain_graph=True)
    h.register_hook(torch.neg)
    h.sum().backward()


def used_copy(x):
    h = (x.requires_grad_() * 2).clone()
    h.sum(), h.register_hook(torch.neg)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: twice(x, lambda h, handle: handle.remove()), "acts differently"),
        (late, "between two backward passes"),
        (used_copy, "exact copy"),
    ],
)
def test_what_one_rule_cannot_say_is_refused(function, message):
    with pytest.raises(gs.Error, match=message) as raised:
        gs.jit(function)(torch.ones(3))
    assert raised.value.where.startswith(__file__)


def test_once_differentiable_has_no_second_derivative():
    def function(x):
        y = Once.apply(x.requires_grad_()).square().sum()
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()

    with pytest.raises(RuntimeError, match="once_differentiable"):
        gs.jit(function)(torch.ones(3))
