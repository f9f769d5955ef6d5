import numpy as np
import pytest
from scipy import special

from gradsmith import op
from gradsmith.ir import const
from gradsmith.ops.interpreter import evaluate
from gradsmith.passes.mode import set_mode
from gradsmith.passes.patterns.final_activation import before_sigmoid, before_softmax

DATA = np.random.default_rng(0).normal(size=(2, 3, 3)).astype("float32") * 4
X = const(DATA)
# What may follow the activation, and where it leaves the last axis.
TAILS = {
    "nothing": (lambda y: y, 2),
    "transpose": (lambda y: op.permute_dims(y, (0, 2, 1)), 1),
    "reshape and cast": (lambda y: op.reshape(y, (6, 3)).astype("float64"), 1),
    "last step": (lambda y: op.take(y, const(2), 1), 1),
    "unit axis": (lambda y: op.expand_dims(y, 3), 2),
    "joined": (lambda y: op.concat([y, op.split(y, 2)[0]]), 2),
}


@pytest.mark.parametrize("name", TAILS)
def test_logits_are_found_behind_views(name):
    tail, axis = TAILS[name]
    for found in before_softmax(tail(op.nn.softmax(X)), axis), before_sigmoid(tail(op.sigmoid(X))):
        np.testing.assert_array_equal(evaluate(found), evaluate(tail(X)))


def test_spelled_activations_are_found():
    powers = op.exp(X)
    assert before_softmax(powers / op.sum(powers, 1, True), 1) is X
    np.testing.assert_array_equal(evaluate(before_sigmoid(1 / (1 + op.exp(-X)))), DATA)


def test_an_activation_in_one_mode_is_found():
    assert set_mode(before_softmax(op.nn.by_mode(X * 2, op.nn.softmax(X)), 2), False) is X


@pytest.mark.parametrize(
    "y",
    [
        op.nn.softmax(X, 1),
        op.permute_dims(op.nn.softmax(X), (0, 2, 1)),
        op.reshape(op.nn.softmax(X), (3, 3, 2)),
        op.split(op.nn.softmax(X), [2], 2)[0],
        op.nn.softmax(X) * 2,
        op.sigmoid(X),
    ],
)
def test_what_is_no_softmax_over_the_classes_stays(y):
    assert before_softmax(y, 2) is y


def test_a_log_softmax_gives_the_same_probabilities():
    found = evaluate(before_softmax(op.nn.log_softmax(X), 2))
    np.testing.assert_allclose(special.softmax(found, 2), special.softmax(DATA, 2), 1e-5)
