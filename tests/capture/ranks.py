"""Scripts for `mpiexec -n 2 python -m tests.capture.ranks`: gs.jit on a rank's rows, against eager
PyTorch on all of them."""

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, batches, contents, descend, mlp

RANK = MPI.COMM_WORLD.rank


def jit(function, **options):
    return gs.jit(function, parallel_config=gs.ParallelConfig(2), **options)


def own(tensor, cut):
    return tensor[cut:] if RANK else tensor[:cut]


def classifier(decorate, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), mlp(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler, seen = torch.optim.lr_scheduler.StepLR(optimizer, 2), []

    @decorate
    def step(x, y):
        optimizer.zero_grad()
        logits = model(x if x.mean() < 3 else x - 9)
        loss = F.cross_entropy(logits, y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        if RANK == 0:
            seen.append(loss.item())
        return logits.detach(), [loss.item(), norm, len(x), (logits.argmax(1) == y).float().mean()]

    return step, [model, optimizer, seen]


def uneven_rows_branches_and_failures():
    (eager, expected), (step, found) = classifier(lambda f: f, 0), classifier(jit, RANK)
    torch.manual_seed(5)
    for number, (x, y) in enumerate(batches(8, 8, 7, 6, 8)):
        cut = (4, 1, 7, 0, 3)[number]
        y[: cut * (number == 1)] = -100
        x[cut:] += 9 * (number == 4)
        (logits, figures), (mine, theirs) = eager(x, y), step(own(x, cut), own(y, cut))
        assert_alike(
            contents([mine, theirs, found]), contents([own(logits, cut), figures, expected])
        )
    y[-1] = 3
    with pytest.raises(IndexError):
        step(own(x, 4), own(y, 4))
    with pytest.raises(gs.Error, match="only rows may differ"):
        step(torch.ones(2, 4 + RANK), torch.ones(2).long())
    assert_alike(contents(found), contents(expected))
    y[-1] = 0
    assert step.profile(own(x, 4), own(y, 4)).rows()
    with torch.no_grad():
        found[0][0].weight += RANK
    with pytest.raises(gs.Error, match=r"model\.0\.weight differs between the ranks"):
        step(own(x, 4), own(y, 4))


def a_penalty_on_gradients_with_time_first():
    def script(decorate, part):
        torch.manual_seed(0)
        model, weights = mlp(4, 8, 1), torch.rand(4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @decorate
        def step(x, weights):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return descend(optimizer, ((slope * weights).norm(dim=2) - 1).square().mean())

        return contents([[step(part(torch.randn(3, 6, 4)), weights) for _ in range(2)], model])

    dynamic = {"x": {1: "batch"}, "weights": {0: None}}
    found = script(
        lambda f: jit(f, dynamic=dynamic), lambda x: own(x.movedim(1, 0), 2).movedim(0, 1)
    )
    assert_alike(found, script(lambda f: f, lambda x: x))


def selections_are_those_of_the_whole_batch():
    def script(decorate, part):
        torch.manual_seed(0)
        model = mlp(4, 8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @decorate
        def step(x):
            chosen = x[x[:, 0] > 0]
            return descend(optimizer, model(chosen).square().mean()), chosen

        return contents([[step(part(torch.randn(rows, 4))) for rows in (8, 9)], model])

    assert_alike(script(jit, lambda x: own(x, 2)), script(lambda f: f, lambda x: x))


def noise_is_that_of_one_process():
    def draw(x):
        return F.dropout(x)

    torch.manual_seed(0)
    expected = gs.jit(draw)(torch.ones(6, 40))
    torch.manual_seed(RANK)
    assert_alike(jit(draw)(own(torch.ones(6, 40), 2)), own(expected, 2), 0)


def ranks_that_disagree_are_refused():
    x, table = torch.ones(2, 3), torch.full((3,), RANK)
    with pytest.raises(gs.Error, match="not the same on all ranks"):
        jit(lambda x: x.sum() if RANK else x.square().sum())(x)
    with pytest.raises(gs.Error, match="table differs"):
        jit(lambda x: (x * table).sum())(x)
    with pytest.raises(gs.Error, match="scale differs"):
        jit(lambda x, scale: (x * scale).sum())(x, torch.tensor(RANK))
    with pytest.raises((gs.Error, ZeroDivisionError), match="division by zero"):
        jit(lambda x: x.sum() * (1 / RANK))(x)
    assert jit(lambda x: x.sum())(x) == 12


if __name__ == "__main__":
    uneven_rows_branches_and_failures()
    a_penalty_on_gradients_with_time_first()
    selections_are_those_of_the_whole_batch()
    noise_is_that_of_one_process()
    ranks_that_disagree_are_refused()
    print(f"rank {RANK} is done")
