import subprocess
import sys

import pytest

from tests.distributed.test_meshes import MPIEXEC, ROOT


@pytest.mark.slow
def test_ranks_select_as_one_process_does():
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.distributed.selections"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("is done") == 2
