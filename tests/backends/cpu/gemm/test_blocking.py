from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.timings import MANY_WORKERS
from gradsmith.target import host_target
from tests.backends.cpu.gemm.test_kernel import FORMS, assert_exact, product

WIDE = replace(host_target(), vector_bytes=64, registers=32)


def test_a_small_product_has_a_task_for_each_of_sixteen_workers():
    program = product(FORMS[0], {"m": 128, "n": 256, "k": 256}, WIDE)
    (kernel,) = program.profile(Memory(), *(np.ones((n, 256), "float32") for n in (128, 256)))
    assert kernel.tasks[MANY_WORKERS.index(16)] >= 16


@pytest.mark.parametrize("form", FORMS)
def test_tasks_for_idle_workers_cover_the_product(form):
    program = product(form, {"m": "m", "n": 330, "k": 200}, WIDE)
    gs.set_num_threads(13)
    try:
        for rows in (131, 50, 5):
            assert_exact(program, form, {"m": rows, "n": 330, "k": 200})
    finally:
        gs.set_num_threads(None)
