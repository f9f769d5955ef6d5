import pytest

import gradsmith as gs
from gradsmith.transform import Gradient, Sequential
from tests.ops.running import tensor

x = tensor()
SQUARE = gs.IRModule.from_expr(gs.Function([x], x * x))


def test_passes_apply_in_order():
    passes = [Gradient("main"), Sequential([]), Gradient("main_adjoint")]
    mod = Sequential(passes)(SQUARE)
    assert gs.testing.interpret(mod, "main_adjoint_adjoint", 3) == ((9, (6,)), (6,))


def test_what_is_not_a_pass_is_an_error():
    with pytest.raises(gs.Error, match="list of passes"):
        Sequential(Gradient("main"))
    with pytest.raises(gs.Error, match="is not a pass"):
        Sequential([Gradient])
    with pytest.raises(gs.Error, match="returned None, not a module"):
        Sequential([lambda mod: None])(SQUARE)
