import gc
import weakref

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.ir import Weight
from tests.training.models import (
    TorchMLP,
    assert_close,
    backbone,
    classifier,
    cross_entropies,
    data,
    everything,
    mlp,
    mlp_logits,
    noisy_net,
    var,
)

X, Y = data(5)


@pytest.fixture(scope="module")
def trainer():
    return classifier(gs.optimizer.Adam(0.01))


def expected_loss(trainer, x, y):
    return pytest.approx(cross_entropies(mlp_logits(trainer.export_params(), x), y).mean(), 1e-5)


def test_any_batch_size_and_rate_without_compiling_again(trainer, monkeypatch):
    from llvmlite import binding

    trainer.update(X, Y)
    monkeypatch.setattr(binding, "parse_assembly", None)
    for rows, lr in [(64, 0.1), (7, lambda step: 0.2), (1, 0.01)]:
        trainer.lr = lr
        expected = expected_loss(trainer, *data(rows))
        assert float(trainer.update(*data(rows))) == expected


def unaligned(array):
    raw = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
    return raw.reshape(array.shape)


@pytest.mark.parametrize(
    "batch",
    [
        ([X], (Y,)),
        ({"x": X}, {"targets": Y}),
        (X.tolist(), Y.tolist()),
        ([X.tolist()], [Y.tolist()]),
        (np.asfortranarray(X), np.repeat(Y, 2)[::2]),
        (X.astype(">f4"), Y.astype("uint16")),
        (X.astype("float64"), list(Y)),
        (unaligned(X), unaligned(Y)),
        (torch.tensor(X), [torch.tensor(Y)]),
    ],
)
def test_the_forms_of_a_batch(trainer, batch):
    expected = expected_loss(trainer, X, Y)
    assert float(trainer.update(*batch)) == expected


def test_a_list_of_one_number_is_the_array(trainer):
    expected = expected_loss(trainer, X[:1], [2])
    assert float(trainer.update(X[:1].tolist(), [2])) == expected


@pytest.mark.parametrize(
    ("batch", "kind", "message"),
    [
        ((X[:, :3], Y), ValueError, "x must have the shape"),
        ((X, Y[:4]), ValueError, "targets must have the shape"),
        ((X, Y + 0.5), gs.Error, "targets"),
        ((X.astype(str), Y), gs.Error, "x"),
        (([X, X], Y), TypeError, r"expected 1 input \(x\), but got 2"),
        ((X, None), TypeError, "expected 1 target"),
        (({"pixels": X}, Y), TypeError, "named x, but got pixels"),
        ((X, np.full(5, 3)), IndexError, "3 is out of range for size 3"),
        ((X * np.nan, Y), FloatingPointError, "the loss is nan"),
        ((X[:0], Y[:0]), ValueError, "empty batch"),
    ],
)
def test_a_failed_step_changes_nothing(trainer, batch, kind, message):
    before = everything(trainer)
    with pytest.raises(kind, match=message) as caught:
        trainer.update(*batch)
    assert isinstance(caught.value, gs.Error)
    assert_close(everything(trainer), before)


def test_results_are_the_callers_own(trainer):
    results = trainer.predict(X), trainer.update(X, Y), trainer.export_params()["a.bias"]
    copies = [each.numpy().copy() for each in results]
    trainer.update(X, Y)
    trainer.predict(-X)
    for result, copy in zip(results, copies, strict=True):
        np.testing.assert_array_equal(result, copy)
    assert trainer.predict(X[:0]).shape == (0, 3)


def test_loading_checks_everything_first(trainer):
    before, zeros = everything(trainer), np.zeros((4, 6))
    for given, message in [
        ({"a.weight": zeros, "a.bias": np.zeros(1)}, r"a\.bias must have the shape \(6,\)"),
        ({"a.weight": zeros, "a.bais": 0}, r"did you mean a\.bias"),
        ([zeros], "expected 3 parameters"),
    ]:
        with pytest.raises(gs.Error, match=message):
            trainer.load_params(given)
    assert_close(everything(trainer), before)


def test_a_schedule_and_clipping_match_pytorch():
    optimizer = gs.optimizer.SGD(gs.schedule.step(0.5, 3, 0.5))
    trainer, twin = classifier(optimizer, "float64", clip_norm=0.5), TorchMLP("float64")
    theirs = torch.optim.SGD(twin.params.values(), 0.5)
    scheduler, norms = torch.optim.lr_scheduler.StepLR(theirs, 3, 0.5), []
    for step in range(12):
        assert (trainer.steps, trainer.lr) == (step, scheduler.get_last_lr()[0])
        trainer.update(*data(9, "float64", step))
        twin.backward(*data(9, "float64", step))
        norms.append(torch.nn.utils.clip_grad_norm_(twin.params.values(), 0.5))
        theirs.step()
        scheduler.step()
    assert min(norms) < 0.5 < max(norms)
    assert_close(trainer.export_params(), twin.arrays(), 1e-10)


def test_hyperparameters_are_checked_values():
    trainer = classifier(gs.optimizer.MomentumSGD(0.1, 0.9), clip_norm=2)
    trainer.set_hyperparameters(momentum=0.5)
    for given in [{"lr": 1, "clip_norm": 0}, {"weight_decay": 0.1}, {"lr": "1"}]:
        with pytest.raises(gs.Error, match=list(given)[-1]):
            trainer.set_hyperparameters(given)
    assert trainer.hyperparameters == {"lr": 0.1, "momentum": 0.5, "clip_norm": 2}


def test_clipping_refuses_an_infinite_gradient_of_a_finite_loss():
    x, w = var("x", ("n",)), var("w", ())
    module = backbone([x], [w], gs.op.sum(x * gs.op.sqrt(w)), weights={"w": Weight(np.zeros(()))})
    trainer = gs.Trainer.create(module, None, gs.optimizer.SGD(0.1), clip_norm=1)
    with pytest.raises(FloatingPointError, match="not finite, because of the gradient of w"):
        trainer.update([1.0, 2.0])
    assert trainer.export_params()["w"] == trainer.steps == 0


def test_accumulating_one_and_seven_counted_targets_equals_eight():
    x, y = data(14, "float64")
    y[1:7] = -100
    whole = classifier(gs.optimizer.Adam(0.1, eps=0.1), "float64", clip_norm=0.3)
    parts = classifier(gs.optimizer.Adam(0.1, eps=0.1), "float64", clip_norm=0.3, accumulate=2)
    for step in range(3):
        start = parts.export_params()
        first = parts.update(x[:7], y[:7])
        assert parts.steps == step
        assert_close(parts.export_params(), start)
        second = parts.update(x[7:], y[7:])
        assert float(first + 7 * second) / 8 == pytest.approx(float(whole.update(x, y)))
        assert_close(parts.export_params(), whole.export_params(), 1e-12)


def label_loss(logits, labels):
    return gs.op.nn.nll_loss(gs.op.nn.log_softmax(logits), labels)


@pytest.mark.parametrize(
    "loss",
    [label_loss, gs.loss.CrossEntropyLoss()(gs.TensorType(("m", 3)), var("y", ("m",), "int64"))],
)
def test_a_plain_functions_mean_is_weighted_by_rows(loss):
    trainer, twin = gs.Trainer.create(mlp(), loss, gs.optimizer.SGD(1), accumulate=2), TorchMLP()
    trainer.update(X[:1], Y[:1])
    trainer.update(X[1:], Y[1:])
    twin.backward(X, Y)
    torch.optim.SGD(twin.params.values(), 1).step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-6)


def test_loss_args_add_class_weights():
    types = [gs.TensorType(("n", 3)), gs.TensorType(("n",), "int64"), gs.TensorType((3,))]
    trainer, weights = classifier(loss_args=types), np.array([1, 2, 5], "float32")
    x, y = data(12)
    losses = cross_entropies(mlp_logits(trainer.export_params(), x), y)
    result = trainer.evaluate(x, {"weights": weights, "targets": y}, batch_size=5)
    assert result["loss"] == pytest.approx(np.average(losses, weights=weights[y]), rel=1e-5)


def test_frozen_weights_stay_and_cost_no_optimizer_state():
    trainer, twin = classifier(gs.optimizer.MomentumSGD(1, 0.9), trainable=["b.*"]), TorchMLP()
    trainer.update(X, Y)
    twin.backward(X, Y)
    torch.optim.SGD([twin.params["b.weight"]], 1).step()
    assert_close(trainer.export_params(), twin.arrays(), 1e-6)
    assert [name for name in everything(trainer) if "/v/" in name] == [
        "gradsmith/optimizer/v/b.weight"
    ]


@pytest.mark.parametrize(
    ("patterns", "trained"),
    [
        (None, ["a.weight", "b.weight"]),
        ("*", ["a.weight", "b.weight"]),
        (["b*", "a.bias"], ["a.bias", "b.weight"]),
    ],
)
def test_only_a_pattern_that_means_them_thaws_frozen_weights(patterns, trained):
    module = mlp()
    module = module.with_weights({**module.weights, "a.bias": Weight(np.ones(6), "frozen")})
    trainer = gs.Trainer.create(module, label_loss, gs.optimizer.SGD(1), trainable=patterns)
    entries = trainer._engine.step.entries
    assert [entry.name for entry in entries if entry.role == "parameter"] == trained


def test_tied_and_unused_weights():
    x, w, unused = var("x", ("n",)), var("in", ()), var("unused", (2,))
    weights = {"in": Weight(np.array(2.0), aliases=("out",)), "unused": Weight(np.ones(2))}
    module = backbone([x], [w, unused], gs.op.sum(x * w * w), weights=weights)
    trainer = gs.Trainer.create(module, None, gs.optimizer.SGD(0.125, weight_decay=1))
    trainer.load_params({"out": 4.0})
    assert trainer.update([1.0]) == 16
    assert_close(trainer.export_params(), {"in": 2.5, "out": 2.5, "unused": [1.0] * 2})
    with pytest.raises(gs.Error, match="in and out are one tied weight"):
        trainer.load_params({"in": 1.0, "out": 2.0})


def test_half_precision_weights_are_updated_in_float32():
    x, w = var("x", ("n",), "float16"), var("w", (), "float16")
    module = backbone([x], [w], gs.op.sum(x * w), weights={"w": Weight(np.ones((), "float16"))})
    trainer = gs.Trainer.create(module, None, gs.optimizer.Adam(0.25))
    trainer.update([1e-3])  # Adam's v, 1e-9, is zero in float16
    assert trainer.export_params()["w"] == np.float16(0.75)


def test_batch_norm_and_dropout_train_one_way_and_predict_another():
    trainer = gs.Trainer.create(noisy_net(), gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0))
    params, (x, y) = trainer.export_params(), data(32)
    assert_close(trainer.export_states(), {"mean": 0, "variance": 1})
    assert (params["gamma"] == 1).all() and not params["beta"].any()
    assert 0.4 < np.abs(params["w1"]).max() <= np.sqrt(6 / 12)
    assert len({float(trainer.update(x, y)) for _ in range(3)}) == 3
    hidden, kept = x @ params["w1"], 0.9**3
    mean, variance = hidden.mean(0) * (1 - kept), kept + hidden.var(0, ddof=1) * (1 - kept)
    assert_close(trainer.export_states(), {"mean": mean, "variance": variance}, 1e-5)
    logits = np.maximum((hidden - mean) / np.sqrt(variance + 1e-5), 0) @ params["w2"]
    np.testing.assert_allclose(trainer.predict(x), logits, atol=1e-5)


def test_a_trainer_lets_go_of_the_modules_arrays():
    module = mlp()
    watched = weakref.ref(module.weights["a.weight"].array)
    trainer = gs.Trainer.create(module, gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0.1))
    del module
    gc.collect()
    assert watched() is None
    assert trainer.export_params()["a.weight"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["a.*", "c.*"]}, "'c.*' matches no"),
        ({"trainable": []}, "no parameter to train"),
        ({"accumulate": 0}, "accumulate"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"precision": "half"}, "precision"),
        ({"seed": 0.5}, "seed"),
        ({"parallel_config": 2}, "parallel_config"),
        ({"optimizer": gs.optimizer.Adam}, "expected an optimizer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gs.Error, match=message):
        classifier(**options)


def test_zeroing_the_states_leaves_the_parameters():
    trainer = gs.Trainer.create(noisy_net(), gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0.1))
    trainer.load_states({"mean": np.ones(8), "variance": np.ones(8)})
    params = trainer.export_params()
    trainer.zero_init_states()
    assert_close(trainer.export_states(), {"mean": np.zeros(8), "variance": np.zeros(8)})
    assert_close(trainer.export_params(), params)
