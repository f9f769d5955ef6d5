import pytest
import torch
from torch import nn

import gradsmith as gs
from tests.capture.twins import descend, same_as_eager


def step_of(table, layer, arrange):
    optimizer = torch.optim.SGD([*table.parameters(), *layer.parameters()], 0.5)
    return lambda ids: descend(optimizer, layer(arrange(table(ids))).tanh().cumsum(0).mean())


@pytest.mark.parametrize(
    ("padding", "arrange", "is_projected"),
    [
        (None, lambda x: x, True),
        (2, lambda x: x.transpose(0, 1), True),
        (None, lambda x: x.transpose(1, 2), False),
    ],
)
def test_a_layer_on_a_small_table_trains_as_in_pytorch(padding, arrange, is_projected):
    steps = []

    def script(jit):
        table, layer = nn.Embedding(7, 6, padding), nn.Linear(6, 5)
        table.weight.data[6] = torch.nan  # never looked up
        table.weight.data[2] = 1
        steps.append(jit(step_of(table, layer, arrange)))
        for rows in (9, 2):
            yield steps[-1](torch.randint(6, (rows, 6))), table.weight[:6], layer

    same_as_eager(script)
    assert ("R.Tensor((7, 5)" in steps[-1].dump()["patterns"]) == is_projected


def test_an_index_out_of_range_is_still_refused():
    step = gs.jit(step_of(nn.Embedding(7, 6), nn.Linear(6, 5), lambda x: x))
    with pytest.raises(IndexError, match="embedding index"):
        step(torch.full((9, 6), 7))
