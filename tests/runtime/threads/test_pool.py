import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.runtime.threads.pool import set_num_threads
from tests.ops.running import tensor

DATA = (np.arange(200 * 200).reshape(200, 200) % 5).astype("float32")
DENORMAL = np.float32(1e-40)


@pytest.fixture(autouse=True)
def two_threads():
    set_num_threads(2)
    yield
    set_num_threads(None)


@pytest.fixture(scope="module")
def executable():
    x, labels = tensor("n", "n"), tensor("m", dtype="int64")
    functions = {
        "cube": gs.Function([x], x @ x @ x),
        "double": gs.Function([x], x + x),
        "take": gs.Function([x, labels], gs.op.take(x, labels, 0)),
    }
    return gs.compile(gs.IRModule(functions))


def cubes_right(vm, scale=1, times=20):
    x = DATA + scale
    expected = np.linalg.matrix_power(x.astype("int64"), 3)
    return all(np.array_equal(vm["cube"](x), expected) for _ in range(times))


@pytest.mark.parametrize("count", [1, 3, 4 * os.cpu_count() + 1])
def test_any_number_of_threads_gives_the_same_bits(executable, count):
    cube, x = gs.VirtualMachine(executable)["cube"], np.sin(DATA)
    expected = cube(x)
    set_num_threads(count)
    np.testing.assert_array_equal(cube(x), expected)


@pytest.mark.parametrize("shared", [True, False])
def test_two_python_threads(executable, shared):
    first = gs.VirtualMachine(executable)
    machines = [first, first if shared else gs.VirtualMachine(executable)]
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(cubes_right, machines, [0, 1]))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.posix
def test_the_pool_works_on_both_sides_of_a_fork(executable):
    vm = gs.VirtualMachine(executable)
    assert cubes_right(vm, times=1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if cubes_right(vm) else 1), daemon=True
    )
    child.start()
    assert cubes_right(vm)
    child.join(120)
    assert child.exitcode == 0


def test_denormals_are_flushed_on_every_thread_and_only_during_a_call(executable):
    vm = gs.VirtualMachine(executable)
    assert not vm["double"](np.full((1000, 1000), DENORMAL)).view("int32").any()
    assert (DENORMAL + DENORMAL).view("int32") == 2 * DENORMAL.view("int32")
    with pytest.raises(IndexError):
        vm["take"](DATA, [200])
    assert (DENORMAL + DENORMAL).view("int32") == 2 * DENORMAL.view("int32")
