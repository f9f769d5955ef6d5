import re

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Call, Function
from gradsmith.relax.legalize.legalize_ops import LegalizeOps
from tests.ops.running import both_runners, compiled
from tests.ops.table import leaves
from tests.ops.test_table import CASES
from tests.script.texts import function_of, round_trip

TAKE_BACKWARD = function_of(
    "return R.grad.take_backward(dy, x, indices, axis=1)",
    'dy: R.Tensor(("m", "i")), x: R.Tensor(("m", "n")), indices: R.Tensor(("i",), "int32")',
)
WITHOUT_PLAIN_LOOPS = {"bounded_range", "flatnonzero", "nonzero", "masked_select", "grouped_matmul"}
EXCHANGES = {"all_reduce", "all_gather", "reduce_scatter"}
LOOPS = {"scan", "cond", "while_loop", "nn.ctc_loss"}  # they stay ops, with bodies of ops
ONE_ROW_FOR_EACH_OP = list({case.op: case for case in CASES}.values())


def legalized(function):
    return round_trip(LegalizeOps()(gs.IRModule({"main": function})))


def ops_called(module):
    graphs = (f for f in module.functions.values() if isinstance(f, Function))
    return {value.op.name for f in graphs for _, value in f.bindings if isinstance(value, Call)}


@pytest.mark.parametrize("case", ONE_ROW_FOR_EACH_OP, ids=str)
def test_every_op_becomes_loops_that_print_parse_and_compute_it(case):
    if case.op.name in WITHOUT_PLAIN_LOOPS:
        with pytest.raises(gs.Error, match="has no plain loops"):
            legalized(case.module["main"])
        return
    module = legalized(case.module["main"])
    kept = {case.op.name} & (EXCHANGES | LOOPS)
    assert ops_called(module) - {"call_tir", "run_loops"} == kept
    _, (_, sizes, args), _ = case.samples()
    results = leaves(compiled(module, "main")(*args))
    for actual, desired in zip(results, case.expected(args, sizes), strict=True):
        largest = np.abs(desired[np.isfinite(desired)].astype(float)).max(initial=0)
        gs.testing.assert_allclose(actual, desired, 0, case.precision * largest)


def test_take_backward_is_a_zero_fill_and_a_serial_loop_inside_a_parallel_one():
    text = legalized(TAKE_BACKWARD).script()
    assert "R.call_tir(cls.take_backward, (dy, x, indices))" in text
    assert re.findall(r"(?m)^ {8}( *for .*| *out\[.*)", text) == [
        "for i0, i1 in T.parallel(m, n):",
        "    out[i0 * n + i1] = T.float32(0.0)",
        "for i0 in T.parallel(m):",
        "    for k0 in range(i):",
        "        out[i0 * n + j] = out[i0 * n + j] + output_grad[i * i0 + k0]",
    ]


@both_runners
def test_take_backward_adds_repeats_at_any_size_and_checks_its_indices(runner):
    run, rng = runner(legalized(TAKE_BACKWARD), "main"), np.random.default_rng(0)
    for m, i, n in [(1, 1, 1), (40, 9, 4), (3, 0, 5), (0, 2, 2)]:
        dy, x = rng.integers(0, 9, (m, i)).astype(np.float32), np.ones((m, n), np.float32)
        indices, expected = rng.integers(-n, n, i, np.int32), np.zeros_like(x)
        np.add.at(expected.T, indices, dy.T)
        np.testing.assert_array_equal(run(dy, x, indices), expected)
    with pytest.raises(IndexError, match="index 2147483647 is out of range for size 2"):
        run(np.ones((1, 1), np.float32), np.ones((1, 2), np.float32), np.int32([2**31 - 1]))


@both_runners
def test_a_requirement_on_sizes_is_kept(runner):
    run = runner(legalized(function_of("return R.max(x, 0)", 'x: R.Tensor(("n", 3))')), "main")
    with pytest.raises(gs.Error, match="has no maximum"):
        run(np.ones((0, 3), np.float32))


def test_structure_is_kept_and_equal_calls_share_a_function():
    function = function_of(
        "with R.dataflow(): a = x + y; b = a + y; c = b + 1; R.output(c) | return c, R.shape_of(c)"
    )
    before = gs.IRModule({"main": function, "add": function}, {"param_num": 1})
    after = round_trip(LegalizeOps()(before))
    assert list(after) == ["main", "add", "add1", "add2", "shape_of"]
    assert after.attrs == before.attrs and gs.well_formed(after)
    assert [len(block.bindings) for block in after["main"].blocks] == [3, 1]
    gs.assert_structural_equal(LegalizeOps()(after), after)
    round_trip(after["main"])


def test_loop_functions_have_no_gradient():
    with pytest.raises(gs.Error, match="gradient"):
        gs.transform.Gradient("main")(legalized(function_of("return R.sum(x)")))
