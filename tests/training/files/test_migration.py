"""What the first release stored loads whole, and trains on as it did there."""

import copy

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.training.files.checkpoint import read_weights
from gradsmith.training.files.migration import migrated
from tests.data.first_release import write
from tests.data.first_release.write import HERE, Mixed, X, tied, trainer_of
from tests.export.devices import Device, shared
from tests.training.models import backbone, everything, var


def imported(model):
    return gs.from_torch(model, (torch.tensor(X),))


def mixed():
    model = Mixed()
    # A device state leaves out the frozen weights.
    model.mix.copy_(torch.tensor(read_weights(HERE / "mixed.checkpoint")["mix"]))
    return imported(model)


def assert_as_next(trainer, name):
    expected = read_weights(HERE / f"{name}.next.safetensors")
    assert trainer.steps == 3
    assert trainer.export_params().keys() == expected.keys() - {"loss"}
    for key, value in trainer.export_params().items():
        assert value.dtype == expected[key].dtype
        ulp = {"float16": 2**-10, "bfloat16": 2**-7}.get(value.dtype.name, 1e-5)
        np.testing.assert_allclose(value.astype("float32"), expected[key].astype("float32"), ulp)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("mixed", mixed),
        ("mixed", lambda: gs.load_module(HERE / "mixed.script")),
        ("tied", lambda: gs.load_module(HERE / "tied.script")),
        ("tied", lambda: imported(tied()).with_attr("views", ())),
    ],
)
def test_checkpoints_and_device_states_train_on(name, module):
    trainer, expected = trainer_of(module()), read_weights(HERE / f"{name}.next.safetensors")
    for kind in ("state", "checkpoint"):
        trainer.load(HERE / f"{name}.{kind}")
        assert trainer.update(X, X) == pytest.approx(expected["loss"], rel=1e-5)
        assert_as_next(trainer, name)


@pytest.mark.parametrize("kind", ["checkpoint", "state"])
def test_views_that_trained_apart_stay_apart(kind):
    trainer = trainer_of(imported(tied()))
    trainer.update(X, X)
    with pytest.warns(UserWarning, match="2.weight and 0.weight have trained apart"):
        trainer.load(HERE / f"tied.{kind}")
    trainer.update(X, X)
    assert_as_next(trainer, "tied")


def test_a_trainer_that_cannot_untie_views_does_not_merge_them():
    trainer = copy.copy(trainer_of(imported(tied())))
    with pytest.raises(gs.Error, match=r'trained apart(.|\n)*with_attr\("views", \(\)\)'):
        trainer.load(HERE / "tied.checkpoint")
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("name", "fresh"),
    [("torch_norms", write.normalized_by_torch), ("onnx_norm", write.normalized_by_onnx)],
)
def test_only_update_moves_the_states_of_a_stored_import(name, fresh, tmp_path):
    gs.save_module(gs.load_module(HERE / f"{name}.script"), tmp_path / "again.py")
    trainer, expected = trainer_of(gs.load_module(tmp_path / "again.py")), trainer_of(fresh())
    for each in (trainer, expected):
        each.update(X, X)
    trainer.predict(X + 1)
    for key, value in expected.export_states().items():
        np.testing.assert_allclose(trainer.export_states()[key], value, atol=1e-6, err_msg=key)


def test_weights_that_were_merged_with_statistics_start_to_train():
    trainer, stored = trainer_of(write.merged_with_statistics()), HERE / "merged.checkpoint"
    trainer.load(stored)
    old = read_weights(stored)
    old |= {"bias": old["mean"], "var": old["scale"]}
    np.testing.assert_equal(trainer.export_params() | trainer.export_states(), old)
    trainer.update(X, X)
    assert trainer.steps == 2
    assert all((new != old[name]).any() for name, new in trainer.export_params().items())


def test_a_stored_step_trains():
    module = gs.load_module(HERE / "step.script")
    trainer = gs.Trainer(module, gs.VirtualMachine(gs.compile(module, "llvm"), gs.cpu()), gs.cpu())
    assert trainer.update(X, X) > trainer.update(X, X)


def test_a_new_library_loads_an_old_state(tmp_path):
    trainer = trainer_of(mixed())
    trainer.export_library(tmp_path, max_dims={"batch": 5})
    device = Device(shared(tmp_path))
    assert device.load((HERE / "tied.state").read_bytes()) == 11
    assert device.load((tmp_path / "model.state").read_bytes()) == 0
    assert device.load((HERE / "mixed.state").read_bytes()) == 0
    assert device.step(X, X) == 0
    saved = np.zeros(device.sizes["FILE_BYTES"], np.uint8)
    assert device("save", saved) == 0
    saved.tofile(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    assert_as_next(trainer, "mixed")


def test_a_copy_takes_its_originals_state_and_a_mask_loses_its_own():
    x, params = var("x", (2,)), [var(name, (2,)) for name in ("a", "b", "mask")]
    ones = np.ones(2, "float32")
    old = {"a": Weight(ones), "mask": Weight(ones)}
    new = {
        "a": old["a"],
        "b": Weight(ones, copy_of="a"),
        "mask": Weight(ones, "frozen", is_mask=True),
    }
    a, b, mask = params
    before = trainer_of(backbone([x], [a, mask], x * a * a * mask, weights=old))
    after = trainer_of(backbone([x], params, x * a * b * mask, weights=new))
    stored = {
        name: array + number for number, (name, array) in enumerate(everything(before).items())
    }
    arrays = migrated(stored, after._engine.entries, "file")
    assert arrays.keys() == everything(after).keys()
    for name in ("", "gradsmith/optimizer/v/", "gradsmith/accumulated/gradient/"):
        np.testing.assert_array_equal(arrays[name + "b"], stored[name + "a"])
