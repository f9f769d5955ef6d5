"""The Python around a step's tensors: its values, branches, draws and effects."""

import functools
import gc
import logging
import math
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, contents, descend, mlp, same_as_eager

SCALE = 1.0


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_samplers_spread_may_change_with_every_call():
    draw = gs.jit(lambda spread: torch.normal(0, spread, (999,)))
    for number in range(1, 14):
        assert draw(number / 4).std() == pytest.approx(number / 4, rel=0.2)
    assert len(draw._variants) == 2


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


def test_the_collectors_callbacks_are_no_part_of_the_step():
    def timed(*_):
        time.perf_counter()

    gc.callbacks.append(timed)
    try:
        step = gs.jit(lambda x: x * len([[] for _ in range(50_000)]))
        assert step(torch.ones(1)) == 50_000 and gc.isenabled()
    finally:
        gc.callbacks.remove(timed)
