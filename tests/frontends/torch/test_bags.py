import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.capture.twins import descend, same_as_eager
from tests.frontends.torch.agreement import check, run

MODES = ("sum", "mean", "max")
RAGGED = {"input": {0: "count"}, "offsets": {0: "bags"}}


def bag(mode, **options):
    table = nn.EmbeddingBag(5, 3, mode=mode, **options).eval()
    table.weight.data[2] = table.weight.data[3]  # a tie for the maximum
    return table


def ragged(bags, has_last=False):
    """Some bags are empty, at the start, in the middle and at the end."""
    lengths = torch.tensor([0, 3, 0, 1, 6, 0] if bags == 6 else [2] * bags)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return torch.randint(5, (int(offsets[-1]),)), offsets if has_last else offsets[:-1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [None, pytest.param(-1, marks=pytest.mark.slow)])
def test_a_matrix_of_indices(mode, padding):
    model = bag(mode, padding_idx=padding)
    module = check(model, lambda n: (torch.randint(5, (n, n + 1)),), (1, 5), {"input": {1: "n"}})
    assert ("scatter" in module.script()) == (mode == "max")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("has_last", [False, True])
def test_offsets(mode, has_last):
    model = bag(mode, padding_idx=1 if has_last else None, include_last_offset=has_last)
    check(model, lambda n: ragged(n, has_last), (1, 6), RAGGED)


@pytest.mark.slow
@pytest.mark.parametrize("is_ragged", [False, True])
def test_weights_that_learn_under_jit(is_ragged):
    def script(jit):
        model, weights = bag("sum", padding_idx=0), torch.randn(5, requires_grad=True)
        optimizer = torch.optim.SGD([model.weight, weights], 0.1)

        @jit
        def step(x, offsets=None):
            return descend(optimizer, model(x, offsets, weights[x]).sin().sum())

        for n in (6, 3):
            batch = ragged(n) if is_ragged else [torch.randint(5, (n, 4))]
            yield step(*(x.int() for x in batch)), model, weights

    same_as_eager(script)


@pytest.mark.slow
def test_bad_offsets():
    module = gs.from_torch(bag("sum"), ragged(2), RAGGED)
    for offsets, words in [([1, 2], "first bag"), ([0, 3, 2], "length -1"), ([0, 9], "offset 9")]:
        with pytest.raises(IndexError, match=words):
            run(module, torch.zeros(4, dtype=torch.int64), torch.tensor(offsets))
