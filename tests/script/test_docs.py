import numpy as np

import gradsmith as gs
from tests.manual import ROOT, run


def test_the_examples_build_what_the_page_says():
    names = run(ROOT / "docs" / "script.md")
    assert len(names["deep"]["backbone"].params) == 13
    assert gs.testing.interpret(names["Rows"], "main", np.ones((2, 3))).tolist() == [3, 3]
