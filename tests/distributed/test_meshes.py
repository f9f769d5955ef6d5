"""Jobs under mpiexec, against the single process. Each mesh is launched once."""

import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from gradsmith.training.files.modules import save_module
from tests.distributed.jobs import Rank, masked_batches
from tests.distributed.models import MODELS, backbone

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
TRAINED = {
    (2, 1): ["mlp", "cnn", "gpt", "rolled", "head"],
    (1, 2): ["mlp", "cnn", "gpt", "head"],
    (2, 2): ["mlp", "cnn", "tied"],
    (1, 3): ["mlp", "cnn", "tied"],
}
MORE = {
    (2, 1): ["losses", "faults", "skipping", "masters", "own_loss", "noise", "collectives:mlp"],
    (1, 2): ["losses", "faults", "collectives:tied", "collectives:mlp"],
    (2, 2): ["losses", "faults", "fit"],
    (1, 3): ["losses"],
    (4, 1): ["fit:2x2"],
}


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.on, self.alone = cache(self._on), cache(self._alone)

    def launch(self, mesh, *jobs):
        command = [MPIEXEC, "-n", np.prod(mesh), sys.executable, "-m", "tests.distributed.jobs"]
        return subprocess.run(
            [str(word) for word in (*command, self.folder, *mesh, *jobs)],
            cwd=ROOT, capture_output=True, text=True, timeout=400,
            env=os.environ | {"MPIEXEC_TIMEOUT": "360"},
        )  # fmt: skip

    def _on(self, mesh):
        """Each rank's results by job, and what the ranks wrote to standard error."""
        done = self.launch(mesh, *(f"train:{name}" for name in TRAINED.get(mesh, ())), *MORE[mesh])
        assert done.returncode == 0, done.stderr
        paths = (self.folder / f"rank{rank}.pickle" for rank in range(np.prod(mesh)))
        return [pickle.loads(path.read_bytes()) for path in paths], done.stderr

    def _alone(self, job, *args):
        return getattr(Rank(self.folder), job)(*args)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    for name in MODELS:
        save_module(backbone(name), folder / f"{name}.py")
    return Jobs(folder)


def assert_same(found, expected, tolerance=1e-8):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)


@pytest.mark.parametrize(("mesh", "name"), [(m, n) for m in TRAINED for n in TRAINED[m]], ids=str)
def test_ten_steps_match_the_single_process(jobs, mesh, name):
    expected, tolerance = jobs.alone("train", name), 1e-4 if name == "head" else 1e-8
    for results in jobs.on(mesh)[0]:
        found = results[f"train:{name}"]
        np.testing.assert_allclose(found["losses"], expected["losses"], tolerance)
        assert_same(found["weights"], expected["weights"], tolerance)


@pytest.mark.parametrize("mesh", list(TRAINED), ids=str)
def test_every_loss_matches_the_single_process(jobs, mesh):
    for results in jobs.on(mesh)[0]:
        for name, expected in jobs.alone("losses").items():
            np.testing.assert_allclose(results["losses"][name], expected, 1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("mesh", "kind", "share"),
    [((1, 2), "parameters", 0.5), ((1, 2), "optimizer", 0.5), ((2, 1), "optimizer", 0.5)],
)
def test_a_rank_keeps_its_share_of_a_head(jobs, mesh, kind, share):
    whole = jobs.alone("train", "head")["memory"][kind]
    unsplit_bias = 1031 * 4 if mesh == (2, 1) else 0  # half of its two slots
    for results in jobs.on(mesh)[0]:
        assert results["train:head"]["memory"][kind] - unsplit_bias == pytest.approx(
            whole * share, 0.02
        )


def test_large_gradients_are_scattered_and_small_ones_share_a_bucket(jobs):
    lines = jobs.on((2, 1))[0][0]["collectives:mlp"]
    kinds = [line.split(" = R.")[1].split("(")[0] for line in lines]
    # The count, the bucket and the vote; and both ways for the one large matrix.
    assert sorted(kinds) == ["all_gather", *["all_reduce"] * 3, "reduce_scatter"]


def test_annotated_layers_exchange_only_activations(jobs):
    lines = jobs.on((1, 2))[0][0]["collectives:tied"]
    # The embedding, the two halves of the block each way, the head's input, the loss and the vote.
    assert len(lines) == 8 and all("R.all_reduce(" in line for line in lines)
    assert sum("R.Tensor((batch * 15,)" in line for line in lines) == 1  # 3 numbers for each token


def test_a_narrow_smoothed_head_needs_one_exchange_too(jobs):
    lines = jobs.on((1, 2))[0][0]["collectives:mlp"]
    # The loss, the gradient of the head's input, the gradients' norm and the vote.
    assert len(lines) == 4


@pytest.mark.parametrize("mesh", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_a_fault_on_one_rank_raises_on_all_and_changes_nothing(jobs, mesh):
    expected = {
        "label": ("OutOfRangeError", "label 11 is out of range for size 11"),
        "nan": ("NonFiniteError", "the loss is nan"),
        "shape": ("ShapeError", "69"),
        "count": ("InvalidTypeError", "expected 1 input"),
        "call": ("InvalidValueError", "every rank must make the same calls"),
        "shards": ("InvalidValueError", "have different data"),
        "loaders": ("InvalidValueError", "no DistributedSampler"),
        "empty": ("ShapeError", "empty batch"),
        "path": ("FileError", "such"),
        "mesh": ("InvalidValueError", f"needs 5 ranks, but this job has {np.prod(mesh)}"),
    }
    if mesh[1] > 1:
        expected["label"] = expected["nan"] = "InvalidValueError", "need the same rows"
    for results in jobs.on(mesh)[0]:
        faults = results["faults"]
        for name, (kind, words) in expected.items():
            assert faults["errors"][name][0] == kind and words in faults["errors"][name][1], name
        assert faults["unchanged"]
        assert faults["next"] == pytest.approx(jobs.alone("train", "mlp")["losses"][0])


def test_an_update_that_one_rank_skips_raises_on_all(jobs):
    gradient = 1 / 8192  # small enough for Adam's eps to show
    for results in jobs.on((2, 1))[0]:
        (kind, message), ends = results["skipping"]
        assert kind == "SkippedUpdateError" and "elements of w would" in message
        assert ends == pytest.approx([1 + 0.25 * gradient / (gradient + 1e-8), 0])


def test_small_updates_add_up_in_a_master_that_ranks_divide(jobs):
    moved = np.float16([0.75 - 1e-3, 1 - 1e-3]).tolist()  # Adam's ten steps of 1e-4
    for results in jobs.on((2, 1))[0]:
        assert results["masters"] == {"w": moved, "view": moved[:1], "unused": [1]}


def test_a_models_own_masked_loss_is_that_of_the_whole_batch(jobs):
    def loss_and_gradient(w, x, t, mask):
        errors = (x @ w - t) * mask
        return errors @ errors / mask.sum(), 2 * errors @ x / mask.sum()

    w, losses = np.ones(3), []
    for arrays in masked_batches():
        loss, gradient = loss_and_gradient(w, *arrays)
        w, losses = w - 0.1 * gradient, [*losses, loss]
    expected = {"losses": losses, "w": w, "score": loss_and_gradient(w, *masked_batches()[0])[0]}
    for found in (jobs.alone("own_loss"), *(each["own_loss"] for each in jobs.on((2, 1))[0])):
        assert_same(found, expected, 1e-5)


def test_ranks_predict_with_the_fresh_noise_of_the_single_process(jobs):
    found = np.concatenate([results["noise"] for results in jobs.on((2, 1))[0]], axis=1)
    np.testing.assert_array_equal(found, jobs.alone("noise"))
    assert len(np.unique(found)) == found.size


def test_fit_divides_the_data_and_only_rank_0_shows_progress(jobs):
    ranks, shown = jobs.on((2, 2))
    for results in ranks:
        for part in ("history", "weights"):
            assert_same(results["fit"][part], jobs.alone("fit")[part])
    assert shown.count("epoch 2/2") == 1


def test_a_checkpoint_resumes_on_other_meshes(jobs):
    jobs.on((2, 2)), jobs.alone("fit")
    expected = jobs.alone("fit", "1x1")["weights"]
    assert_same(jobs.alone("fit", "2x2")["weights"], expected)
    assert_same(jobs.on((4, 1))[0][3]["fit:2x2"]["weights"], expected)


@pytest.mark.parametrize("how", ["killed", "exited"])
def test_a_lost_rank_ends_the_job_and_the_checkpoint_resumes(jobs, how):
    done = jobs.launch((2, 1), f"vanish:{how}")
    assert done.returncode and "TIMED OUT" not in done.stdout + done.stderr
    assert (
        "rank 1 has left the job" if how == "exited" else "signal 9"
    ) in done.stdout + done.stderr
    trainer = Rank(jobs.folder).trainer("mlp")
    trainer.load(jobs.folder / f"{how}.safetensors")
    assert trainer.steps == 1
