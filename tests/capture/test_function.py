"""Calling a jitted function: its arguments, its results, and when it compiles."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import batches, descend, mlp, same_as_eager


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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_loss_for_each_row_leaves_the_batch_symbolic():
    def script(jit):
        step = jit(lambda x, y: F.cross_entropy(x, y, reduction="none"))
        for batch in batches(5, 7):
            yield step(*batch)

    assert same_as_eager(script) == 1


@pytest.mark.slow
def test_other_sizes():
    def script(jit):
        model = mlp(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = jit(lambda x: descend(optimizer, model(x).square().sum() / x.shape[1]))
        for shape in [(2, 5), (3, 5), (3, 6), (4, 9), (1, 9), (7, 2)]:
            yield step(torch.randn(*shape, 4)), model
        yield step(torch.randn(4, 3, 2).permute(2, 1, 0)), step(torch.randn(3, 6, 8)[..., ::2])

    assert same_as_eager(script) == 3


def test_endless_recompiling_is_an_error():
    step = gs.jit(lambda x, name: x * len(name))
    with pytest.raises(gs.Error, match="again on every call, because of changes in name"):
        for number in range(12):
            step(torch.ones(1), str(number))
