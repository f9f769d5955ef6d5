"""Every row of the op table, with its gradients, gives the same values however it is split."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.distributed.sharding.exchanges import collectives_of
from gradsmith.distributed.sharding.placement import Batch
from gradsmith.distributed.sharding.program import Splits, batch_of, groups_of, shard_routine
from gradsmith.distributed.sharding.weights import split_weights
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Graph, Tuple, rewrite
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.ir.graph import flatten
from gradsmith.ir.routine import Routine
from gradsmith.ops.interpreter import evaluate
from tests.distributed.sharding.lockstep import run_in_lockstep
from tests.ops import cases_nn, cases_numerics, cases_primitives, cases_sorting
from tests.ops.table import concrete

SERIAL = [case for case in cases_numerics.CASES if case.op in (gs.op.fft, gs.op.solve)]
CASES = [*cases_primitives.CASES, *cases_nn.CASES, *cases_sorting.CASES, *SERIAL]
BOUNDS = np.array([0, 4, 4, 7])  # the middle rank has no rows
DATA, MODEL = gs.ParallelConfig(data_parallel=3), gs.ParallelConfig(model_parallel=2)


def sample(case):
    """The op and its gradients as one graph, with sizes of 7, 5, 3 and 9 and arguments."""
    rng, sizes, args = list(case.samples())[1]
    graph = case.module.graph("main")
    if case.wanted:
        params, gradients = case.module.graph("pullback")
        value = rewrite(graph.result, replace=dict(zip(graph.params, params, strict=False)))
        graph = Graph(params, Tuple([value, gradients]))
        for dy in case.cotangents:
            args.append(
                rng.standard_normal(concrete(dy.shape, sizes)).astype(numpy_dtype(dy.dtype))
            )
    graph = Graph(graph.params, Tuple(flatten(graph.result)))
    return (
        graph,
        sizes,
        args,
        evaluate(graph.result, dict(zip(graph.params, args, strict=True)), sizes),
    )


def part_of(routine, splits, config, rank):
    """A rank's graph, whose last results are its checks."""
    graph, checks = (local := shard_routine(routine, splits, config, rank)).graph, local.checks
    return Graph(graph.params, Tuple([*flatten(graph.result), *checks]))


def assert_close(found, expected, case):
    if is_float(expected.dtype.name):
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        gs.testing.assert_allclose(found, expected, 0, 4 * case.precision * float(largest))
    else:
        np.testing.assert_array_equal(found, expected)


def has_rows(case):
    try:
        params = [*case.inputs, *case.rulers, *(case.cotangents if case.wanted else ())]
        return batch_of(params) is case.symbols[0]
    except UnsupportedError:
        return False


@pytest.mark.parametrize("case", list(filter(has_rows, CASES)), ids=str)
def test_split_by_rows(case):
    graph, _, args, expected = sample(case)
    group = groups_of(DATA, 0)[1]
    group.batch = Batch(case.symbols[0].dim, 0, 0, None)

    def own(x, array, rank):
        if (split := group.by_batch(x.shape)) is None:
            return array
        low, high = BOUNDS[rank : rank + 2] * array.shape[split.axis] // 7
        return array.take(range(low, high), split.axis)

    graphs = [part_of(Routine(graph), {}, DATA, rank) for rank in range(3)]
    arguments = [
        [own(x, array, rank) for x, array in zip(graph.params, args, strict=True)]
        + [np.empty((7, BOUNDS[rank], 0), "float32"), BOUNDS]
        for rank in range(3)
    ]
    for rank, results in enumerate(run_in_lockstep(graphs, arguments)):
        for y, found, whole in zip(graph.result.args, results, expected, strict=False):
            assert_close(found, own(y, whole, rank), case)


@pytest.mark.parametrize("case", [c for c in CASES if any(x.ndim for x in c.inputs)], ids=str)
def test_split_along_each_axis(case):
    graph, sizes, args, expected = sample(case)
    params = [
        gs.Var(x.name_hint, gs.TensorType(a.shape, x.dtype))
        for x, a in zip(graph.params, args, strict=True)
    ]
    result = rewrite(
        graph.result, replace=dict(zip(graph.params, params, strict=True)), sizes=sizes, fresh=True
    )
    groups = [groups_of(MODEL, rank)[0] for rank in range(2)]
    for at, param in enumerate(params[: min(len(case.inputs), 2)]):
        for axis in (axis for axis, size in enumerate(param.shape) if size > 1):
            split = groups[0].evenly(axis, param.shape[axis])
            routine = Routine(Graph(params, result), {param: "slot"})
            graphs = [part_of(routine, {"slot": Splits(split)}, MODEL, r) for r in range(2)]
            parts = np.split(args[at], [param.shape[axis] // 2], axis)
            arguments = [[*args[:at], part, *args[at + 1 :]] for part in parts]
            for results in run_in_lockstep(graphs, arguments):
                for found, whole in zip(results, expected, strict=False):
                    assert_close(found, whole, case)


ANNOTATED = """
@R.function
def main(x: R.Tensor(("n", 4)), up: R.Tensor((4, 6)), down: R.Tensor((6, 4))):
    hidden = R.nn.relu(R.matmul(x, R.shard(up, (None, "mp"))))
    return R.matmul(R.shard(hidden, ("dp", "mp")), R.shard(down, ("mp", None)))
"""


def test_annotations_split_weights_and_leave_one_sum():
    graph = gs.parse(ANNOTATED).graph()
    weights = dict.fromkeys(graph.params[1:], ())
    chosen = split_weights(graph.result, weights, {}, groups_of(MODEL, 0)[0])
    assert {str(var): split.axis for var, split in chosen.items()} == {"up": 1, "down": 0}
    reads, splits = {x: str(x) for x in weights}, {str(x): Splits(s) for x, s in chosen.items()}
    local = shard_routine(Routine(graph, reads), splits, gs.ParallelConfig(2, 2), 3).graph
    assert [x.shape for x in local.params[1:3]] == [(4, 3), (3, 4)]
    assert [(c.op.name, c.attrs.over) for c in collectives_of([local.result])] == [
        ("all_reduce", "mp")
    ]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"upp": (None, "mp")}, "did you mean up"),
        ({"up": ("mp",)}, "an entry for each axis of up"),
        ({"up": ("mp", None)}, "a fixed size of at least 5"),
    ],
)
def test_bad_patterns_are_errors(patterns, message):
    graph, (group, _) = gs.parse(ANNOTATED).graph(), groups_of(gs.ParallelConfig(1, 5), 0)
    with pytest.raises(gs.Error, match=message):
        split_weights(graph.result, dict.fromkeys(graph.params[1:], ()), patterns, group)


@pytest.mark.parametrize("shapes", [[(8, 3)], [("n", "n")], [("n",), ("m",)], [("n",), ("n + 1",)]])
def test_arguments_without_clear_rows_are_refused(shapes):
    with pytest.raises(UnsupportedError, match="rows"):
        batch_of([gs.Var("x", gs.TensorType(shape)) for shape in shapes])


def test_a_written_collective_is_refused_without_a_mesh():
    x = gs.Var("x", gs.TensorType((3,)))
    for turn in (0, 1):
        module = gs.IRModule.from_expr(gs.Function([x], gs.op.all_reduce(x, ranks=2, turn=turn)))
        with pytest.raises(UnsupportedError, match="parallel_config"):
            gs.VirtualMachine(gs.compile(module), gs.cpu())["main"](np.ones(3))
