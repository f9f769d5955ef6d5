import subprocess
import sys
from importlib.util import find_spec

import pytest

PROGRAM = """
import sys, torch, gradsmith as gs

def jitted(dtype):
    return gs.jit(lambda x: x + torch.empty_like(x).exponential_())(torch.ones(50, dtype=dtype))

torch.manual_seed(0)
jitted(torch.float32)
assert "ml_dtypes" not in sys.modules
y = jitted(torch.bfloat16)
assert y.dtype == torch.bfloat16 and y.min() >= 1 and 1.5 < y.float().mean() < 2.5, y
"""


def test_numpy_knows_bfloat16_once_a_type_has_it():
    check = "import numpy, gradsmith; numpy.ones(2, gradsmith.TensorType((), 'bfloat16').dtype)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_slow_library_for_bfloat16_is_loaded_only_for_it():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
