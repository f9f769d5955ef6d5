"""What a trace would lose is refused, the rest is imported, and the model is left alone."""

import copy
import functools
import itertools
import random
from collections import deque
from random import random as imported_by_name
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, run

X = torch.arange(12.0).view(3, 4) / 7
RNG = np.random.default_rng(0)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(4, 4)
        self.count, self.kept, self.items, self.table = 0, None, [], {"steps": 0}
        self.total, self.notes = torch.zeros(4), SimpleNamespace(queue=deque(maxlen=3))
        self.python, self.numpy = random.Random(0), np.random.RandomState(0)

    def forward(self, x):
        return self.body(self, self.layer(x))


def observed(model):
    return (
        [sorted(vars(module)) + list(module._forward_hooks) for module in model.modules()],
        (model.count, model.kept, list(model.items), dict(model.table), list(model.notes.queue)),
        (id(model.items), model.total.tolist(), [p.tolist() for p in model.parameters()]),
        (random.getstate(), model.python.getstate(), torch.get_rng_state().tolist()),
        [copy.deepcopy(each).random() for each in (RNG, model.numpy, np.random.mtrand._rand)],
    )


def assert_refused(body, message):
    model = Net(body).eval()
    before = observed(model)
    with pytest.raises(gs.Error, match=message) as caught:
        gs.from_torch(model, X)
    file, line = caught.value.where.rsplit(":", 1)
    assert file == __file__ and int(line) in {n for *_, n in body.__code__.co_lines()}
    assert observed(model) == before


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x if random.random() < 0.5 else -x,
        lambda m, x: x * random.uniform(0, 1),
        lambda m, x: x * random.choice([1, 2]),
        lambda m, x: x * imported_by_name(),
        lambda m, x: x * m.python.gauss(),
        lambda m, x: x * random.Random().random(),
        lambda m, x: x + torch.tensor(np.random.rand(4)),
        lambda m, x: x * m.numpy.rand(),
        lambda m, x: x * RNG.normal(),
        lambda m, x: x * np.random.default_rng().normal(),
    ],
)
def test_draws_are_refused(body):
    assert_refused(body, "random number")


def warms_up(m, x):
    m.count += 1
    return x if m.count > 1000 else x.detach()


def anneals(m, x):
    m.table["steps"] += 1
    return x * (1 + m.table["steps"] // 1000)


def calibrates(m, x):
    if m.kept is None:
        m.kept = x.detach().mean(0)
    return x - m.kept


def keeps_noise(m, x):
    m.kept = torch.rand(4) if m.kept is None else m.kept
    return x * m.kept


def delays(m, x):
    m.notes.queue.append(x.detach())
    return x + 0 * m.notes.queue[0] if len(m.notes.queue) == 3 else x


def waits(m, x):
    m.items.append(None)
    return x if len(m.items) < 500 else -x


def counts_in_place(m, x):
    m.total.add_(1)
    return torch.where(m.total > 100, x, -x)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (warms_up, "count"), (anneals, r"table\['steps'\]"), (calibrates, "kept"),
        (keeps_noise, "kept"), (delays, "notes.queue"), (waits, "items"),
        (counts_in_place, "total"),
    ],
)  # fmt: skip
def test_state_is_refused(body, name):
    assert_refused(body, f"carries {name} from")


def records(m, x):
    m.count += 1
    m.total += x.detach().sum(0)
    m.kept = m.total / m.count
    m.items.append(x.detach())
    if m.count % 100 == 0:
        m.items.clear()
    return x


@functools.cache
def ramp(size):
    return torch.arange(size)


def caches(m, x):
    if m.kept is None:
        m.kept = table = x.new_ones(4).cumsum(0)
        m.layer.register_forward_hook(lambda *_: None)
    else:
        table = m.kept[:4]
    return x * table + ramp(4)


def draws_in_vain(m, x):
    skips = random.uniform(0, 1) < 0.0 or np.random.rand() < 0 or m.python.random() >= 1
    return x if skips else x * np.random.default_rng(1).normal() * random.Random(1).random()


def decays_a_frozen_weight(m, x):
    m.layer.bias.data.mul_(0.5)
    return x.clone() if x.shape[0] > 1 else x * 1


@pytest.mark.parametrize("body", [records, caches, draws_in_vain, decays_a_frozen_weight])
def test_harmless_effects_are_imported_and_undone(body):
    model = Net(body).eval()
    model.layer.bias.requires_grad = False
    before = observed(model)
    module = gs.from_torch(model, X)
    assert observed(model) == before
    np.testing.assert_allclose(run(module, X)[0], model(X).detach(), atol=1e-5)


def test_a_counter_beside_dropout_and_batch_norm_is_harmless():
    def body(m, x):
        m.count += 1
        return m.rest(x)

    model = Net(body)
    model.rest = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4))
    np.testing.assert_allclose(
        run(gs.from_torch(model, X), X)[0], model.eval()(X).detach(), atol=1e-5
    )


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy


rounded = Rounding.apply


def test_an_exported_backward_rule_is_refused_where_a_weight_lies_behind_it():
    def imported(*layers):
        model = nn.Sequential(*layers).requires_grad_(False).eval()
        return gs.from_torch(torch.export.export(model, (X,)))

    with pytest.raises(gs.Error, match=r"(?s)test_capture.py:\d+.*in Rounding"):
        imported(nn.Linear(4, 4), Lambda(lambda x: rounded(x) * 2))
    layer = nn.Linear(4, 4)
    (y,) = run(imported(Lambda(rounded), layer), X)
    np.testing.assert_allclose(y, layer(X.round()), atol=1e-5)


def test_a_hook_on_a_node_of_autograd_is_refused():
    assert_refused(lambda m, x: (x.grad_fn.register_prehook(print), x)[1], "hooks")


def test_an_iterator_is_state():
    steps = itertools.count()
    with pytest.raises(gs.Error, match="from one call to the next"):
        gs.from_torch(Lambda(lambda x: x * next(steps)), X)


def test_a_hook_after_accumulation_is_refused():
    model = nn.Linear(4, 4)
    model.bias.register_post_accumulate_grad_hook(lambda bias: None)
    with pytest.raises(gs.Error, match="bias has a hook"):
        gs.from_torch(model, X)


def test_dropout_that_eval_mode_leaves_on():
    x = torch.ones(50, 40)
    (y,) = run(gs.from_torch(Lambda(lambda x: nn.functional.dropout(x, 0.25)), x), x)
    assert np.unique(y).tolist() == pytest.approx([0, 1 / 0.75])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
