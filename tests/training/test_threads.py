"""Trainers beside Python threads and forked processes. A serial run gives the expected bits."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import gradsmith as gs
from gradsmith.training.files.checkpoint import read_checkpoint
from tests.training.models import assert_close, data, everything, mlp

ROWS, STEPS = 256, 12
X, Y = data(ROWS)


@pytest.fixture(autouse=True)
def two_threads():
    gs.set_num_threads(2)
    yield
    gs.set_num_threads(None)


def wide():
    """A trainer whose kernels are large enough to go to the pool."""
    optimizer = gs.optimizer.SGD(gs.schedule.linear(0.01, 4 * STEPS))
    return gs.Trainer.create(mlp(hidden=512), gs.loss.CrossEntropyLoss(), optimizer)


def train(trainer, steps=STEPS):
    return [float(trainer.update(X, Y)) for _ in range(steps)]


def at_once(*tasks):
    start = threading.Barrier(len(tasks))

    def run(task):
        start.wait()
        return task()

    with ThreadPoolExecutor(len(tasks)) as threads:
        return list(threads.map(run, tasks))


@pytest.fixture(scope="module")
def serial():
    trainer = wide()
    return train(trainer), everything(trainer)


def test_two_trainers_in_two_threads(serial):
    first, second = wide(), wide()
    assert at_once(lambda: train(first), lambda: train(second)) == [serial[0]] * 2
    assert_close(everything(second), serial[1])


@pytest.mark.parametrize("scheduled", [True, False])
def test_one_trainer_takes_whole_steps_for_two_threads(scheduled):
    shared, alone = wide(), wide()
    if not scheduled:  # which lets arrays go straight to the compiled step
        shared.lr = alone.lr = 0.01
    first, second, rows = at_once(
        *[lambda: train(shared, STEPS // 2)] * 2,
        lambda: [len(shared.predict(X[:count])) for count in range(STEPS)],
    )
    assert sorted(first + second) == sorted(train(alone)) and rows == list(range(STEPS))
    assert_close(everything(shared), everything(alone))


def test_two_fits_of_one_trainer_take_turns(serial):
    trainer, batches = wide(), [(X, Y)] * (STEPS // 4)
    histories = at_once(*[lambda: trainer.fit(batches, epochs=2, progress=False)] * 2)
    assert [len(each.batch_losses) for each in histories] == [STEPS // 2] * 2
    assert_close(everything(trainer), serial[1])


def test_a_save_during_a_fit_has_the_position_of_its_weights(tmp_path):
    trainer, done, found = wide(), threading.Event(), set()

    def fit():
        try:
            trainer.fit([(X, Y)] * 100, callbacks=lambda event: event.batch == 99, progress=False)
        finally:
            done.set()

    def save():
        while not (found and done.is_set()):
            trainer.save(tmp_path / "run")
            steps = load_file(tmp_path / "run")["gradsmith/optimizer/step"]
            found.add(int(steps) - read_checkpoint(tmp_path / "run").position.batch)

    at_once(fit, save)
    assert found == {0}


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_forked_data_loader_feeds_a_trainer(serial):
    rows = [torch.from_numpy(np.concatenate([each] * (STEPS // 2))) for each in (X, Y)]
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*rows), ROWS, num_workers=2, multiprocessing_context="fork"
    )
    trainer = wide()
    # The second epoch forks while the pool's threads are alive.
    assert list(trainer.fit(loader, epochs=2, progress=False).batch_losses) == serial[0]


def test_more_threads_than_cores(serial):
    gs.set_num_threads(min(4 * os.cpu_count() + 1, 1024))
    assert train(wide()) == serial[0]
