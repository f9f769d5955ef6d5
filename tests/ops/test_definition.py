import pytest

import gradsmith as gs


@pytest.mark.parametrize("name", ["add", "nn.relu", "nn", "grad", "random"])
def test_a_users_op_cannot_hide_a_built_in_one(name):
    with pytest.raises(gs.Error, match="built-in"):
        gs.composite(name)(lambda x: x)
