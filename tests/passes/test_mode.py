import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir.nodes import as_expr
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.mode import set_mode
from tests.ops.nn.against_torch import normal, run, variables

nn = gs.op.nn
ONES = np.ones((100, 100), "float32")


def trained(function, *arrays, step=0, symbolic=False):
    def in_training(*params):
        key = gs.op.random.fold_in(7, step)
        return set_mode(as_expr(function(*params)), True, key)

    return run(in_training, *arrays, symbolic=symbolic)


@gs.composite
def noisy_block(x):
    return nn.dropout(x + 1, 0.5)[0]


@gs.composite
def two_noisy_blocks(x):
    return noisy_block(x), noisy_block(x)


def test_dropout_is_the_identity_outside_training():
    for function in (nn.dropout, lambda x: set_mode(nn.dropout(x), False)):
        np.testing.assert_array_equal(run(function, ONES * 3), [ONES * 3, ONES])


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_dropout_drops_its_rate_and_scales_the_rest(rate):
    y, mask = trained(lambda x: nn.dropout(x, rate), ONES)
    assert mask.mean() == pytest.approx(1 - rate, abs=0.02)
    np.testing.assert_allclose(y, mask / (1 - rate) if rate < 1 else 0, rtol=1e-6)


def test_masks_depend_on_the_key_and_the_logical_position_alone():
    _, mask = trained(nn.dropout, ONES)
    np.testing.assert_array_equal(trained(nn.dropout, ONES.ravel(), symbolic=True)[1], mask.ravel())
    assert np.mean(trained(nn.dropout, ONES, step=1)[1] == mask) == pytest.approx(0.5, abs=0.02)


def test_each_dropout_inside_composites_has_its_own_mask():
    first, second = trained(two_noisy_blocks, ONES)
    assert np.mean(first == second) == pytest.approx(0.5, abs=0.02)


def test_the_gradient_uses_the_same_mask():
    def both(x):
        y = set_mode(nn.dropout(x)[0], True, gs.op.random.fold_in(0, 0))
        return y, *gradients(gs.op.sum(y), [x])

    np.testing.assert_array_equal(*run(both, ONES))


def test_noise_is_new_for_each_op_and_key():
    def noise(x):
        return nn.uniform(x.shape), nn.uniform(x.shape)

    draws = np.reshape([*trained(noise, ONES), *trained(noise, ONES, step=1)], (4, -1))
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.04)
    np.testing.assert_allclose(draws.mean(1), 0.5, atol=0.02)


def test_by_mode_keeps_one_side():
    a, b = variables([ONES, ONES])
    assert set_mode(nn.by_mode(a, b), True) is a
    assert set_mode(nn.by_mode(a, b), False) is b


@pytest.mark.parametrize(
    ("declared", "mode", "expected"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_batch_norm_trains_only_if_both_it_and_the_mode_say_so(declared, mode, expected):
    x, stat = variables([normal(4, 3), normal(3)])
    norm = nn.batch_norm(x, stat, stat, stat, stat, 1, training=declared)
    assert set_mode(norm, mode).attrs.training is expected


def test_other_ops_are_left_whole():
    (x,) = variables([ONES])
    y = nn.gelu(nn.layer_norm(x, None, None, -1))
    assert set_mode(y, True) is y


def test_dropout_needs_a_key():
    with pytest.raises(gs.Error, match="needs a random key"):
        set_mode(noisy_block(*variables([ONES])), True)


def test_a_custom_gradient_is_not_lost_silently():
    @gs.composite
    def noisy_with_a_rule(x):
        return noisy_block(x)

    gs.register_gradient(noisy_with_a_rule)(lambda call, grad: [grad])
    with pytest.raises(gs.Error, match="noisy_with_a_rule holds dropout or the like"):
        trained(noisy_with_a_rule, ONES)
