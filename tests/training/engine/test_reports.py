import json

import pytest

import gradsmith as gs
from tests.training.models import assert_close, classifier, data, everything


@pytest.fixture(scope="module")
def trainer():
    return classifier(gs.optimizer.Adam(0.01))


def test_reports_change_nothing(trainer, tmp_path):
    before = everything(trainer)
    report = trainer.profile_adjoint(*data(64))
    assert report.seconds > 0
    assert "GFLOP/s" in str(report)
    assert "a" in {layer for row in report.rows() for layer in row["layers"]}
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events) == pytest.approx(report.seconds * 1e6)
    stages = trainer.dump(tmp_path / "stages")
    assert [x.read_text() for x in sorted((tmp_path / "stages").iterdir())] == list(stages.values())
    assert_close(everything(trainer), before)


def test_the_summary_counts_weights_and_memory(trainer):
    small, large = trainer.summary(), trainer.summary(n=4096)
    assert small.memory["parameters"] == 4 * (24 + 6 + 18)
    assert large.memory["activations and scratch"] > small.memory["activations and scratch"]
    assert "n = 4096" in str(large)
    with pytest.raises(gs.Error, match="no dimension batch"):
        trainer.summary(batch=2)
