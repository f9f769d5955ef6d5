import subprocess
import sys

import pytest


@pytest.mark.slow
def test_accelerate_takes_the_backend_with_no_import_of_ours():
    script = """
import sys
from accelerate.utils import TorchDynamoPlugin
assert TorchDynamoPlugin(backend="gradsmith").to_kwargs()["backend"] == "gradsmith"
assert "gradsmith" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
