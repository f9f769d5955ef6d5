import re

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs

ROWS = 4099  # more than one digit of the radix sort
slow = pytest.mark.slow


def ids(*shape):
    """Few enough to repeat, both within a batch and between batches."""
    return torch.tensor([0, 1, 2, 3, 65, 66, 2048, 2049, 3000, ROWS - 1])[torch.randint(10, shape)]


def whole_table_ops(dump):
    """The ops of a compiled step whose results have a row for each of the table's."""
    text = dump["rematerialize"]
    found = set(re.findall(rf"R.Tensor\(\({ROWS},[^=\n]*= R.(?:\w+\.)?(\w+)", text))
    found |= set(re.findall("assign_rows", text))  # whose type, a tuple, is not printed
    assert found
    return found


class Model(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, 4, 1, sparse=sparse), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.table(x[:, 0]) * (x[:, 1:2] % 2) + self.table(x).sum(1))


def compare(model, ours, theirs, clip_norm=None):
    module = gs.from_torch(model.eval(), ids(2, 3))
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), ours, clip_norm=clip_norm)
    for rows in (6, 1, 9, 4):
        model.zero_grad()
        nn.functional.mse_loss(model(x := ids(rows, 3)), y := torch.randn(rows, 2)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        for optimizer in theirs:
            optimizer.step()
        trainer.update(x, y)
    for name, value in trainer.export_params().items():
        np.testing.assert_allclose(value, model.state_dict()[name], 2e-4, 2e-6, err_msg=name)
    return whole_table_ops(trainer.dump())


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_adagrad():
    theirs = torch.optim.Adagrad((model := Model()).parameters(), 0.1)
    assert compare(model, gs.optimizer.Adagrad(0.1), [theirs]) == {"assign_rows"}


@slow
def test_sparse_adam_is_adam_for_what_is_no_table():
    model = Model()
    theirs = [
        torch.optim.SparseAdam(model.table.parameters(), 0.1, eps=1e-3),
        torch.optim.Adam(model.head.parameters(), 0.1, eps=1e-3),
    ]
    assert compare(model, gs.optimizer.SparseAdam(0.1, eps=1e-3), theirs) == {"assign_rows"}


@slow
def test_a_clipped_gradient_is_never_a_whole_table():
    theirs = torch.optim.SGD((model := Model(sparse=False)).parameters(), 0.1)
    assert compare(model, gs.optimizer.SGD(0.1), [theirs], clip_norm=0.2) == {"assign_rows"}


@slow
def test_weight_decay_changes_every_row():
    theirs = torch.optim.Adagrad((model := Model(sparse=False)).parameters(), 0.1, weight_decay=0.1)
    found = compare(model, gs.optimizer.Adagrad(0.1, weight_decay=0.1), [theirs])
    assert "assign_rows" not in found


@slow
def test_the_same_bits_on_any_number_of_threads():
    module = gs.from_torch(nn.EmbeddingBag(ROWS, 32).eval(), ids(2, 20))
    x, y, found = torch.randint(ROWS, (3000, 20)), torch.randn(3000, 32), []
    try:
        for threads in (1, 3):
            gs.set_num_threads(threads)
            trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.Adagrad(0.1))
            trainer.update(x, y)
            found.append(trainer.export_params()["weight"])
    finally:
        gs.set_num_threads(None)
    assert whole_table_ops(trainer.dump()) == {"assign_rows"}
    np.testing.assert_array_equal(*found)


def test_a_lazy_optimizer_cannot_accumulate():
    module, optimizer = gs.from_torch(Model().eval(), ids(2, 3)), gs.optimizer.SparseAdam(0.1)
    with pytest.raises(gs.Error, match=r"cannot accumulate .* table\.weight"):
        gs.Trainer.create(module, gs.loss.MSELoss(), optimizer, accumulate=2)
