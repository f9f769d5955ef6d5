import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Call, TensorType, Tuple, postorder
from gradsmith.ops.composite import expand
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.patterns.cross_entropy import recognise_cross_entropy, share_forward_passes
from gradsmith.passes.simplify import simplify

op, CLASSES = gs.op, 1031
x = gs.Var("x", TensorType(("n", 5, 7), "float64"))
weight = gs.Var("weight", TensorType((CLASSES, 7), "float64"))
bias = gs.Var("bias", TensorType((CLASSES,), "float64"))
labels = gs.Var("labels", TensorType(("n", 5), "int64"))
class_weights = gs.const(np.linspace(0.5, 2, CLASSES))
logits = op.linear(x, weight, bias)
flat, flat_labels = op.reshape(logits, (-1, CLASSES)), op.reshape(labels, (-1,))


def loss_of(loss, *args):
    return loss.finish(*loss.terms(*args))


def shifted(tensor, start):
    return op.strided_slice(tensor, [1], [start], [start + 4])


CrossEntropy = gs.loss.CrossEntropyLoss
LOSSES = {
    "flattened": loss_of(CrossEntropy(ignore_index=3), flat, flat_labels),
    "weighted": loss_of(CrossEntropy("sum"), flat, flat_labels, class_weights),
    "smoothed": loss_of(CrossEntropy(label_smoothing=0.1, axis=-1), logits, labels),
    "both": loss_of(CrossEntropy(label_smoothing=0.2), flat, flat_labels, class_weights),
    "permuted": loss_of(CrossEntropy(), op.permute_dims(logits, (0, 2, 1)), labels),
    "shifted": loss_of(CrossEntropy(axis=-1), shifted(logits, 0), shifted(labels, 1)),
    "matmul": loss_of(CrossEntropy(axis=-1), x @ op.permute_dims(weight) + bias, labels),
    "masked": loss_of(gs.loss.MaskedCrossEntropyLoss(), flat, flat_labels, flat_labels > 2),
    "squared": op.sum(op.square(op.logsumexp(logits, -1))),
}


def step(loss):
    return Tuple([loss, *gradients(loss, [x, weight, bias])])


def tiled(call):
    return call.op in (op.nn.linear_logsumexp, op.nn.linear_logsumexp_backward)


def holds_logits(root):
    nodes = postorder([expand(root, keep=tiled)])
    shapes = (node.shape for node in nodes if isinstance(node.type, TensorType))
    return any(CLASSES in shape and any(not isinstance(n, int) for n in shape) for shape in shapes)


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_vanish_and_the_values_stay(name):
    plain, fused = step(LOSSES[name]), step(recognise_cross_entropy(LOSSES[name]))
    assert holds_logits(plain)
    assert not holds_logits(fused)
    rng, params = np.random.default_rng(0), [x, weight, bias, labels]
    arrays = [rng.standard_normal(shape) for shape in [(3, 5, 7), (CLASSES, 7), (CLASSES,)]]
    arrays.append(rng.integers(0, 6, (3, 5)))
    expected = gs.testing.interpret(gs.Function(params, plain), *arrays)
    actual = gs.VirtualMachine(gs.compile(gs.Function(params, fused)))["main"](*arrays)
    for each, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-11, atol=1e-12)


def test_logits_that_are_wanted_anyway_are_left_alone():
    both = Tuple([LOSSES["flattened"], op.argmax(logits, -1)])
    assert recognise_cross_entropy(both) is both


@pytest.mark.parametrize(("name", "passes"), [("flattened", 1), ("squared", 2)])
def test_the_forward_pass_is_shared_unless_its_gradient_depends_on_it(name, passes):
    values = share_forward_passes(
        simplify(expand(step(recognise_cross_entropy(LOSSES[name])), tiled))
    )
    assert sum(isinstance(node, Call) and tiled(node) for node in postorder([values])) == passes
