from itertools import pairwise

import numpy as np

from gradsmith import op
from gradsmith.ir import Call, Graph, Tuple, const, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ir.routine import Routine
from gradsmith.ops.composite import expand
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.nn.attention import attention_forward
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.rematerialize import choices, rematerialize
from gradsmith.passes.simplify import simplify
from tests.ops.running import tensor


def chain(depth, layer=op.tanh):
    """A loss with its gradient, and the layers' outputs, which the gradient reads."""
    h = x = tensor(100)
    for _ in range(depth):
        h = layer(h)
    loss = op.sum(h)
    root = simplify(expand(Tuple([loss, *gradients(loss, [x])])))
    return x, root, [node for node in postorder(root.args[:1]) if isinstance(node, Call)][:-1]


def routine_of(x, root):
    return Routine(Graph((x,), root), forward=root.args[:1])


def test_the_backward_pass_reads_copies_built_from_what_is_kept():
    x, root, layers = chain(4)
    forward = postorder(root.args[:1])
    dropped = [forward.index(each) for each in layers[1:3]]
    lean = rematerialize(routine_of(x, root), dropped, set(layers)).graph.result
    assert lean.args[0] is root.args[0]
    read = {arg for node in postorder([lean.args[1]], stop=forward) for arg in node.args}
    assert read & set(layers) == {layers[0], layers[3]}
    values = {x: np.linspace(-1, 1, 100, dtype="float32")}
    np.testing.assert_array_equal(evaluate(lean.args[1], values), evaluate(root.args[1], values))


def test_a_chain_needs_about_twice_the_root_of_its_length():
    x, root, layers = chain(100)
    ladder = choices(routine_of(x, root), set(layers), int)
    assert ladder[0] == (100 * 400, 0, ())
    assert all(a.nbytes > b.nbytes and a.flops < b.flops for a, b in pairwise(ladder))
    assert ladder[-1].nbytes <= 22 * 400


def test_products_with_short_sums_go_before_those_with_long_ones():
    def layer(h):  # the last product is as large as the first, for a sixteenth of the work
        wide = op.sin(h @ const(np.ones((64, 64), "float32")))
        return op.sin(op.sin(wide @ const(np.ones((64, 4), "f4"))) @ const(np.ones((4, 64), "f4")))

    h = x = tensor(8, 64)
    for _ in range(6):
        h = layer(h)
    root = simplify(expand(Tuple([op.sum(h), *gradients(op.sum(h), [x])])))
    forward = postorder(root.args[:1])
    products = [node for node in forward if is_call(node, op.contract)]
    ladder = choices(routine_of(x, root), {*products, root.args[0]}, int)
    short = {forward.index(each) for each in products[2::3]}
    assert short in [set(each.dropped) for each in ladder]


def test_a_field_that_nothing_reads_takes_no_room():
    x = tensor(1, 8, 1, 64)
    _, statistics = attention_forward(x, x, x, None, None, 1.0, None, 0.0)
    loss = op.sum(statistics)
    routine = routine_of(x, Tuple([loss, statistics * loss]))
    assert choices(routine, {statistics.args[0]}, int)[0].nbytes == 8 * 2 * 4


def test_checks_are_never_repeated():
    x, root, layers = chain(20, lambda h: op.tanh(op.tanh(op.tanh(op.check_finite(h)))))
    forward = postorder(root.args[:1])
    ladder = choices(routine_of(x, root), set(layers), int)
    dropped = {forward[n].op for each in ladder for n in each.dropped}
    assert dropped == {op.tanh}
