import runpy
from pathlib import Path

import mpmath

from gradsmith.codegen.math import coefficients


def test_the_tool_reproduces_the_coefficients():
    with mpmath.workdps(15):  # the tool sets its own precision, which must not outlast it
        tool = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "fit_polynomials.py"))
        assert tool["source"]() == Path(coefficients.__file__).read_text()
