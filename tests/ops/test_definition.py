import numpy as np
import pytest

import gradsmith as gs


@pytest.mark.parametrize("name", ["add", "nn.relu", "nn", "grad", "random"])
def test_a_users_op_cannot_hide_a_built_in_one(name):
    with pytest.raises(gs.Error, match="built-in"):
        gs.composite(name)(lambda x: x)


def test_a_repeated_call_has_its_own_operands_and_attributes():
    a, b = (gs.Var(name, gs.TensorType((2, 2), "float32")) for name in "ab")
    for x, y in ((a, a), (a, b), (b, a)):
        assert gs.op.subtract(x, y).args == gs.op.subtract(x2=y, x1=x).args == (x, y)
    zeros = [gs.op.multiply(a, zero).args[1] for zero in (0.0, -0.0, 0.0)]
    assert [bool(np.signbit(each.data)) for each in zeros] == [False, True, False]
    assert zeros[0] is not zeros[2]
    assert [gs.op.permute_dims(a, axes).attrs.axes for axes in ((0, 1), [1, 0])] == [(0, 1), (1, 0)]
    with pytest.raises(gs.Error):
        gs.op.permute_dims(a, (0.0, 1.5))
