import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.capture.twins import Counting, descend, same_as_eager
from tests.passes.test_sparse_updates import ROWS, ids, whole_table_ops

slow = pytest.mark.slow


class Tables(nn.Module):
    """One table is read twice and has a padding row. The other is read in bags."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(ROWS, 4, padding_idx=0, sparse=True)
        self.bags = nn.EmbeddingBag(ROWS, 4, mode="mean", sparse=True)

    def forward(self, x):
        # Some rows are looked up and have a gradient of zero, which SparseAdam still acts on.
        first = self.words(x[:, 0]) * (x[:, 1:2] % 2)
        return (first + self.words(x[:, 1:]).sum(1) * self.bags(x)).sin().mean()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
        pytest.param("SGD", {}, marks=slow),
        pytest.param("SparseAdam", {}, marks=slow),
        pytest.param("SparseAdam", {"maximize": True}, marks=slow),
        pytest.param("Adagrad", {"foreach": True, "maximize": True, "eps": 1e-3}, marks=slow),
    ],
    ids=str,
)
def test_an_optimizer_touches_only_the_gathered_rows(name, options):
    steps = []

    def script(jit):
        model = Tables()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **options)
        steps.append(step := jit(lambda x: descend(optimizer, model(x))))
        for rows in (6, 9, 4, 7, 5):
            yield step(ids(rows, 3)), model, optimizer

    assert same_as_eager(script) <= 3
    assert whole_table_ops(steps[1].dump()) <= {"assign_rows", "finite_scatter"}


@slow
def test_two_backward_passes_and_a_scaled_gradient():
    def script(jit):
        model = Tables()
        optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            model(x).backward()
            model(y).backward()
            model.words.weight.grad = model.words.weight.grad / 2
            optimizer.step()
            return model.bags.weight.grad.is_sparse, model.bags.weight.grad.to_dense()

        yield [step(ids(4, 3), ids(4, 3)) for _ in range(3)], model, optimizer

    same_as_eager(script)


@slow
def test_momentum_moves_rows_that_are_not_gathered():
    def script(jit):
        model = Tables()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = jit(lambda x: descend(optimizer, model(x)))
        yield [step(ids(4, 3)) for _ in range(3)], model

    same_as_eager(script)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_the_guard_keeps_a_row_whose_update_is_not_finite():
    table = nn.Embedding(ROWS, 4, sparse=True)
    optimizer, before = torch.optim.Adagrad(table.parameters(), 0.5), table.weight.detach().clone()
    step = (jit := Counting())(lambda x, scale: descend(optimizer, (table(x) * scale).sum()))
    with pytest.raises(FloatingPointError, match="weight"):  # the square of 1e30 overflows
        step(torch.tensor([3, 7, 3]), torch.tensor([[1e30], [2.0], [1.0]]))
    before[7] -= 0.5
    torch.testing.assert_close(table.weight.detach(), before)
    assert optimizer.state[table.weight]["sum"].sum() == 16
    assert whole_table_ops(jit.made[0].dump()) == {"assign_rows"}


def test_the_indices_of_a_sparse_gradient_are_refused():
    table = nn.Embedding(9, 2, sparse=True)

    def step(x):
        return torch.autograd.grad(table(x).sum(), table.weight)[0].coalesce().indices()

    with pytest.raises(gs.Error, match=r"indices\(\) of a sparse gradient"):
        gs.jit(step)(torch.tensor([1, 1]))
