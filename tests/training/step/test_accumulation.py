import numpy as np
import pytest

import gradsmith as gs
from gradsmith.training.files.migration import migrated
from gradsmith.training.step.routines import COUNT, PENDING, SUMS
from tests.training.models import mlp


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda p, t: gs.op.mean(p * t), (2, 8, 24)),
        (lambda p, t: gs.op.sum(p * t), (2, 0, 6)),
        (lambda p, t: gs.op.sqrt(gs.op.mean(p * t)), (0, 0, 0)),
    ],
)
def test_calls_stored_as_a_mean_over_rows_are_converted(loss, expected):
    """Two calls of four rows, each with gradients of 3."""
    entries = gs.Trainer.create(mlp(), loss, gs.optimizer.SGD(1), accumulate=3)._engine.entries
    stored = {
        PENDING: np.array(2),
        COUNT: np.array(8.0),
        SUMS + "a.bias": np.full(6, 24, "float32"),
    }
    arrays = migrated(stored, entries, "run.safetensors")
    assert (arrays[PENDING], arrays[COUNT], arrays[SUMS + "a.bias"][0]) == expected
