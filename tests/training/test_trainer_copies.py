import copy
import pickle

import pytest

import gradsmith as gs
from tests.training.models import assert_close, data, everything, mlp, noisy_trainer

X, Y = data(12)


def unpickled(trainer):
    return pickle.loads(pickle.dumps(trainer))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, unpickled])
def test_a_copy_carries_on_as_the_original_does_and_apart_from_it(duplicate):
    first, options = noisy_trainer(), {"epochs": 2, "batch_size": 3, "progress": False}
    first.fit(X, Y, callbacks=lambda event: event.batch == 2, **options)
    second, before = duplicate(first), everything(first)
    history = second.fit(X, Y, **options)
    assert_close(everything(first), before)
    assert first.fit(X, Y, **options) == history and len(history.batch_losses) == 6
    assert_close(everything(second), everything(first))


def test_a_loss_that_is_a_lambda_is_pickled_as_its_graph():
    first = gs.Trainer.create(mlp(), lambda p, t: gs.op.mean(p * t), gs.optimizer.SGD(0.1))
    assert unpickled(first).evaluate(X, X[:, :3]) == first.evaluate(X, X[:, :3])
