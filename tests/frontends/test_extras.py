import subprocess
import sys

PROGRAM = """
import sys
sys.modules["torch"] = sys.modules["onnx"] = None
from gradsmith import *  # naming an importer needs no extra

for call in (from_torch, from_onnx, lambda path: save_onnx(path, {}, path)):
    try:
        call("model")
    except Error as error:
        print(error.hint)
"""


def test_a_missing_extra_is_named():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    hints = [f'pip install "gradsmith[{extra}]"' for extra in ("torch", "onnx", "onnx")]
    assert done.stdout.splitlines() == hints, done.stderr
