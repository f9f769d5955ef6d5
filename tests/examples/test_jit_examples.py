import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=[[], ["--eager"]], ids=["compiled", "eager"])
def output_of(request, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, *request.param])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        assert re.search(r"^time: [\d.]+ s$", output, re.MULTILINE)
        return output

    return run


@pytest.mark.slow
def test_cartpole_is_solved(output_of):
    assert int(re.search(r"mean score is (\d+)", output_of("cartpole.py"))[1]) >= 475


@pytest.mark.slow
def test_the_oscillator_is_solved_and_plotted(output_of, tmp_path):
    output = output_of("oscillator.py", str(picture := tmp_path / "u.png"))
    assert float(re.search(r"largest error: ([\d.]+)", output)[1]) < 0.02
    assert picture.read_bytes().startswith(b"\x89PNG")
