import numpy as np
import pytest

import gradsmith as gs
from tests.ops.nn.against_torch import normal, run, variables, with_gradients

nn = gs.op.nn


@pytest.mark.parametrize("op", [nn.cross_entropy, nn.cross_entropy_with_logits])
@pytest.mark.parametrize("shapes", [((2, 3), (2, 4)), ((3,), (3,)), ((2, 3), (1, 3))])
def test_dense_targets_need_one_rank_2_shape(op, shapes):
    with pytest.raises(gs.Error) as caught:
        op(*variables([normal(*shape) for shape in shapes]))
    assert f"{shapes[0]} and {shapes[1]}" in str(caught.value)


def test_an_impossible_class_that_is_not_asked_for_costs_nothing():
    value, *slopes = run(with_gradients(nn.cross_entropy), [[0.0, 0.5]], [[0.0, 1.0]])
    assert value == pytest.approx(np.log(2))
    assert np.isfinite(slopes).all()


def test_labels_must_be_integers_of_the_right_shape():
    with pytest.raises(TypeError, match="labels must be integers"):
        nn.nll_loss(*variables([normal(2, 3), normal(2)]))
    with pytest.raises(ValueError, match=r"needs labels of shape \(2, 4\), not \(2, 3\)"):
        nn.nll_loss(*variables([normal(2, 3, 4), np.zeros((2, 3), "int64")]))


def test_narrow_labels_are_not_confused_with_the_ignored_one():
    x = normal(1, 200)
    (value,) = run(nn.nll_loss, x, np.array([156], "uint8"))  # -100 in eight bits
    assert value == -x[0, 156]
