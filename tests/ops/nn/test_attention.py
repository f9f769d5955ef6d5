import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradsmith as gs
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.mode import set_mode
from tests.ops.nn.against_torch import assert_matches_torch, normal, run, variables

nn = gs.op.nn


def inputs(queries=5, keys=7, heads=4, key_heads=2):
    return (
        normal(2, queries, heads, 3),
        normal(2, keys, key_heads, 3),
        normal(2, keys, key_heads, 6),
    )


def sdpa(q, k, v, mask=None, **options):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)
    return out.transpose(1, 2)


@pytest.mark.parametrize("shape", [(7,), (4, 5, 7), (2, 1, 1, 7)])
def test_a_learned_bias_broadcasts(shape):
    assert_matches_torch(
        lambda *args: nn.attention(*args, scale=0.7),
        lambda *args: sdpa(*args, scale=0.7),
        *inputs(),
        normal(*shape),
    )


@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (7, 5)])
@pytest.mark.parametrize("corner", ["TopLeft", "BottomRight"])
def test_causal_masks_at_symbolic_sizes(corner, queries, keys):
    seen = torch.ones(queries, keys).tril(0 if corner == "TopLeft" else keys - queries).bool()
    assert_matches_torch(
        lambda *args: nn.attention(*args, causal_mask=corner),
        lambda *args: sdpa(*args, seen),
        *inputs(queries, keys),
        symbolic=True,
    )


def test_a_wholly_masked_row_gives_zeros():
    seen = normal(5, 7) > 0
    seen[2] = False
    assert_matches_torch(nn.attention, sdpa, *inputs(), seen)
    (out,) = run(nn.attention, *inputs(), seen)
    assert not out[:, 2].any()


def test_second_derivatives():
    def ours(q, k, v, bias):
        out = nn.attention(q, k, v, bias, causal_mask="BottomRight")
        parts = gradients(gs.op.sum(out * out), [q, k, v, bias])
        return sum(gs.op.sum(part * part) for part in parts) * 0.01

    def theirs(q, k, v, bias):
        out = sdpa(q, k, v, bias.masked_fill(torch.ones(7, 5).tril(-2) == 0, -np.inf))
        parts = torch.autograd.grad((out * out).sum(), [q, k, v, bias], create_graph=True)
        return sum((part * part).sum() for part in parts) * 0.01

    assert_matches_torch(ours, theirs, *inputs(7, 5), normal(7, 5))


def test_dropout_masks_probabilities_as_nn_dropout_would():
    key = gs.op.random.fold_in(3, 4)
    ones = np.ones((2, 4, 5, 7))
    (scaled_mask,) = run(lambda x: set_mode(nn.dropout(x, 0.25)[0], True, key), ones)

    def theirs(q, k, v):
        k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1) * torch.tensor(scaled_mask)
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    def ours(*args):
        return set_mode(nn.attention(*args, scale=1, dropout=0.25), True, key)

    assert_matches_torch(ours, theirs, *inputs())


def test_bad_arguments():
    with pytest.raises(gs.Error, match="4 query heads cannot share 3"):
        nn.attention(*variables(inputs(key_heads=3)))
    with pytest.raises(gs.Error, match="must broadcast to"):
        nn.attention(*variables([*inputs(), normal(7, 5)]))
    with pytest.raises(gs.Error, match="TopLeft, BottomRight"):
        nn.attention(*variables(inputs()), causal_mask=True)
