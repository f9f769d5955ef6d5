"""What must work alike on every host."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from gradsmith.cli import main
from gradsmith.target import host_target
from tests.training.models import assert_close, classifier, data, everything, mlp, noisy_trainer

STORED = Path(__file__).parents[1] / "data" / "hosts"


def fit(trainer, **options):
    return trainer.fit(*data(38), epochs=3, batch_size=4, progress=False, **options)


def test_a_checkpoint_from_any_host_resumes(tmp_path):
    """The stored ones are this test's `halfway`, as each host wrote it.

    Hosts that are given one folder in GRADSMITH_TEST_CHECKPOINTS also exchange fresh ones.
    """
    trainer, target = noisy_trainer(), host_target()
    halfway = tmp_path / f"{target.architecture}-{target.system}.safetensors"
    trainer.save(tmp_path / "start")
    fit(trainer)
    expected = everything(trainer)
    trainer.load(tmp_path / "start")
    fit(trainer, checkpoint=halfway, callbacks=lambda event: (event.epoch, event.batch) == (2, 5))
    exchange = Path(os.environ.get("GRADSMITH_TEST_CHECKPOINTS", tmp_path / "exchange"))
    exchange.mkdir(exist_ok=True)
    shutil.copy(halfway, exchange)
    stored = list(STORED.iterdir())
    assert len(stored) == 4
    for path in (*stored, *exchange.glob("*.safetensors")):
        trainer.load(path)
        assert len(fit(trainer).batch_losses) == 15
        assert_close(everything(trainer), expected, 1e-4)


def test_the_command_takes_paths_with_spaces_and_accents(tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's données 模型"
    folder.mkdir()
    monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(folder / "caché"))
    model, arrays, run = (folder / f"où ça{end}" for end in (".py", ".npz", ".safetensors"))
    model.write_text(mlp(hidden=7).script())
    np.savez(arrays, *data(40))
    command = ["train", str(model), str(arrays), "--batch-size=8", "-o", str(run)]
    assert main(command) == 0 and any((folder / "caché").iterdir())
    assert main([*command, "--resume", "--epochs=3"]) == 0
    assert load_file(run)["gradsmith/optimizer/step"] == 15


@pytest.mark.parametrize(
    ("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGBREAK", SystemExit)]
)
def test_a_key_press_saves_the_run(tmp_path, name, raised):
    if not hasattr(signal, name):
        pytest.skip("only Windows has Ctrl-Break")
    trainer, path = classifier(), tmp_path / "run"

    def press(event):
        if event.batch == 4:
            signal.raise_signal(getattr(signal, name))

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised):
            fit(trainer, checkpoint=path, callbacks=press)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert trainer.steps == 4
    assert_close(load_file(path), everything(trainer))
