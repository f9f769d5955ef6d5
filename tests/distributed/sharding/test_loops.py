import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.distributed.sharding.exchanges import collectives_of
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.dims import symbols_of
from gradsmith.ir.routine import Routine
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.mode import set_mode
from tests.distributed.sharding.lockstep import run_in_lockstep
from tests.distributed.sharding.test_program import BOUNDS, DATA, part_of
from tests.ops.running import tensor

XS, W = tensor("n", 5, 3, dtype="float64"), tensor(3, 3, dtype="float64", name="w")
STEPS = {
    "rows alone": lambda h, x: op.nn.dropout(op.tanh(h @ W + x), 0.3)[0],
    "a lookup": lambda h, x: op.sin(op.take(W, (op.sum(h, 1) * 0).astype("int64") + 1, 0) * h + x),
    "rows that meet": lambda h, x: op.tanh(h @ W + op.mean(h * x, 0)),
}


@pytest.mark.parametrize("name", STEPS)
def test_data_ranks_take_their_rows_through_a_loop(name):
    xs = op.permute_dims(XS, (1, 0, 2))
    last = op.scan(lambda h, x: (STEPS[name](h, x), None), op.sum(XS, 1), xs)[0]
    loss = op.sum(set_mode(last, True, gs.const(3, "int64")))
    graph = Graph((XS, W), expand_gradients(Tuple([loss, gs.grad(loss, W)])))
    x, w = (np.random.default_rng(0).normal(size=shape) for shape in ((7, 5, 3), (3, 3)))
    expected = evaluate(graph.result, {XS: x, W: w}, dict.fromkeys(symbols_of(XS.shape), 7))

    # The weight has rows that no rank could share out, so it is state.
    routine = Routine(graph, {W: "w"})
    graphs = [part_of(routine, {"w": (None, None)}, DATA, rank) for rank in range(3)]
    arguments = [
        [x[BOUNDS[rank] : BOUNDS[rank + 1]], w, np.empty((7, BOUNDS[rank], 0), "float32"), BOUNDS]
        for rank in range(3)
    ]
    for results in run_in_lockstep(graphs, arguments):
        for found, whole in zip(results, expected, strict=False):
            np.testing.assert_allclose(found, whole, rtol=1e-10)
    gathers = op.all_gather in {call.op for call in collectives_of([graphs[0].result])}
    assert gathers == (name == "rows that meet")
