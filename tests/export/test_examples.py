import re
import sys
from pathlib import Path

import pytest

from tests.export.devices import EMULATED, require, run

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_digits_cnn_learns_on_a_cortex_m_in_256_kb(tmp_path):
    require(*EMULATED["cortex-m4"][0])
    settings = (f"PYTHON={sys.executable}", f"BUILD={tmp_path}")
    output = run("make", "-s", *settings, folder=ROOT / "examples" / "cortex_m")
    assert int(re.findall(r"(\d+) of 360", output)[-1]) >= 0.95 * 360
    assert int(re.search(r"RAM used: (\d+)", output)[1]) <= 256 << 10


def test_the_thread_pool_gives_the_losses_of_the_trainer():
    # The script stops if any loss differs.
    require("cc")
    script = str(ROOT / "benchmarks" / "export_speed.py")
    output = run(sys.executable, script, "mlp", "--threads=3", "--rounds=2", "--seconds=0.01")
    assert output.splitlines()[-1].startswith("| mlp | 3 |")


def test_the_manuals_way_to_a_raspberry_pi_and_back(tmp_path, monkeypatch):
    require(*EMULATED["aarch64-linux-gnu"][0])
    page = (ROOT / "docs" / "exporting.md").read_text(encoding="utf-8")
    there, program, back = re.findall(r"^```(?:python|c)\n(.*?)^```", page, re.S | re.M)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(there, names)
    Path("out/train.c").write_text(program)
    run("aarch64-linux-gnu-gcc", "-static", "train.c", "model.o", "-o", "train", folder="out")
    run("qemu-aarch64", "-cpu", "cortex-a72", "./train", folder="out")
    exec(back, names)
    x = names["torch"].rand(500, 20)
    assert (names["model"](x).argmax(1) == (x[:, 0] > x[:, 1])).float().mean() > 0.9
