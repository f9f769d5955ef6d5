import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.training.models import assert_close


class Shared(nn.Module):
    """One matrix under several names."""

    def __init__(self):
        super().__init__()
        whole = torch.linspace(-1, 1, 12).reshape(3, 4).clone()
        self.row = nn.Parameter(whole[1])
        self.whole = nn.Parameter(whole)
        self.turned = self.again = nn.Parameter(whole.t())
        self.register_buffer("seen", self.whole.detach())
        self.register_buffer("column", whole[:, 2], persistent=False)
        self.plain = whole[0, :3]

    def forward(self, x):
        hidden = torch.tanh(x @ self.whole + self.row + x @ self.seen)
        return hidden @ self.turned * self.column + self.plain


X = torch.linspace(-2, 2, 15).reshape(5, 3)


@pytest.fixture(scope="module")
def module():
    return gs.from_torch(Shared(), (X,))


def create(module, **options):
    return gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1), **options)


def set_up(module):
    types = [gs.TensorType(("batch", 3))] * 2
    ready = gs.SetupTrainer(gs.loss.MSELoss(), gs.optimizer.SGD(0.1), types)(module)
    return gs.Trainer(ready, gs.VirtualMachine(gs.compile(ready, "llvm"), gs.cpu()), gs.cpu())


@pytest.mark.parametrize(
    ("make", "frozen"),
    [(create, ()), (set_up, ()), (lambda m: create(m, trainable="again"), ("row", "whole"))],
)
def test_views_train_as_in_pytorch(module, make, frozen, tmp_path):
    gs.save_module(module, tmp_path / "net.py")
    trainer, model = make(gs.load_module(tmp_path / "net.py")), Shared()
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        trainer.update(X, X)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), X).backward()
        optimizer.step()
    assert_close(trainer.export_params(), model.state_dict(), 1e-6)


def test_any_name_loads(module):
    trainer, values = create(module), np.arange(12.0).reshape(3, 4)
    trainer.load_params({"again": values.T})
    trainer.load_params({"row": [0, 0, 0, 0]})
    values[1] = 0
    expected = {"row": values[1], "whole": values, "turned": values.T, "seen": values}
    assert_close(trainer.export_params(), expected | {"again": values.T})
    trainer.load_params([2 * each for each in expected.values()])
    with pytest.raises(gs.Error, match="turned shares memory with whole"):
        trainer.load_params({"whole": values, "turned": 3 * values.T})
    np.testing.assert_array_equal(trainer.export_params()["whole"], 2 * values)


def test_part_of_a_base_cannot_train_alone(module):
    with pytest.raises(gs.Error, match="rest of whole"):
        create(module, trainable="row")


@pytest.mark.parametrize("row", [3, ("row", "whole", (0, 1), 9, (4,), (1,)), ("row", "row")])
def test_a_malformed_view_is_refused(module, row):
    with pytest.raises(gs.Error, match="views"):
        create(module.with_attr("views", (row,)))


class Pair(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Parameter(first), nn.Parameter(second)

    def forward(self, x):
        return x * self.first + self.second


def test_only_shared_elements_tie():
    flat = torch.arange(6.0)
    assert "views" not in gs.from_torch(Pair(flat[::2], flat[1::2]), (X,)).attrs
    with pytest.raises(gs.Error, match="first and second share memory"):
        gs.from_torch(Pair(flat[:3], flat[2:5]), (X,))


def test_a_shared_buffer_that_changes_is_refused():
    model = nn.BatchNorm1d(3)
    model.register_buffer("head", model.running_mean[:2])
    with pytest.raises(gs.Error, match="running_mean, which shares memory with head"):
        gs.from_torch(model, (X,))
