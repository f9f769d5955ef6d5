import multiprocessing
import threading
import time
from contextlib import contextmanager

import llvmlite.binding as llvm
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.driver.plan_search import PlanSearch
from gradsmith.ir.dims.polynomial import interning
from gradsmith.runtime.platform.locks import Lock, LongLock
from tests.training.models import backbone, var

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("ignore:.*fork")]


def in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("fits", [False, True])
def test_a_child_gets_whole_steps_and_trains_on(fits):
    x, w = var("x", ("n", 1)), var("w", (1, 1 << 18))
    module = backbone([x], [w], x * w)
    trainer = gs.Trainer.create(module, lambda p, t: gs.op.sum(p * t), gs.optimizer.SGD(1.0))
    trainer.zero_init_params()
    batch = np.ones((1, 1), "f"), np.ones((1, 1 << 18), "f")
    trainer.update(*batch)

    def train():
        return trainer.fit([batch] * 50, progress=False) if fits else trainer.update(*batch)

    def check():
        for _ in range(2):  # each step takes one from every weight
            assert (trainer.export_params()["w"] == -trainer.steps).all()
            train()

    with repeating(train):
        for _ in range(3):
            time.sleep(0.01)
            in_a_child(check)


def test_no_lock_stays_held_in_a_child():
    first, second = Lock(), Lock()
    locks = [LongLock(), first, second, interning, llvm.ffi.lib._lock]
    locks += [PlanSearch._simplified.lock] if hasattr(PlanSearch._simplified, "lock") else []

    def check():
        for lock in locks:
            with lock:
                pass

    for outer, inner in [(first, second), (second, first), *zip(locks, locks, strict=True)]:
        entered = threading.Event()

        def hold(outer=outer, inner=inner, entered=entered):
            with outer:
                entered.set()
                time.sleep(0.05)
                with inner:
                    pass

        thread = threading.Thread(target=hold)
        thread.start()
        entered.wait()
        in_a_child(check)
        thread.join()
