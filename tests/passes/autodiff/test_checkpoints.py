import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, postorder
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.running import tensor

start, end = op.grad.start_checkpoint, op.grad.end_checkpoint


def tags(roots):
    nodes = postorder(roots)
    return [
        node.attrs.tag for node in nodes if isinstance(node, Call) and node.op is op.grad.recompute
    ]


def test_the_backward_pass_reads_no_value_from_inside_a_region():
    x, w = tensor(3), tensor(3, name="w")
    inner = op.tanh(start(x) * w)
    kept = end(op.exp(inner))
    found = gradients(op.sum(kept * kept), [x, w])
    read = postorder(found, stop={kept})
    assert inner not in read
    assert any(kept in node.args for node in read)
    assert len([node for node in read if isinstance(node, Call) and node.op is op.tanh]) == 1
    gs.testing.check_grad(gs.Function([x, w], op.sum(kept * kept)))


def test_each_region_has_a_tag_of_its_own():
    x, y = tensor(3), tensor(3, name="y")
    first = end(op.sin(start(x)) * op.sin(start(y)))
    second = end(op.sin(start(first)))
    found = tags(gradients(op.sum(second), [x, y]))
    assert sorted(found.count(tag) for tag in set(found)) == [1, 2]


def test_regions_with_tuples_and_without_an_end():
    x = tensor(4, dtype="float64")
    a, b = op.split(op.exp(start(x)), 2)
    gs.testing.check_grad(gs.Function([x], op.sigmoid(a) * end(b * b)))


def test_an_end_alone_recomputes_nothing():
    x = tensor(3)
    assert tags(gradients(op.sum(op.exp(end(op.exp(x)))), [x])) == []
