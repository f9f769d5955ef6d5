"""What ordinary training scripts do around their model, with the decorator and without."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

from tests.capture.twins import descend, mlp, same_as_eager

slow = pytest.mark.slow


def target_network(model, optimizer):
    target = copy.deepcopy(model).requires_grad_(False)

    def step(x):
        with torch.no_grad():
            goal = target(x.flip(0)) + 1
        loss = descend(optimizer, F.mse_loss(model(x), goal))
        for old, new in zip(target.parameters(), model.parameters(), strict=True):
            old.data.copy_(0.9 * old.data + 0.1 * new.data)
        return loss

    return step, target


def copied_state(model, optimizer):
    target = copy.deepcopy(model)

    def step(x):
        target.load_state_dict(model.state_dict())
        return descend(optimizer, model(x).square().mean())

    return step, target


def best_weights(model, optimizer):
    best = {"loss": math.inf}

    def step(x):
        loss = descend(optimizer, model(x).square().mean()).item()
        if loss < best["loss"]:
            best.update(loss=loss, weights=copy.deepcopy(model.state_dict()))

    return step, best


def clipping_by_hand(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        norm = math.sqrt(sum(p.grad.norm().item() ** 2 for p in model.parameters()))
        for p in model.parameters() if norm > 0.1 else ():
            p.grad.data.mul_(0.1 / norm)
        optimizer.step()

    return step, None


def metrics(model, optimizer):
    import torchmetrics  # which takes seconds

    metric = torchmetrics.MeanSquaredError()

    def step(x):
        metric.update((y := model(x)).detach(), x)
        descend(optimizer, F.mse_loss(y, x))
        return metric.compute()

    return step, None


def averaged_model(model, optimizer):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

    def step(x):
        descend(optimizer, model(x).square().mean())
        average.update_parameters(model)

    return step, average


def gradient_scaler(model, optimizer):
    scaler, weights = torch.amp.GradScaler("cpu", 2.0**127, growth_interval=2), model[0].weight

    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean() + 3 * (weights - weights.detach()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return step, None


def evaluation_inside(model, optimizer):
    model.append(nn.BatchNorm1d(4))

    def step(x):
        model.train()
        descend(optimizer, F.mse_loss(model(x), x))
        model.eval()
        with torch.inference_mode():
            return model(x)

    return step, None


def features_from_hooks(model, optimizer):
    features = {}
    model[0].register_forward_hook(lambda _, __, y: features.update(first=y))
    model[2].register_forward_pre_hook(lambda _, args: args[0] * 2)
    return lambda x: descend(optimizer, model(x).mean() + features["first"].std()), features


def closure(model, optimizer):
    def step(x):
        def loss():
            optimizer.zero_grad()
            value = model(x).square().mean()
            value.backward()
            return value

        return optimizer.step(loss)

    return step, None


def checkpointed(model, optimizer):
    return lambda x: descend(optimizer, checkpoint(model, x, use_reentrant=False).std()), None


def changed_argument(model, optimizer):
    return lambda x: descend(optimizer, model(x.sub_(x.mean()).clamp_(-1, 1)).std()), None


def sharpness_aware(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        moves = [0.05 * p.grad for p in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), moves)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        for p, move in zip(model.parameters(), moves, strict=True):
            p.data -= move
        optimizer.step()

    return step, None


@pytest.mark.parametrize(
    "habit",
    [
        target_network,
        *(
            pytest.param(each, marks=slow)
            for each in (
                copied_state, averaged_model, gradient_scaler, evaluation_inside, closure,
                features_from_hooks, checkpointed, changed_argument, sharpness_aware, best_weights,
                clipping_by_hand, metrics,
            )
        ),
    ],
)  # fmt: skip
def test_habits(habit):
    def script(jit):
        model = mlp(4, 4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        step, kept = habit(model, optimizer)
        step = jit(step)
        for _ in range(4):
            yield step(x := torch.randn(5, 4)), x, model, optimizer, kept

    same_as_eager(script)


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_reparametrized_weights(wrap):
    def script(jit):
        model = wrap(nn.Linear(4, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = jit(lambda x: descend(optimizer, (model(x) - model(x * x)).square().mean()))
        for number in range(4):
            model.train(number != 2)
            yield step(torch.randn(5, 4)), model

    same_as_eager(script)


@slow
def test_weights_tied_and_groups_added_later():
    def script(jit):
        model = mlp(4, 4, 4)
        optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
        step = jit(lambda x: descend(optimizer, model(x).square().mean()))
        for change in [
            lambda: setattr(model[2], "weight", model[0].weight),
            lambda: optimizer.add_param_group({"params": [model[2].bias], "lr": 0.01}),
            lambda: None,
        ]:
            yield step(torch.randn(5, 4)), model, optimizer
            change()

    same_as_eager(script)


@slow
def test_autocast_inside_and_around_the_step():
    def script(jit):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        forward = torch.autocast("cpu")(lambda x: model(x))
        step = jit(lambda x: descend(optimizer, forward(x).float().square().mean()))
        predict, x = jit(lambda x: model(x)), torch.randn(5, 4)
        for _ in range(2):
            with torch.autocast("cpu"):
                yield predict(x), model(x), predict(x[:1])
            yield step(x), model

    same_as_eager(script, 0.1)  # bfloat16 has three digits
