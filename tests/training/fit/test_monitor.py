import csv
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import gradsmith as gs

MODEL = gs.parse("""
@I.ir_module
class Model:
    I.module_attrs({"param_num": 1, "state_num": 0})

    @R.function
    def backbone(x: R.Tensor(("n", 1)), w: R.Tensor((1,))):
        return x * w
""")
ONES = np.ones((1, 1), "float32")
# Each epoch takes the weight half of the way to 16, past the 12 that suits the held-out row.
WEIGHTS = [8, 12, 14, 15, 15.5, 15.75]
METRICS = {"nearness": lambda y, target: -abs(y - 14).item()}


def fit(trainer=None, **options):
    trainer = trainer or new_trainer()
    options = {"epochs": 6, "validation": (ONES, 12 * ONES), "metrics": METRICS} | options
    history = trainer.fit(ONES, 16 * ONES, progress=False, **options)
    return history, trainer.export_params()["w"].item()


def new_trainer():
    trainer = gs.Trainer.create(MODEL, gs.loss.MSELoss(), gs.optimizer.SGD(0.25))
    trainer.zero_init_params()
    return trainer


@pytest.mark.parametrize(
    ("options", "best"),
    [({}, 2), ({"monitor": "val_nearness", "mode": "max"}, 3), ({"monitor": "loss"}, 6)],
)
def test_patience_and_the_best_weights_follow_the_monitor(options, best):
    history, weight = fit(patience=2, restore_best=True, **options)
    assert (history.epochs, history.best_epoch) == (min(best + 2, 6), best)
    assert weight == WEIGHTS[best - 1]
    assert fit(patience=2, **options)[1] == WEIGHTS[history.epochs - 1]


def test_the_best_weights_outlive_a_stop(tmp_path):
    options = {"restore_best": True, "checkpoint": tmp_path / "run"}
    _, weight = fit(callbacks=lambda event: event.epoch == 4 and bool(event.metrics), **options)
    assert weight == WEIGHTS[3]
    trainer = new_trainer()
    trainer.load(tmp_path / "run")
    history, weight = fit(trainer, **options)
    assert (history["val_loss"], weight) == ([(w - 12) ** 2 for w in WEIGHTS], 12)


def test_a_monitor_that_cannot_be_followed_is_refused():
    with pytest.raises(gs.Error, match='mode="max"'):
        fit(monitor="val_nearness")
    with pytest.raises(gs.Error, match="did you mean val_nearness"):
        fit(monitor="val_nearnes", mode="max")
    with pytest.raises(gs.Error, match="needs validation"):
        fit(monitor="val_loss", validation=None)


def scalars_in(folder):
    """An event file is records of a length, a checksum, a message and another checksum."""
    (data,), found = [file.read_bytes() for file in folder.iterdir()], {}
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def test_logs_hold_the_history(tmp_path):
    table = tmp_path / "log.csv"
    fit(epochs=2, validation=None, metrics=None, log=table)
    fit(epochs=2, log=[table, tmp_path / "board"])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    shown = [(row["epoch"], row["lr"], row["loss"], row["val_loss"]) for row in rows]
    assert shown == [
        ("1", "0.25", "256.0", ""), ("2", "0.25", "64.0", ""),
        ("1", "0.25", "256.0", "16.0"), ("2", "0.25", "64.0", "0.0"),
    ]  # fmt: skip
    scalars = scalars_in(tmp_path / "board")
    assert scalars["batch/loss"] == [(1, 256), (2, 64)]
    assert scalars["epoch/val_loss"] == [(1, 16), (2, 0)]

    table.write_text("x,y\n1,2\n")
    with pytest.raises(gs.Error, match="is not a log"):
        fit(log=table)
    assert table.read_text() == "x,y\n1,2\n"
