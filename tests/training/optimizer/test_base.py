import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.training.optimizer import SGD, Adam, AdamW, MomentumSGD, Muon, Optimizer
from tests.training.models import TorchMLP, assert_close, classifier, data, var

X, Y = var("x", (2, 3)), var("y", (3,))


def test_the_state_lists_the_count_the_products_each_m_and_each_v():
    state = Adam(0.1).init([X, Y]).state
    assert [each.shape for each in state] == [(), (), (), (2, 3), (3,), (2, 3), (3,)]
    assert [each.numpy().sum() for each in state] == [0, 1, 1, 0, 0, 0, 0]
    assert state[0].dtype == np.int64
    assert len(SGD(0.1).init(X).state) == 1


def test_the_function_is_pure_and_over_tuples():
    optimizer = MomentumSGD(0.5, 0.9, weight_decay=0.1).init([X, Y])
    vm = gs.VirtualMachine(gs.compile(gs.IRModule.from_expr(optimizer.get_function())), gs.cpu())
    params = [np.full(each.shape, 2, "float32") for each in (X, Y)]
    gradients = [np.ones(each.shape, "float32") for each in (X, Y)]
    state = optimizer.state
    for _ in range(2):
        params, state = vm["main"](params, gradients, state)
    # v = 1.2 and p = 1.4; then v = 1.08 + 1.14 and p = 1.4 - 1.11.
    np.testing.assert_allclose(params[0], np.full((2, 3), 0.29), rtol=1e-5)
    np.testing.assert_allclose(state[2], np.full(3, 2.22), rtol=1e-6)
    assert (state[0], optimizer.state[0]) == (2, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(0.1).init([X, X]), "x is listed twice"),
        (lambda: SGD(0.1).init(var("i", (2,), "int64")), "floating"),
        (lambda: SGD(0.1).init([X, var("d", (2,), "float64")]), "share a dtype"),
        (lambda: SGD(0.1).init(gs.Var("t", [X.type])), "tensor variables"),
        (lambda: SGD(0.1).get_function(), "call init"),
        (lambda: SGD(lambda step: 0.1).init(X).get_function(), "trainer.lr"),
        (lambda: SGD(-1), "lr must be at least 0"),
        (lambda: SGD(float("nan")), "lr must be finite"),
        (lambda: Adam(0.1, betas=(0.9, 1)), "beta2 must be below 1"),
        (lambda: Adam(0.1, betas=0.9), "a pair"),
        (lambda: SGD(0.1, groups={"x": {"weightdecay": 0}}), "did you mean weight_decay"),
        (lambda: SGD(0.1, groups={"z*": {}}).init(X), "matches no"),
        (lambda: SGD(0.1, groups={"*": {}, "x": {}}).init(X), "earlier group"),
        (lambda: SGD(lambda step: 0.1, groups={"x": {"lr": 1}}), "lr_scale"),
    ],
)
def test_bad_configurations(make, message):
    with pytest.raises(ValueError, match=message) as caught:
        make()
    assert isinstance(caught.value, gs.Error)


def test_groups_match_pytorchs_and_follow_the_rate():
    groups = {"*.bias": {"weight_decay": 0}, "b.*": {"lr": 0.03, "betas": (0.5, 0.9)}}
    trainer = classifier(AdamW(0.01, weight_decay=0.3, groups=groups), "float64")
    twin = TorchMLP("float64")
    pairs = zip(twin.params.values(), [{}, *groups.values()], strict=True)
    optimizer = torch.optim.AdamW([{"params": [p], **o} for p, o in pairs], 0.01, weight_decay=0.3)
    for step in range(6):
        trainer.update(*data(9, "float64", step))
        twin.backward(*data(9, "float64", step))
        optimizer.step()
        trainer.lr /= 2
        for group in optimizer.param_groups:
            group["lr"] /= 2
    assert_close(trainer.export_params(), twin.arrays(), 1e-10)


def test_a_group_can_keep_a_matrix_from_muon():
    state = Muon(0.1, groups={"x": {"orthogonalize": False}}).init([X, var("z", (4, 4))]).state
    assert [each.shape for each in state if each.ndim] == [(2, 3), (4, 4), (2, 3)]


class Adagrad(Optimizer):
    slots = ("squares",)

    def update(self, param, grad, slots, hyper):
        squares = slots[0] + grad * grad
        lr = hyper.lr / (1 + (hyper.step - 1) * hyper.lr_decay)
        return param - lr * grad / (gs.op.sqrt(squares) + hyper.eps), (squares,)


def test_a_users_optimizer():
    options = {"lr": 0.1, "lr_decay": 0.2, "eps": 1e-10}
    trainer, twin = classifier(Adagrad(**options), "float64"), TorchMLP("float64")
    optimizer = torch.optim.Adagrad(twin.params.values(), **options)
    for step in range(5):
        trainer.update(*data(9, "float64", step))
        twin.backward(*data(9, "float64", step))
        optimizer.step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-10)


def test_an_update_that_forgets_its_slots_is_refused():
    class Forgetful(Adagrad):
        def update(self, param, grad, slots, hyper):
            return param - grad

    with pytest.raises(gs.Error, match=r"Forgetful\.update must return"):
        classifier(Forgetful(0.1))
