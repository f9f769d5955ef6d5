import pytest

import gradsmith as gs

COUNTER = """
@I.ir_module
class Module:
    I.module_attrs({"param_num": 0, "state_num": 1})

    @R.function
    def backbone(x: R.Tensor(("n",)), calls: R.Tensor(())):
        return x, calls + 1
"""


def test_only_printed_text_without_a_version_is_of_version_1():
    written = gs.parse(COUNTER)
    printed = written.script()
    assert written.attrs == gs.parse(printed).attrs == {"param_num": 0, "state_num": 1}
    old = printed.replace("(version=2)", "  # with a comment")
    assert gs.parse(old).attrs["predict_updates_states"] is False


def test_a_later_version_is_refused():
    with pytest.raises(gs.Error, match="needs a newer gradsmith"):
        gs.parse(COUNTER.replace("ir_module", "ir_module(version=3)"))
