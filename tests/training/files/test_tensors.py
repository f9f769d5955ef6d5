import subprocess
import sys

import numpy as np

from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.training.files.tensors import write_tensors


def test_a_new_process_reads_bfloat16(tmp_path):
    write_tensors(tmp_path / "w.safetensors", {"w": np.array([1.5], numpy_dtype("bfloat16"))})
    check = (
        "from gradsmith.training.files.tensors import read_tensors;"
        "assert float(read_tensors('w.safetensors')[0]['w'][0]) == 1.5"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)
