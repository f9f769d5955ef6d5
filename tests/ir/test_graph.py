import numpy as np

import gradsmith as gs
from gradsmith.ir import Call, Graph, Origin, Tuple, apply_graph, located, postorder, rewrite
from gradsmith.ir.graph import flatten, unflatten, users_of
from gradsmith.ops.interpreter import evaluate

x, y = (gs.Var(name, gs.TensorType(("n",))) for name in "xy")


def test_postorder_visits_shared_nodes_once_and_left_to_right():
    shared = x * y
    root = shared + shared
    assert postorder([root]) == [x, y, shared, root]
    assert postorder([root], stop={shared}) == [root]
    assert users_of(postorder([root]))[shared] == [root]


def test_rewrite_shares_what_is_unchanged_and_keeps_origins():
    kept = -x
    with located(Origin(layer="head")):
        root = kept + y

    def rule(node):
        return node.args[0] * node.args[1] if isinstance(node, Call) and node.args[1:] else None

    image = rewrite(root, rule)
    assert (image.op, image.args, image.origin.layer) == (gs.op.multiply, (kept, y), "head")
    assert rewrite(root) is root
    assert rewrite(root, fresh=True).args[0] is not kept
    assert rewrite(root, replace={x: y, y: x}).args[1] is x


def test_a_field_of_a_literal_tuple_is_that_field():
    assert rewrite(Tuple([x, y])[1]) is y


def test_depth_needs_no_recursion():
    root = x
    for _ in range(5000):
        root = -root
    function = gs.Function([y], rewrite(root, replace={x: y}))
    assert len(postorder([function.graph().result])) == 5001


def test_applying_a_graph_binds_its_dimensions():
    mean = Graph((x,), gs.op.sum(x) / x.shape[0])
    assert evaluate(apply_graph(mean, [gs.const([1.0, 2.0, 6.0])])) == np.float32(3)


def test_unflatten_undoes_flatten():
    nested = Tuple([x, [[], y]])
    assert flatten(nested) == [x, y]
    assert gs.structural_equal(unflatten(nested.type, iter([x, y])), nested)
