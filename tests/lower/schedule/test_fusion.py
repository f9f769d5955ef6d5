import numpy as np
import pytest

import gradsmith as gs
from gradsmith.driver.pipeline import CompileOptions, lower
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.routine import Routine, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import resolve_target
from tests.ops.running import compiled, tensor, value

op = gs.op


def routine_of(params, result, writes=None):
    """The variables that `writes` has as keys are kept in slots."""
    graph, writes = Graph(tuple(params), result), writes or {}
    reads = {x: x.name_hint for x in writes}
    layout = plan_state([StateVar(x.name_hint, x.type) for x in writes], Routine(graph, reads))
    return Routine(graph, reads, {x.name_hint: new for x, new in writes.items()}, layout)


def kernels(*args):
    options = CompileOptions(resolve_target("x86-64-v3"))
    return [each.name for each in lower(routine_of(*args), options).kernels]


def written(writes, *arrays):
    """The slots after one call that starts them at `arrays`."""
    routine = routine_of(writes, Tuple([]), writes)
    memory, new = Memory(routine.layout), routine.writes
    for name, array in zip(new, arrays, strict=True):
        memory.view(name)[...] = array
    Program(routine)(memory)
    return [memory.view(name) for name in new]


@pytest.mark.parametrize("rows", [64, "n"])
def test_layer_norm_is_one_kernel(rows):
    x, scale, shift = tensor(rows, 256), tensor(256), tensor(256)
    assert kernels([x, scale, shift], op.nn.layer_norm(x, scale, shift, axes=[-1])) == ["reduce"]


def test_bias_and_activation_follow_each_tile():
    x, w, b = tensor("n", 256), tensor(256, 512), tensor(512)
    assert kernels([x, w, b], op.nn.relu(x @ w + b)) == ["contraction"]


def test_an_update_is_in_the_epilogue_of_its_gradient():
    x, w, v = tensor(64, 256), tensor(256, 512, name="w"), tensor(512, 256, name="v")
    loss = op.sum(op.square(op.nn.relu(x @ w) @ v))
    dw, dv = gradients(loss, [w, v])
    names = kernels([x, w, v], loss, {w: w - 0.1 * dw, v: v - 0.1 * dv})
    assert names.count("contraction") == 5
    assert names[-3:] == ["contraction"] * 3


def test_a_product_does_not_overwrite_its_own_operand():
    w, data = tensor(300, 300, name="w"), np.arange(90_000).reshape(300, 300) % 7
    np.testing.assert_array_equal(written({w: w - w @ w}, data)[0], data - data @ data)


def test_slots_swap_and_transpose_in_place():
    a, b, c = (tensor(70, 70, name=name) for name in "abc")
    data = np.arange(3 * 4900).reshape(3, 70, 70)
    new = written({a: b, b: a, c: op.permute_dims(c)}, *data)
    np.testing.assert_array_equal(new, [data[1], data[0], data[2].T])


def test_an_index_passed_on_in_a_register_differs_from_lane_to_lane():
    x = np.random.default_rng(0).integers(0, 1000, (12, 40))
    found = value(compiled, lambda x: op.gather(x, [op.sum(x, 0) % 12, op.iota(40)]), x)
    np.testing.assert_array_equal(found, x[x.sum(0) % 12, np.arange(40)])


def test_a_reduction_that_nothing_reads_is_not_run():
    x = tensor("n", 4, 3)
    totals = op.prod(x, (1, 2))
    assert kernels([x], op.where(op.any(totals < 0), totals, totals)) == ["reduce"]


def test_rows_of_one_element_may_be_read_through_a_computed_index():
    def body(x, index):
        sines = op.sin(x)
        return op.gather(sines, [index]) + op.sum(sines, 0)

    x = np.linspace(0, 1, 1000, dtype="float32").reshape(1, 1000)
    np.testing.assert_allclose(value(compiled, body, x, 0), 2 * np.sin(x[0]), atol=1e-6)
