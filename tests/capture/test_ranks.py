import subprocess
import sys

import pytest
import torch

import gradsmith as gs
from tests.distributed.test_meshes import MPIEXEC, ROOT


@pytest.mark.slow
def test_data_ranks_give_the_results_of_one_process():
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.capture.ranks"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("is done") == 2


def test_one_rank_needs_no_job_and_weights_are_not_split():
    assert gs.jit(torch.sum, parallel_config=gs.ParallelConfig())(torch.ones(3)) == 3
    with pytest.raises(gs.Error, match="only data_parallel"):
        gs.jit(torch.sum, parallel_config=gs.ParallelConfig(1, 2))
