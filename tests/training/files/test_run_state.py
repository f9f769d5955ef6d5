import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradsmith as gs
from gradsmith.ir import Weight
from tests.training.files.test_checkpoint import metadata, sealed
from tests.training.models import backbone, classifier, data, mlp, var

X, Y = data(8)


def rates(trainer):
    """Those of three steps."""
    return [(trainer.lr, trainer.update(X, Y))[0] for _ in range(3)]


@pytest.mark.parametrize(
    "schedule",
    [
        gs.schedule.warmup(gs.schedule.cosine(0.5, 9, 0.1), 4),
        gs.schedule.warmup(0.5, 5, start=0.1),
        gs.schedule.linear(0.5, 9),
        gs.schedule.step(0.5, 2),
    ],
)
def test_a_built_in_schedule_is_restored(schedule, tmp_path):
    first, second = classifier(gs.optimizer.SGD(schedule)), classifier()
    rates(first), rates(second)
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    assert rates(second) == rates(first) == [schedule(step) for step in (3, 4, 5)]
    assert second.update(X, Y) == first.update(X, Y)
    second.lr = lambda step: 7.0
    second.load(tmp_path / "run", keep_schedule=True)
    assert second.lr == 7
    with pytest.warns(UserWarning, match="keep_schedule") as caught:
        second.load(tmp_path / "run")
    assert second.lr == schedule(3) and caught[0].filename == __file__


def test_a_run_is_not_resumed_without_its_own_function(tmp_path):
    first, second = classifier(gs.optimizer.SGD(lambda step: 1 / (step + 1))), classifier()
    rates(first)
    first.save(tmp_path / "run")
    for second.lr in (0.1, lambda step: 1 / (2 * step + 1)):
        with pytest.raises(gs.Error, match="function as its schedule"):
            second.load(tmp_path / "run")
    assert second.steps == 0
    second.lr = lambda step: 1 / (1 + step)
    second.load(tmp_path / "run")
    assert second.lr == 0.25


def test_adapters_need_their_alpha(tmp_path):
    saved, same, other = (
        gs.Trainer.create(lora(mlp()), gs.loss.MSELoss(), gs.optimizer.SGD(0))
        for lora in (gs.transform.LoRA("a", 2, alpha) for alpha in (16, 16.0, None))
    )
    saved.save(tmp_path / "run")
    same.load(tmp_path / "run")
    for load in (other.load, other.load_params):
        with pytest.raises(gs.Error, match=r"trained with alpha=16\.0"):
            load(tmp_path / "run")


def test_only_masks_and_states_that_start_so_are_saved_infinite(tmp_path):
    x, path = var("x", ("n", 2)), tmp_path / "run"
    w, mask, least, mean = (var(name, (2,)) for name in ("w", "mask", "least", "mean"))
    weights = {
        "w": Weight(np.ones(2)),
        "mask": Weight(np.array([0, -np.inf]), "frozen"),
        "least": Weight(np.full(2, np.inf), "state"),
        "mean": Weight(np.zeros(2), "state"),
    }
    result = (gs.op.nn.softmax(x * w + mask), least, mean)
    module = backbone([x], [w, mask], result, [least, mean], weights)
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0))
    trainer.save(path)
    before = path.read_bytes()
    for name, value in [("w", np.inf), ("mask", np.nan), ("least", np.nan), ("mean", -np.inf)]:
        trainer.load(path)
        (trainer.load_params if name in ("w", "mask") else trainer.load_states)({name: [0, value]})
        with pytest.raises(FloatingPointError, match=f"infinity in {name}"):
            trainer.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "wrong",
    [
        {"schedule": {"type": "cosine", "lr": 1.0, "steps": 0, "end": 0.0}},
        {"schedule": {"type": "function", "rates": [1]}},
        {"schedule": {"type": "warmup", "lr": None, "steps": 1, "start": 0.0}},
        {"lora_alpha": "1"},
        {"columns": {"x": [1]}},
        {"data": None},
    ],
)
def test_malformed_notes_are_refused(tmp_path, wrong):
    trainer, path = classifier(), tmp_path / "run"
    trainer.save(path)
    arrays, run = load_file(path), json.loads(metadata(path)["gradsmith.run"])
    trainer.load(sealed(path, arrays, json.dumps(run), "2"))
    with pytest.raises(gs.Error, match="malformed"):
        trainer.load(sealed(path, arrays, json.dumps(run | wrong), "2"))
