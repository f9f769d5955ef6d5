import re
import runpy
from pathlib import Path

import numpy as np

import gradsmith as gs

PAGE = Path(__file__).parents[2] / "docs" / "script.md"


def test_the_examples_run(tmp_path):
    program = tmp_path / "examples.py"
    program.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())))
    names = runpy.run_path(str(program))
    assert len(names["deep"]["backbone"].params) == 13
    assert gs.testing.interpret(names["Rows"], "main", np.ones((2, 3))).tolist() == [3, 3]
