"""The contract of gs.jit, row by row: each script runs with the decorator and without."""

import copy
import dataclasses
import functools
import io
import logging
import math
import random
import time
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, contents, descend, mlp, same_as_eager

SCALE = 1.0


def batches(*rows, width=4):
    return [(torch.randn(n, width), torch.randint(3, (n,))) for n in rows]


def test_a_step_with_clipping_and_a_scheduler_compiles_once():
    def script(jit):
        model = mlp(4, 8, 3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return loss.detach(), norm

        for batch in batches(5, 5, 7, 2, 9):
            yield step(*batch), model, optimizer
            scheduler.step()

    assert same_as_eager(script) == 1


def test_methods_work_for_each_instance():
    def script(jit):
        class Learner:
            def __init__(self, weight):
                self.model, self.weight = mlp(4, 3), weight
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

            @jit
            def step(self, x, y):
                return descend(self.optimizer, self.weight * F.cross_entropy(self.model(x), y))

        learners = [Learner(1.0), Learner(0.5)]
        for batch in batches(5, 5):
            for each in learners:
                yield each.step(*batch), each.model

    same_as_eager(script)


def test_objects_are_found_by_argument_and_may_be_replaced():
    def script(jit):
        held = {"head": nn.Linear(3, 3)}

        @jit
        def step(model, optimizer, batch):
            return descend(optimizer, F.cross_entropy(held["head"](model(batch[0])), batch[1]))

        for batch in batches(5, 5, 5):
            model, held["head"] = mlp(4, 3), nn.Linear(3, 3)
            yield step(model, torch.optim.SGD(model.parameters(), 0.1), batch), model
            yield held["head"].weight.grad

    assert same_as_eager(script) == 1


@dataclasses.dataclass
class Report:
    loss: float
    extra: dict


Pair = namedtuple("Pair", "x y")


def test_structures_in_and_out():
    def script(jit):
        model = mlp(4, 3)

        @jit
        def step(pair, *, more, scale=2):
            with torch.no_grad():
                logits = model(torch.from_numpy(more["noise"]).float() + pair.x) * scale
            loss = F.cross_entropy(logits, pair.y)
            extra = {
                "rows": len(pair.x),
                "sum": float(loss) * len(pair.x),
                "top": int(pair.y.max()),
            }
            return Report(loss.item(), extra), [logits.numpy(), None, "text", pair.y.tolist()[:0]]

        for scale, batch in enumerate(batches(5, 5, 5)):
            yield step(
                Pair(*batch), more={"noise": torch.randn(5, 4).double().numpy()}, scale=scale
            )

    same_as_eager(script)


def test_results_are_the_callers_own():
    layer = nn.Linear(2, 2)
    step = gs.jit(lambda x: (layer(x), layer.weight, x))
    x = torch.ones(3, 2)
    first, weight, same = step(x)
    kept = first.clone()
    step(x * 2), weight.zero_(), same.zero_()
    assert torch.equal(first, kept) and not first.requires_grad
    assert layer.weight.all() and x.all()


def test_two_optimizers_and_a_gradient_penalty():
    def script(jit):
        maker, critic = mlp(2, 8, 4), mlp(4, 8, 1)
        first, second = (torch.optim.Adam(net.parameters(), 0.01) for net in (maker, critic))

        @jit
        def step(real, noise):
            fake = maker(noise)
            mixed = ((real + fake) / 2).detach().requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            gap = (critic(fake.detach()) - critic(real)).square().mean()
            critic_loss = descend(second, gap + (slope.norm(dim=1) - 1).square().mean())
            return critic_loss, descend(first, -critic(fake).mean())

        for rows in (6, 6, 3):
            yield step(torch.randn(rows, 4), torch.randn(rows, 2)), maker, second

    assert same_as_eager(script, 2e-3) == 1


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


OPTIMIZERS = {
    name: {}
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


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


def test_python_values_take_effect_at_the_next_call():
    class Settings:
        kind = "l1"

    def script(jit):
        global SCALE
        model, settings, table, SCALE = mlp(4, 4, 3), Settings(), {"shift": 0.0}, 1.0
        optimizer, offsets = torch.optim.SGD(model.parameters(), 0.1), np.zeros(3, "float32")

        @jit
        def step(x):
            y = model(x) * math.cos(SCALE) + table["shift"] + torch.tensor(offsets)
            return descend(optimizer, getattr(F, f"{settings.kind}_loss")(y, x[:, :3]))

        x = torch.randn(5, 4)
        changes = [
            lambda: setattr(settings, "kind", "mse"),
            lambda: model[0].requires_grad_(False),
            lambda: offsets.fill(1),
            lambda: model.__setitem__(1, nn.ReLU()),
            lambda: model[2].register_forward_hook(lambda *args: args[2] * 2),
        ]
        for change in [*changes, *[lambda: None] * 12]:
            yield step(x), model
            change()
            SCALE, table["shift"] = SCALE * 0.9, table["shift"] + 0.1

    assert same_as_eager(script) == 6


def test_numbers_that_no_run_time_value_can_replace_are_not_stale():
    def script(jit):
        weights, kept = {"task1": 2.0, "task3": 3.0}, []
        record = kept.append
        steps = [
            jit(lambda x, n, _: x * weights.get(f"task{n}", 1.0)),
            jit(lambda x, _, given: given[0](x[given[1]])),
            jit(lambda x, *_: record(x.sum())),
        ]
        for n in range(4):
            given = functools.partial(torch.mul, n + 0.5), slice(n, n + 2)
            yield [step(torch.arange(6.0), n, given) for step in steps], kept

    same_as_eager(script)


def test_a_loss_for_each_row_leaves_the_batch_symbolic():
    def script(jit):
        step = jit(lambda x, y: F.cross_entropy(x, y, reduction="none"))
        for batch in batches(5, 7):
            yield step(*batch)

    assert same_as_eager(script) == 1


def test_other_sizes():
    def script(jit):
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = jit(lambda x: descend(optimizer, model(x).square().sum() / x.shape[1]))
        for shape in [(2, 5), (3, 5), (3, 6), (4, 9), (1, 9), (7, 2)]:
            yield step(torch.randn(*shape, 4)), model
        yield step(torch.randn(4, 3, 2).permute(2, 1, 0)), step(torch.randn(3, 6, 8)[..., ::2])

    assert same_as_eager(script) == 3


def test_branches_on_tensors():
    def script(jit):
        model = mlp(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        @jit
        def step(x):
            loss = torch.distributions.Normal(model(x), 1.0).log_prob(x[:, :1]).neg().mean()
            if loss > 50:
                return "skipped"
            return descend(optimizer, loss).item()

        for scale in (1, 100, 1, 100, 1):
            yield step(torch.randn(5, 4) * scale), model, optimizer
        with pytest.raises(ValueError, match="nan"):
            step(torch.full((5, 4), math.nan))
        yield model, optimizer

    assert same_as_eager(script) == 2


def test_effects_happen_on_every_call(capsys, caplog):
    log = logging.getLogger("trial")

    def script(jit):
        model, losses, count = nn.RNNCell(4, 3), [], 0
        model.hidden, totals = torch.zeros(5, 3), {"loss": 0.0}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])

        @jit
        def step(x):
            nonlocal count
            hidden = model(x, model.hidden)
            loss = descend(optimizer, hidden.square().mean())
            scheduler.step()
            model.hidden, count = hidden.detach(), count + 1
            totals["loss"] += loss.item()
            losses.append(loss.item())
            print(f"step {count}: {loss:.2f}", x.shape[0])
            log.warning("step %d", count)

        for _ in range(14):
            step(torch.randn(5, 4))
        yield model, model.hidden, losses, count, totals, optimizer
        yield capsys.readouterr().out, [x.message for x in caplog.records if x.name == log.name]
        caplog.clear()

    assert same_as_eager(script) == 1


def test_draws_follow_the_seed():
    draw = gs.jit(lambda x: (F.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x)))
    x = torch.ones(100, 100)
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append([draw(x), draw(x)])
    assert_alike(contents(runs[0]), contents(runs[1]), 0)
    (kept, first, second), (_, later, _) = runs[0]
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert first.std() == pytest.approx(1, abs=0.05)
    assert not torch.equal(first, second) and not torch.equal(first, later)


@pytest.mark.parametrize("warm", [False, True])
def test_a_call_that_fails_changes_nothing(warm):
    model, calls = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), []
    optimizer = torch.optim.Adam(model.parameters())

    @gs.jit
    def step(x, y, fail=False):
        calls.append(descend(optimizer, F.cross_entropy(model(x), y)))
        if fail:
            raise KeyError("mine")

    ((x, y),) = batches(5)
    if warm:
        step(x, y)
    before = contents([model, optimizer, calls])
    for error, args in [
        (IndexError, (x, y + 3)),
        (FloatingPointError, (x * math.nan, y)),
        (KeyError, (x, y, True)),
        (RuntimeError, (x[:, :3], y)),
    ]:
        with pytest.raises(error):
            step(*args)
        assert_alike(contents([model, optimizer, calls]), before, 0)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


GENERATOR, NUMBERS = np.random.default_rng(0), iter(range(9))
REFUSED = {
    "random number": lambda x: x * random.random(),
    "random number ": lambda x: x * np.random.randn(),
    "random number  ": lambda x: x * GENERATOR.normal(),
    "clock": lambda x: (x, time.time()),
    "iterator": lambda x: x * next(NUMBERS),
    "file": lambda x: open(__file__).close(),
    "generator": lambda x: torch.manual_seed(0),
    "depends on the data": lambda x: x[x > 0],
    "own backward": lambda x: Doubled.apply(x.clone().requires_grad_()),
    "hooks": lambda x: x.clone().requires_grad_().register_hook(print),
    "NumPy": lambda x: x.numpy().sum(),
    "linalg_eig": lambda x: torch.linalg.eig(x),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_compiled_is_one_short_error_with_the_line(words, capfd):
    function = REFUSED[words]
    with pytest.raises(gs.Error, match=words.strip()) as raised:
        gs.jit(function)(torch.ones(3, 3))
    assert raised.value.where == f"{__file__}:{function.__code__.co_firstlineno}"
    assert raised.value.hint and len(str(raised.value)) < 500 and not capfd.readouterr().err


def test_endless_recompiling_is_an_error():
    step = gs.jit(lambda x, name: x * len(name))
    with pytest.raises(gs.Error, match="again on every call, because of changes in name"):
        for number in range(12):
            step(torch.ones(1), str(number))
