import pytest
import torch
from torch.optim import lr_scheduler as theirs

import gradsmith as gs
from gradsmith.training import schedule


def warm_then_cosine(optimizer):
    parts = [theirs.LinearLR(optimizer, 0.1, 1, 5), theirs.CosineAnnealingLR(optimizer, 15)]
    return theirs.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (schedule.cosine(0.5, 20, end=0.01), lambda o: theirs.CosineAnnealingLR(o, 20, 0.01)),
        (schedule.linear(0.5, 12, end=0.05), lambda o: theirs.LinearLR(o, 1, 0.1, 12)),
        (schedule.step(0.5, 6, gamma=0.3), lambda o: theirs.StepLR(o, 6, 0.3)),
        (schedule.warmup(0.5, 8, start=0.125), lambda o: theirs.LinearLR(o, 0.25, 1, 8)),
        (schedule.warmup(schedule.cosine(0.5, 15), 5, start=0.05), warm_then_cosine),
    ],
)
def test_schedules_match_pytorchs(ours, make):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler = make(optimizer)
    for taken in range(21):
        assert ours(taken) == pytest.approx(optimizer.param_groups[0]["lr"], abs=1e-12)
        optimizer.step()
        scheduler.step()


def test_cosine_stays_at_its_end_and_warmup_may_be_empty():
    assert schedule.cosine(1, 10, end=0.25)(15) == 0.25
    assert schedule.warmup(0.5, 0)(0) == 0.5


def test_a_schedule_needs_steps():
    with pytest.raises(gs.Error, match="steps must be at least 1"):
        schedule.cosine(0.1, 0)
