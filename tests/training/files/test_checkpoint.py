import hashlib
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gradsmith as gs
from gradsmith.ir.dtypes import numpy_dtype
from tests.training.models import (
    assert_close,
    backbone,
    classifier,
    data,
    everything,
    mlp,
    noisy_trainer,
    var,
)

ROOT = Path(__file__).parents[3]
VERSION_1 = ROOT / "tests/data/checkpoint_v1.safetensors"


def python(code, *args):
    command = [sys.executable, "-c", f"from tests.training.files.test_checkpoint import *\n{code}"]
    return subprocess.Popen([*command, *map(str, args)], cwd=ROOT, stdout=subprocess.PIPE)


def fit(trainer, **options):
    return trainer.fit(*data(38), epochs=3, batch_size=4, progress=False, **options)


def in_the_middle(event):
    return (event.epoch, event.batch) == (2, 5)


def test_a_run_resumed_in_a_new_process_is_bit_identical(tmp_path):
    trainer, start, resumed = noisy_trainer(), tmp_path / "start", tmp_path / "resumed"
    trainer.save(start)
    fit(trainer, checkpoint=tmp_path / "whole")
    trainer.load(start)
    fit(trainer, checkpoint=resumed, callbacks=in_the_middle)
    assert load_file(resumed)["gradsmith/accumulated/calls"] == 2
    code = "t = noisy_trainer(); t.load(sys.argv[1]); fit(t, checkpoint=sys.argv[1])"
    with python(code, resumed) as child:
        assert child.wait() == 0
    assert_close(load_file(resumed), load_file(tmp_path / "whole"))
    assert metadata(resumed) == metadata(tmp_path / "whole")


def test_version_1_still_resumes():
    """The file is `fit(noisy_trainer(), checkpoint=..., callbacks=in_the_middle)`."""
    trainer = noisy_trainer()
    trainer.load(VERSION_1)
    assert_close(everything(trainer), load_file(VERSION_1))
    assert (trainer.steps, len(fit(trainer).batch_losses), trainer.steps) == (5, 15, 12)


def large_trainer():
    x, w = var("x", ("n", 512)), var("w", (512, 512))
    return gs.Trainer.create(backbone([x], [w], x @ w), gs.loss.MSELoss(), gs.optimizer.SGD(0))


def kill_while_saving(path):
    """Prints the least and the greatest weight found after each kill."""
    trainer = large_trainer()
    trainer.zero_init_params()
    trainer.save(path)
    for _ in range(20):
        if not (child := os.fork()):
            try:
                for value in range(1, 1000):
                    trainer.load_params([np.full((512, 512), value, "float32")])
                    trainer.save(path)
            finally:
                os._exit(0)
        time.sleep(random.uniform(0, 0.06))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        trainer.load(path)
        weight = trainer.export_params()["w"]
        print(weight.min(), weight.max(), flush=True)


@pytest.mark.posix
def test_a_kill_leaves_one_whole_checkpoint(tmp_path):
    with python("kill_while_saving(sys.argv[1])", tmp_path / "run") as child:
        found = [line.split() for line in child.stdout]
    assert child.returncode == 0
    assert len(found) == 20 and all(low == high for low, high in found)


@pytest.mark.posix
def test_a_full_disk_leaves_the_old_file(tmp_path):
    import resource

    trainer, path = large_trainer(), tmp_path / "run"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(gs.Error, match=r"cannot write .*run"):
            trainer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.posix
def test_saving_keeps_a_link_and_the_files_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o640)
    link.symlink_to(real)
    classifier().save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert "a.weight" in load_file(real)


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_the_wrong_file_is_refused_with_the_reason(tmp_path):
    def saved(name, trainer):
        trainer.save(tmp_path / name)
        return tmp_path / name

    trainer = classifier(gs.optimizer.Adam(0.5, weight_decay=0.1))
    good = saved("good", trainer)
    save_file(load_file(good), tmp_path / "newer", metadata(good) | {"gradsmith.version": "3"})
    save_file({"a.bias": np.zeros(6)}, tmp_path / "plain")
    (tmp_path / "short").write_bytes(good.read_bytes()[:-1])
    (tmp_path / "flipped").write_bytes(good.read_bytes()[:-1] + b"\x7f")
    wider = gs.Trainer.create(mlp(hidden=7), gs.loss.MSELoss(), gs.optimizer.Adam(0.1))
    trainer.zero_init_params()
    before = everything(trainer)
    for path, message in [
        (tmp_path / "absent", "cannot read .*absent: .*[Ff]ile"),
        (tmp_path, "cannot read"),
        (tmp_path / "newer", "version 3"),
        (tmp_path / "plain", "load_params"),
        (tmp_path / "short", "truncated"),
        (tmp_path / "flipped", "checksum"),
        (VERSION_1, "another model's checkpoint: it lacks a.weight"),
        (saved("wider", wider), r"its a.weight is float32\[4, 7\]"),
        (saved("adamw", classifier(gs.optimizer.AdamW(0.1))), "it used AdamW"),
        (saved("adam", classifier(gs.optimizer.Adam(0.1))), "lacks gradsmith/hyper/weight_decay"),
    ]:
        with pytest.raises(gs.Error, match=message):
            trainer.load(path)
    assert_close(everything(trainer), before)


def test_damage_is_always_an_error_or_harmless(tmp_path):
    trainer, path, rng = noisy_trainer(), tmp_path / "damaged", random.Random(0)
    trainer.load(VERSION_1)
    whole, before, refused = VERSION_1.read_bytes(), everything(trainer), 0
    for _ in range(400):
        at, size = rng.randrange(len(whole)), rng.choice([1, 1, 1, 8, len(whole)])
        patch = rng.choice([rng.randbytes(1), b"9", b"8", b"", b'"', b"U"])
        path.write_bytes(whole[:at] + patch + whole[at + size :])
        try:
            trainer.load(path)
        except gs.Error:
            refused += 1
        assert_close(everything(trainer), before)
    assert refused > 380


def sealed(path, arrays, run, version="1"):
    """A checkpoint with a true checksum, as docs/checkpoints.md describes it."""
    digest = hashlib.sha256(run.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\0{name}\0{array.dtype}\0{list(array.shape)}\0".encode() + array.tobytes())
    values = {"version": version, "run": run, "sha256": digest.hexdigest()}
    save_file(arrays, path, {f"gradsmith.{key}": value for key, value in values.items()})
    return path


def test_false_contents_under_a_true_checksum_are_refused(tmp_path):
    arrays, text = load_file(VERSION_1), metadata(VERSION_1)["gradsmith.run"]
    trainer, run = noisy_trainer(), json.loads(text)
    wrong = [-1, 1 << 70, [[]], [{}], [{"loss": "1"}], {}]
    texts = [json.dumps(run | {key: value}) for key in run for value in wrong]
    texts += [json.dumps({k: run[k] for k in run.keys() - {key}}) for key in run]
    cases = [(arrays, each) for each in [*texts, "", "[]", "null", "[" * 100_000, "9" * 100_000]]
    for name, value in [("hyper/lr", np.nan), ("hyper/beta1", 1.0), ("seed", -1), ("calls", 0.5)]:
        cases.append((arrays | {f"gradsmith/{name}": np.array(value)}, text))
    before = everything(trainer)
    for case in cases:
        with pytest.raises(gs.Error):
            trainer.load(sealed(tmp_path / "run", *case))
    assert_close(everything(trainer), before)
    trainer.load(sealed(tmp_path / "run", arrays, text))
    assert trainer.steps == 5


@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [
        ("F32", [0, 1 << 62, 1 << 62], 0),
        ("F32", [0, (1 << 64) - 1], 0),
        ("F32", [1 << 40], 4),
        ("F32", [1] * 100, 4),
        ("F8_E4M3", [8], 8),
        ("F4", [8], 4),
        ("C64", [8], 64),
    ],
)
def test_arrays_that_no_trainer_has_are_refused(tmp_path, dtype, shape, size):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"a.bias": entry, "__metadata__": {"gradsmith.version": "1"}}).encode()
    (tmp_path / "run").write_bytes(struct.pack("<Q", len(header)) + header + bytes(size))
    trainer = classifier()
    for load in (trainer.load, trainer.load_params):
        with pytest.raises(gs.Error, match="corrupt"):
            load(tmp_path / "run")


def test_load_params_takes_checkpoints_and_plain_files(tmp_path):
    trainer, stored = noisy_trainer(), load_file(VERSION_1)
    trainer.load_params(VERSION_1)
    weights = trainer.export_params() | trainer.export_states()
    assert_close(weights, {name: x for name, x in stored.items() if "/" not in name})
    assert trainer.steps == 0
    save_file({"beta": np.full(8, 1.5, numpy_dtype("bfloat16"))}, tmp_path / "plain")
    trainer.load_params(str(tmp_path / "plain"))
    assert (trainer.export_params()["beta"] == 1.5).all()
