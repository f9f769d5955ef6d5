import copy
import io
import signal
import sys

import matplotlib
import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.training.files.checkpoint import read_checkpoint
from tests.training.models import (
    assert_close,
    backbone,
    classifier,
    data,
    everything,
    noisy_trainer,
    var,
)

X, Y = data(22)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """Gives the same trainer back in its first state, which saves compiling."""
    trainer, path = classifier(), tmp_path_factory.mktemp("fit") / "start"
    trainer.save(path)
    return lambda: trainer.load(path) or trainer


def test_fit_is_its_updates_with_the_short_last_batch(fresh, tmp_path):
    trainer = fresh()
    losses = [float(trainer.update(X[i : i + 8], Y[i : i + 8])) for i in (0, 8, 16) * 2]
    expected = trainer.export_params()
    np.save(tmp_path / "x.npy", X.astype("float64"))
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    for args, options in [
        ((np.load(tmp_path / "x.npy", mmap_mode="r"), Y.tolist()), {"batch_size": 8}),
        ((torch.utils.data.DataLoader(dataset, 8),), {}),
        (([{"x": X[i : i + 8], "targets": Y[i : i + 8]} for i in (0, 8, 16)],), {}),
    ]:
        history = fresh().fit(*args, epochs=2, shuffle=False, **options)
        assert_close(trainer.export_params(), expected)
        assert list(history.batch_losses) == losses
        assert history["loss"][1] == pytest.approx(np.average(losses[3:], weights=[8, 8, 6]))


def test_shuffling_visits_each_row_once_and_moves_targets_in_groups():
    x, w = var("x", ("n", 2)), var("w", ())
    module = backbone([x], [w], gs.op.reshape(x, (-1,)) * w, weights={"w": Weight(np.array(2.0))})
    trainer = gs.Trainer.create(module, gs.loss.L1Loss("sum"), gs.optimizer.SGD(0))
    rows = 2.0 ** np.arange(12).reshape(6, 2)
    # Each element's loss is its own power of two, so a batch's loss tells what it held.
    losses = list(trainer.fit(rows, rows.ravel(), epochs=3, batch_size=1).batch_losses)
    epochs = [tuple(losses[i : i + 6]) for i in (0, 6, 12)]
    assert all(sorted(epoch) == list(rows.sum(1)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_a_short_last_group_counts_for_what_it_holds(fresh):
    whole, parts = fresh(), classifier(accumulate=3)
    whole.fit(X, Y, epochs=2, batch_size=15)
    parts.fit(X, Y, epochs=2, batch_size=5)
    assert parts.steps == 4
    assert_close(parts.export_params(), whole.export_params(), 1e-6)


def test_validation_patience_and_the_plot(fresh, tmp_path, capsys):
    trainer, wrong = fresh(), (X, (Y + 1) % 3)
    trainer.fit(X, Y, epochs=20, progress=False)
    history = trainer.fit(X, Y, epochs=50, validation=wrong, patience=2, metrics="accuracy")
    assert history.stopped_early
    assert history.epochs == np.argmin(history["val_loss"]) + 3
    assert history["val_accuracy"][-1] == trainer.evaluate(*wrong)["accuracy"]
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == history.epochs
    assert lines[0].startswith("epoch 1/50  loss ") and lines[0].endswith(" left")
    assert trainer.fit(X, Y).epochs == 1
    matplotlib.use("agg")
    history.plot(tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_bar(fresh, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("gradsmith.training.fit.progress._BAR_SECONDS", 0)
    fresh().fit(X, Y, batch_size=8)
    assert all(part in sys.stderr.getvalue() for part in ("\x1b[", "batch 2/3", "rows/s", "left"))


def test_ctrl_c_stops_at_a_step_and_saves(fresh, tmp_path):
    def interrupt(event):
        if (event.epoch, event.batch) == (2, 1):
            signal.raise_signal(signal.SIGINT)

    trainer, options = fresh(), {"epochs": 3, "batch_size": 8}
    expected_history, expected = trainer.fit(X, Y, **options), everything(trainer)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fresh().fit(X, Y, checkpoint=tmp_path / "run", callbacks=interrupt, **options)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    fresh().load(tmp_path / "run")
    assert trainer.steps == 4
    assert trainer.fit(X, Y, **options) == expected_history
    assert_close(everything(trainer), expected)


def test_epochs_count_from_the_start_of_a_resumed_run(fresh, tmp_path):
    trainer = fresh()
    trainer.fit(X, Y, epochs=2, checkpoint=tmp_path / "run")
    trainer.load(tmp_path / "run")
    with pytest.warns(UserWarning, match="resume=False") as caught:
        trainer.fit(X, Y, epochs=2)
    assert trainer.steps == 2 and caught[0].filename == __file__
    for options, steps in [({}, 3), ({"resume": False}, 5)]:
        trainer.load(tmp_path / "run")
        trainer.fit(X, Y, epochs=3, **options)
        assert trainer.steps == steps


def test_an_epoch_starts_again_if_its_batches_change(fresh):
    trainer = fresh()
    assert trainer.fit(X, Y, batch_size=8, callbacks=[lambda event: True]).stopped_early
    with pytest.warns(UserWarning, match="batches of 8.*starts again"):
        assert len(trainer.fit(X, Y, batch_size=11).batch_losses) == 2


def test_a_fault_in_validation_does_not_lose_the_epoch(fresh, tmp_path):
    with pytest.raises(IndexError):
        fresh().fit(X, Y, batch_size=8, validation=(X, Y + 1), checkpoint=tmp_path / "run")
    trainer = fresh()
    trainer.load(tmp_path / "run")
    history = trainer.fit(X, Y, batch_size=8, validation=[X, Y])
    assert (trainer.steps, history.epochs, len(history.batch_losses)) == (3, 1, 0)
    assert history["val_loss"] == [trainer.evaluate(X, Y, batch_size=8)["loss"]]


def test_checkpoints_within_an_epoch(fresh, tmp_path):
    saved = []

    def look(event):
        if (tmp_path / "run").exists():
            saved.append(read_checkpoint(tmp_path / "run").position.batch)

    fresh().fit(X, Y, batch_size=4, checkpoint=tmp_path / "run", checkpoint_every=4, callbacks=look)
    assert saved == [4, 4, 4]


@pytest.mark.parametrize("fault", ["label", "nan", "loader", "callback", "SIGTERM"])
def test_a_run_that_ends_in_mid_epoch_is_saved(fresh, tmp_path, fault):
    def batches():
        yield from [(X, Y)] * 2
        if fault == "loader":
            raise OSError
        yield X * (np.nan if fault == "nan" else 1), Y + (fault == "label")

    def callback(event):
        if (event.batch, fault) == (2, "callback"):
            raise OSError
        if (event.batch, fault) == (2, "SIGTERM"):
            signal.raise_signal(signal.SIGTERM)

    trainer = fresh()
    trainer.save(tmp_path / "run")
    raised = {"label": IndexError, "nan": FloatingPointError, "SIGTERM": SystemExit}
    with pytest.raises(raised.get(fault, OSError)):
        trainer.fit(batches(), checkpoint=tmp_path / "run", callbacks=callback)
    saved = read_checkpoint(tmp_path / "run")
    assert saved.position.batch == trainer.steps == 2
    assert_close(saved.arrays, everything(trainer))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_step_that_skips_a_bad_gradient_is_counted(fresh, tmp_path):
    trainer, x = fresh(), X.copy()
    x[8, 0] = np.inf  # tanh keeps the loss finite
    with pytest.raises(FloatingPointError):
        trainer.fit(x, Y, batch_size=8, shuffle=False, checkpoint=tmp_path / "run")
    trainer.load(tmp_path / "run")
    assert len(trainer.fit(x, Y, batch_size=8, shuffle=False).batch_losses) == 1
    assert trainer.steps == 3


def test_a_run_that_diverges_keeps_its_checkpoint(tmp_path):
    x, w = var("x", ("n", 4)), var("w", ())
    module = backbone([x], [w], x * w, weights={"w": Weight(np.array(2.0))})
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(1e9))
    trainer.save(tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(FloatingPointError, match="was kept"):
        trainer.fit(X, X, batch_size=2, checkpoint=tmp_path / "run")
    assert trainer.steps and (tmp_path / "run").read_bytes() == before


def test_only_a_trainers_own_file_is_replaced(fresh, tmp_path):
    trainer, path = fresh(), tmp_path / "run"
    path.touch()
    trainer.fit(X, Y, checkpoint=path)
    trainer.fit(X, Y, checkpoint=path)
    classifier().save(path)
    before = path.read_bytes()
    with pytest.raises(gs.Error, match="overwrite=True"):
        trainer.fit(X, Y, checkpoint=path)
    with pytest.raises(gs.Error, match="neither loaded nor written"):
        trainer.save(path, overwrite=False)
    with pytest.raises(IndexError):
        trainer.fit(X, Y + 3, checkpoint=path, overwrite=True)
    assert (trainer.steps, path.read_bytes()) == (2, before)
    trainer.fit(X, Y, checkpoint=path, overwrite=True)
    assert read_checkpoint(path).position.epoch == 3


def loader(x, y):
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(dataset, 11, shuffle=True)


@pytest.mark.parametrize(
    "given",
    [
        lambda x, y: ((x, y), {"batch_size": 11}),
        lambda x, y: (([(x[:11], y[:11]), (x[11:], y[11:])],), {}),
        lambda x, y: ((iter([(x, y)] * 2),), {}),
        lambda x, y: ((loader(x, y),), {}),
    ],
)
def test_only_the_same_data_carry_a_run_on(fresh, given):
    def steps(x, y, **more):
        args, options = given(x, y)
        return len(trainer.fit(*args, **options, **more).batch_losses)

    trainer = fresh()
    assert [steps(X, Y, callbacks=lambda event: True), steps(X.copy(), Y.copy())] == [1, 1]
    steps(X, Y, callbacks=lambda event: True)
    with pytest.warns(UserWarning, match="other data"):
        assert steps(X, (Y + 1) % 3) == 2


def test_a_fit_that_fails_at_once_leaves_the_open_run(fresh):
    trainer = fresh()
    trainer.fit(X, Y, batch_size=8, callbacks=lambda event: True)
    with pytest.raises(IndexError):
        trainer.fit(X, Y + 3, resume=False)
    assert len(trainer.fit(X, Y, batch_size=8).batch_losses) == 2


def test_a_lone_row_joins_the_batch_before_only_for_batch_norm(fresh):
    trainer = noisy_trainer()
    whole, given = copy.deepcopy(trainer), copy.deepcopy(trainer)
    expected = [float(whole.update(X[rows], Y[rows])) for rows in (slice(7), slice(7, 15))]
    batches = [(X[:15][i : i + 7], Y[:15][i : i + 7]) for i in (0, 7, 14)]
    assert list(trainer.fit(X[:15], Y[:15], batch_size=7, shuffle=False).batch_losses) == expected
    assert list(given.fit(batches).batch_losses) == expected
    assert len(fresh().fit(batches).batch_losses) == 3


def test_drop_last(fresh):
    expected = fresh().fit(X[:16], Y[:16], batch_size=8, shuffle=False).batch_losses
    batches = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)]
    assert fresh().fit(batches, drop_last=True).batch_losses == expected
    assert fresh().fit(X, Y, batch_size=8, shuffle=False, drop_last=True).batch_losses == expected


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((X, Y[:20]), {}, "x has 22 rows, but targets has 20"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ((X,), {}, "expected 1 target"),
        (([],), {}, "no batches"),
        ((iter([(X, Y)]),), {"epochs": 2}, "iterator"),
        (([(X, Y)],), {"shuffle": True}, "shuffle"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"drop_last": True}, "leaves nothing"),
        ((X, Y), {"metrics": ["f1"]}, "a metric is"),
        ((X, Y), {"checkpoint": "no/such/folder/run"}, "no folder"),
        ((X, Y), {"validation": (X, Y[:3])}, "targets has 3"),
        ((X, Y), {"validation": [X, Y[:3]]}, "targets has 3"),
        ((X, Y), {"validation": (X[:, :2], Y)}, "x must have the shape"),
    ],
)
def test_mistakes_are_found_before_any_step(fresh, args, options, message):
    trainer = fresh()
    with pytest.raises(gs.Error, match=message):
        trainer.fit(*args, **options)
    assert trainer.steps == 0


def test_a_model_of_fixed_size_takes_whole_batches():
    x, w = var("x", (3, 2)), var("w", ())
    module = backbone([x], [w], gs.op.reshape(x, (6,)) * w, weights={"w": Weight(np.array(1.0))})
    trainer = gs.Trainer.create(module, gs.loss.L1Loss(), gs.optimizer.SGD(0))
    rows = np.arange(18.0).reshape(9, 2)
    for count in (3, 9):
        assert trainer.fit(rows[:count], rows[:count].ravel(), epochs=4)["loss"] == [0] * 4
    with pytest.raises(gs.Error, match="exactly 3 rows"):
        trainer.fit(rows[:8], rows[:8].ravel())
