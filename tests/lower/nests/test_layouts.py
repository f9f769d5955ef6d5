import pytest
import torch
from torch import nn

import gradsmith as gs
from gradsmith.ir import Graph
from gradsmith.ir.routine import Routine
from gradsmith.lower.nests import stages
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from tests.capture.twins import descend, same_as_eager


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_weights_in_pytorchs_layout_are_read_from_a_copy(stride, monkeypatch):
    copied, original = [], stages.transposed_loads
    monkeypatch.setattr(stages, "transposed_loads", lambda *a: copied.append(a) or original(*a))

    def script(jit):
        model = nn.Sequential(nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, stride, 1, groups=32))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = jit(lambda x: descend(optimizer, model(x).square().mean()))
        for _ in range(2):
            yield step(torch.randn(3, 9, 9, 16).permute(0, 3, 1, 2))
        yield model

    same_as_eager(script)
    assert copied


def test_a_product_lies_as_the_result_that_it_is_mapped_to():
    x, y = (gs.Var(name, gs.TensorType((40, n))) for name, n in (("x", 24), ("y", 32)))
    result = gs.op.permute_dims(gs.op.contract(x, y, "ka,kb->ab") * 2)
    program = Program(Routine(Graph((x, y), result)))
    a, b = torch.randn(40, 24), torch.randn(40, 32)
    found = program(Memory(), a.numpy(), b.numpy())
    assert len(program.profile(Memory(), a.numpy(), b.numpy())) == 1
    torch.testing.assert_close(torch.tensor(found), 2 * b.T @ a, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shift", [1, 3])
def test_a_small_transposed_matrix_may_be_read_at_shifted_columns(shift):
    x, w = gs.Var("x", gs.TensorType((40, 6, 6))), gs.Var("w", gs.TensorType((6, 6)))
    columns = gs.op.broadcast_to(gs.op.permute_dims(w), x.shape)
    left, right = (gs.op.strided_slice(columns, [2], [i], [j]) for i, j in ((0, shift), (shift, 6)))
    rolled = gs.op.concat([right, left], 2)
    a, b = torch.randn(40, 6, 6), torch.randn(6, 6)
    found = Program(Routine(Graph((x, w), x + rolled)))(Memory(), a.numpy(), b.numpy())
    torch.testing.assert_close(torch.tensor(found), a + b.T.roll(-shift, 1), rtol=0, atol=0)
