import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Weight
from tests.training.models import backbone, data, everything, mlp, var

OPTIMIZERS = {
    "sgd": lambda: gs.optimizer.SGD(0.1),
    "adamw": lambda: gs.optimizer.AdamW(0.1),
    "lion": lambda: gs.optimizer.Lion(0.1),
}


def trainer_of(module, optimizer, loss=None, **options):
    loss = loss or gs.loss.CrossEntropyLoss()
    return gs.Trainer.create(module, loss, OPTIMIZERS[optimizer](), **options)


def assert_finite(trainer):
    assert [name for name, x in everything(trainer).items() if not np.isfinite(x).all()] == []


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_bad_elements_are_skipped_and_the_rest_are_updated(optimizer):
    """tanh is flat at infinity, so only that feature's row of the first layer gets 0 * inf."""
    x, y = data(33)
    trainer, twin = (trainer_of(mlp(hidden=37), optimizer) for _ in "ab")
    before = trainer.export_params()
    x[0, 1] = 1e30
    twin.update(x, y)
    x[0, 1] = np.inf
    with pytest.raises(FloatingPointError, match=r"of a\.weight would.*the rest were updated"):
        trainer.update(x, y)
    expected = twin.export_params()
    expected["a.weight"][1] = before["a.weight"][1]
    np.testing.assert_equal(trainer.export_params(), expected)
    assert_finite(trainer)
    assert np.isfinite(trainer.update(*data(33))) and trainer.steps == 2


def linear(weight):
    x, w = var("x", ("n", len(weight))), var("w", weight.shape)
    return backbone([x], [w], x * w, weights={"w": Weight(weight)})


def total(predictions, targets):
    return gs.op.sum(predictions)


def test_a_moment_that_overflows_holds_back_its_whole_element():
    trainer = trainer_of(linear(np.ones(2, "float32")), "adamw", total)
    x = np.array([[1e25, 1]], "float32")
    with pytest.raises(FloatingPointError, match="of w would"):
        trainer.update(x, x)
    state = everything(trainer)
    np.testing.assert_allclose(state["gradsmith/optimizer/m/w"], [0, 0.1], rtol=1e-6)
    np.testing.assert_allclose(state["w"], [1, 0.899], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_weight_may_hold_minus_infinity(dtype):
    x, w = var("x", ("n", 3), dtype), var("w", (3,), dtype)
    module = backbone([x], [w], x + w, weights={"w": Weight(np.array([0, 0, -np.inf], dtype))})
    trainer = trainer_of(module, "sgd")
    trainer.update(np.zeros((1, 3)), [0])
    np.testing.assert_allclose(
        trainer.export_params()["w"], np.array([0.05, -0.05, -np.inf], dtype), 1e-6
    )


def test_a_table_is_guarded_row_by_row():
    ids, table = var("ids", ("n",), "int64"), var("table", (5, 19))
    start = np.ones((5, 19), "float32")
    start[3, 18] = 0  # the root's slope is infinite here
    roots = gs.op.sqrt(gs.op.nn.embedding(table, ids))
    trainer = trainer_of(
        backbone([ids], [table], roots, weights={"table": Weight(start)}), "sgd", total
    )
    with pytest.raises(FloatingPointError, match="of table would"):
        trainer.update([1, 3], np.zeros((2, 19)))
    start[[1, 3]] *= 0.95
    np.testing.assert_allclose(trainer.export_params()["table"], start, rtol=1e-6)
    assert "where" not in trainer.dump()["guard"]


def test_a_state_is_guarded():
    x, w, peak = var("x", ("n", 1)), var("w", (1,)), var("peak", (1,))
    module = backbone([x], [w], (gs.op.tanh(x) * w, gs.op.max(x, 0)), [peak])
    trainer = trainer_of(module, "sgd", total)
    with pytest.raises(FloatingPointError, match="of peak would"):
        trainer.update([[np.inf]], [[0]])
    assert_finite(trainer)


@pytest.mark.parametrize("bad_call", [0, 1])
def test_accumulated_sums_stay_finite_and_are_cleared(bad_call):
    trainer = trainer_of(mlp(), "adamw", accumulate=2)
    for call in range(2):
        x, y = data(8)
        if call == bad_call:
            x[0, 1] = np.inf
            with pytest.raises(FloatingPointError, match=r"a\.weight"):
                trainer.update(x, y)
        else:
            trainer.update(x, y)
        assert_finite(trainer)
    assert not everything(trainer)["gradsmith/accumulated/gradient/a.weight"].any()


def test_with_clipping_nothing_changes():
    trainer, (x, y) = trainer_of(mlp(), "adamw", clip_norm=1), data(8)
    before, x[0, 1] = everything(trainer), np.inf
    with pytest.raises(FloatingPointError, match=r"gradient of a\.weight; nothing"):
        trainer.update(x, y)
    np.testing.assert_equal(everything(trainer), before)
