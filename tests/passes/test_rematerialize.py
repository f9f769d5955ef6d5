from itertools import pairwise

import numpy as np

from gradsmith import op
from gradsmith.ir import Call, Graph, Tuple, postorder
from gradsmith.ir.routine import Routine
from gradsmith.ops.composite import expand
from gradsmith.ops.interpreter import evaluate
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


def test_checks_are_never_repeated():
    x, root, layers = chain(20, lambda h: op.tanh(op.tanh(op.tanh(op.check_finite(h)))))
    forward = postorder(root.args[:1])
    ladder = choices(routine_of(x, root), set(layers), int)
    dropped = {forward[n].op for each in ladder for n in each.dropped}
    assert dropped == {op.tanh}
