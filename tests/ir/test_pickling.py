import copy
import io
import pickle

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Graph, postorder
from gradsmith.ir.module.module import Weight

each_way = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


@each_way
@pytest.mark.parametrize("legalized", [False, True])
def test_a_module_keeps_its_functions_attributes_and_weights(clone, legalized):
    x, w = gs.Var("x", gs.TensorType(("n", 4))), gs.Var("w", gs.TensorType((4, 6)))
    halves = gs.op.split(gs.op.nn.gelu(x @ w), 2, axis=1)
    result = gs.op.reshape(halves[0] * 0.5, ("n * 3",))
    module = gs.IRModule.from_expr(gs.Function([x, w], result).with_attr("note", 1))
    if legalized:
        module = gs.transform.LegalizeOps()(module)
    weight = Weight(np.arange(24, dtype="float32").reshape(4, 6), "frozen", ("tied",))
    module = module.with_attr("param_num", 1).with_weights({"w": weight})
    other = clone(module)
    assert other.script() == module.script()
    assert other["main"].ret_type == result.type
    copied = other.weights["w"]
    assert (copied.role, copied.aliases) == ("frozen", ("tied",))
    assert np.array_equal(copied.array, weight.array)
    assert not np.shares_memory(copied.array, weight.array)


@each_way
def test_a_deep_graph_keeps_what_it_shares(clone):
    x = y = gs.Var("x", gs.TensorType(("n",)))
    for _ in range(3000):
        y = y + x
    unfinished = pickle.Pickler(io.BytesIO())
    unfinished.dump(y)
    graph, reads, middle = clone((Graph((x,), y), {x: "slot"}, y.args[0]))
    order = postorder([graph.result])
    assert len(order) == 3001
    assert order[0] is graph.params[0] is next(iter(reads))
    assert order[-2] is middle
    assert middle.op is y.op


def test_an_op_is_not_pickled_as_another_of_its_name():
    first, _ = (gs.composite("pickled_twice")(lambda x: x + x) for _ in range(2))
    assert copy.deepcopy(first) is first
    with pytest.raises(gs.Error, match="pickled_twice"):
        pickle.dumps(first)
