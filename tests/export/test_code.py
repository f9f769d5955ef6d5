"""The C interface, called through ctypes."""

import re
from ctypes import byref, c_char_p, c_double, c_size_t
from pathlib import Path

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.export import state_file
from tests.export.devices import Device, shared, sized
from tests.training.models import backbone, cross_entropies, data, var

# The numbers are promised, so they are spelled out here.
(
    OK, BAD_ARGUMENT, BAD_DIMS, BAD_SIZE, OUT_OF_RANGE, NOT_FINITE, NOT_LOADED, NO_SUCH_WEIGHT,
    READ_ONLY, CORRUPT, OTHER_VERSION, OTHER_MODEL, UPDATE_SKIPPED, OTHER_BRANCH,
) = range(14)  # fmt: skip
MOST_ROWS = 300
RNG = np.random.default_rng(0)
WEIGHTS = {
    "frozen": RNG.normal(size=(5, 4)).astype("f"),
    "cube": RNG.normal(size=(3, 2, 5)).astype("f"),
    "cube2": RNG.normal(size=3).astype("f"),
}


def logits_of(weights, x):
    hidden = np.tanh(x @ weights["frozen"].T)
    return hidden @ weights["cube"].transpose(2, 1, 0).sum(1) + weights["cube2"]


def make_trainer():
    """Two of its weights are only read permuted, so they are stored so."""
    x = var("x", ("n", 4))
    frozen, cube, bias = params = [var(name, array.shape) for name, array in WEIGHTS.items()]
    hidden = gs.op.tanh(x @ gs.op.permute_dims(frozen, (1, 0)))
    logits = hidden @ gs.op.sum(gs.op.permute_dims(cube, (2, 1, 0)), axis=1) + bias
    loss, optimizer = gs.loss.CrossEntropyLoss(), gs.optimizer.Adam(0.01)
    trainer = gs.Trainer.create(backbone([x], params, logits), loss, optimizer, trainable="cube*")
    trainer.load_params(WEIGHTS)
    return trainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    make_trainer().export_library(folder, max_dims={"n": MOST_ROWS})
    return shared(folder)


@pytest.fixture
def device(folder):
    device = Device(folder)
    assert device.load((folder / "model.state").read_bytes()) == OK
    return device


def test_the_header_gives_the_promised_codes(device):
    codes = re.findall(r"^    MODEL_(\w+) = (\d+)", device.header, re.MULTILINE)
    assert len(codes) == 14 and all(globals()[name] == int(code) for name, code in codes)


def test_predictions_and_losses_follow_weights_set_by_name(device):
    weights = WEIGHTS | {"cube": np.arange(30, dtype="f").reshape(3, 2, 5) / 30}
    assert device("set_weight", b"cube", weights["cube"]) == OK
    for name, expected in weights.items():
        found = np.zeros_like(expected)
        assert device.library.model_weight_bytes(name.encode()) == expected.nbytes
        assert device("get_weight", name.encode(), found) == OK
        np.testing.assert_array_equal(found, expected)
    (x, y), logits, loss = data(7), np.zeros((7, 3), "f"), c_double()
    before, rows = device.state.copy(), byref(c_size_t(7))
    assert device("predict", rows, x, logits) == device("loss", rows, x, y, byref(loss)) == OK
    np.testing.assert_allclose(logits, logits_of(weights, x), atol=1e-5)
    assert loss.value == pytest.approx(cross_entropies(logits, y).mean(), rel=1e-5)
    np.testing.assert_array_equal(device.state, before)
    listed = [device.library.model_weight_name(c_size_t(index)) for index in range(3)]
    assert listed == [b"cube", b"cube2", None] and device.sizes["WEIGHT_COUNT"] == 2


def test_the_learning_rate_sets_the_size_of_adams_first_step(device):
    rate, bias = c_double(), np.zeros(3, "f")
    assert device("get_lr", byref(rate)) == OK and rate.value == 0.01
    assert device("set_lr", c_double(0.25)) == device.step(*data(5)) == OK
    assert device("get_weight", b"cube2", bias) == OK
    np.testing.assert_allclose(abs(bias - WEIGHTS["cube2"]), 0.25, rtol=1e-4)


def test_every_error_leaves_the_state_as_it_was(device):
    x, y = data(5)
    assert device.step(x, y) == OK
    before, three = device.state.copy(), np.zeros(3, "f")
    askew = np.zeros(x.nbytes + 1, np.uint8)[1:]
    outcomes = [
        (device.step(x, y, 0), BAD_DIMS),
        *((device.step(x, y, 1 << bits), BAD_DIMS) for bits in (59, 60, 61, 62, 63)),
        (device.step(x, y, 2**64 - 1), BAD_DIMS),
        (device("train_step", None, x, y, None), BAD_DIMS),
        (device.step(x[:4], y, 5), BAD_SIZE),
        (device.step(x, y[:4], 5), BAD_SIZE),
        (device.step(*data(100 * MOST_ROWS)), BAD_SIZE),
        (device("predict", byref(c_size_t(5)), x, three), BAD_SIZE),
        (device.step(askew, y, 5), BAD_ARGUMENT),
        (device("train_step", byref(c_size_t(5)), None, c_size_t(80), y, None), BAD_ARGUMENT),
        (device.step(x, y + 3), OUT_OF_RANGE),
        (device.step(x, y - 3), OUT_OF_RANGE),
        (device.step(x * np.nan, y), NOT_FINITE),
        *((device("set_lr", c_double(bad)), BAD_ARGUMENT) for bad in (-1, np.nan, np.inf)),
        (device("get_lr", None), BAD_ARGUMENT),
        *((device("set_weight", n, three), NO_SUCH_WEIGHT) for n in (b"cub", b"cube22", b"", None)),
        (device("get_weight", b"gradsmith/hyper/lr", three), NO_SUCH_WEIGHT),
        (device("set_weight", b"frozen", WEIGHTS["frozen"]), READ_ONLY),
        (device("set_weight", b"cube2", x), BAD_SIZE),
        (device("set_weight", b"cube", three), BAD_SIZE),
        (device("get_weight", b"cube", three), BAD_SIZE),
        (device("save", three), BAD_SIZE),
        (device.library.model_save(None, *sized(three)), BAD_ARGUMENT),
    ]
    assert [found for found, _ in outcomes] == [expected for _, expected in outcomes]
    np.testing.assert_array_equal(device.state, before)


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({0: 8}, BAD_ARGUMENT),
        ({2: 8}, BAD_ARGUMENT),
        ({4: 8}, BAD_ARGUMENT),
        ({1: -1}, BAD_SIZE),
        ({3: -1}, BAD_SIZE),
        ({8: 1}, BAD_ARGUMENT),  # a callback with no workers, which must not be called
        ({8: 1, 6: 1025}, BAD_ARGUMENT),
    ],
)
def test_a_faulty_context_is_refused(device, changes, status):
    for field, change in changes.items():
        device.fields[field] = int(device.fields[field]) + change
    assert device.step(*data(5)) == status


def test_memory_must_be_loaded_and_the_frozen_block_its_own(folder):
    device = Device(folder)
    assert device.step(*data(5)) == device("set_lr", c_double(1)) == NOT_LOADED
    device.frozen[0] ^= 1
    assert device.load((folder / "model.state").read_bytes()) == OTHER_MODEL


def test_only_this_models_intact_file_loads(device):
    file = (device.folder / "model.state").read_bytes()
    assert device.step(*data(5)) == OK
    before = device.state.copy()
    for at in range(len(file)):
        flipped = file[:at] + bytes([file[at] ^ 4]) + file[at + 1 :]
        assert device.load(flipped) == (OTHER_VERSION if 8 <= at < 12 else CORRUPT)
        assert device.load(file[: at or 1]) == CORRUPT
    state = state_file.decode(file, "file")
    others = [
        state._replace(optimizer="Lion"),
        state._replace(frozen_digest="0" * 64),
        state._replace(arrays=state.arrays | {"cube": state.arrays["cube"].reshape(5, 2, 3)}),
        state._replace(arrays={}),
    ]
    assert [device.load(state_file.encode(other)) for other in others] == [OTHER_MODEL] * 4
    np.testing.assert_array_equal(device.state, before)


def test_the_first_version_of_the_format_still_loads_and_saves(device):
    path = Path(__file__).parents[1] / "data" / "library_v1.state"
    saved = np.zeros(device.sizes["FILE_BYTES"], np.uint8)
    assert device.load(path.read_bytes()) == device("save", saved) == OK
    assert saved.tobytes() == path.read_bytes()
    trainer = make_trainer()
    trainer.load(path)
    assert (trainer.steps, trainer.lr) == (3, 0.125)
    assert trainer.export_params()["cube"].ravel().tolist() == list(range(30))


def test_a_state_needs_the_frozen_weights_that_it_was_trained_with(folder):
    trainer = make_trainer()
    trainer.load_params({"frozen": WEIGHTS["frozen"] + 1, "cube2": np.ones(3)})
    with pytest.raises(gs.Error, match="other frozen weights"):
        trainer.load(folder / "model.state")
    assert trainer.export_params()["cube2"].tolist() == [1, 1, 1]


def test_the_scratch_constant_is_the_most_that_any_batch_needs(device):
    def needed(rows, workers=1):
        return device.library.model_scratch_bytes(byref(c_size_t(rows)), c_size_t(workers))

    assert device.sizes["MAX_SCRATCH_BYTES"] == max(map(needed, range(MOST_ROWS + 1)))
    assert needed(1 << 63) == needed(4, 0) == needed(4, 1025) == 0


@pytest.mark.parametrize("place", [8, 64, -1])
def test_a_damaged_frozen_block_is_refused(folder, place):
    device, file = Device(folder), (folder / "model.state").read_bytes()
    check = device.library.model_check_frozen
    assert check(*sized(device.frozen)) == OK
    assert check(*sized(device.frozen[:-1])) == BAD_SIZE
    assert check(None, c_size_t(device.frozen.size)) == BAD_ARGUMENT
    device.frozen[place] ^= 1
    assert check(*sized(device.frozen)) == device.load(file) == CORRUPT
    assert not device.state.any()


@pytest.mark.parametrize(("clip_norm", "status"), [(None, UPDATE_SKIPPED), (1.0, NOT_FINITE)])
def test_a_weight_whose_update_is_not_finite_is_named(tmp_path, clip_norm, status):
    x, first, second = var("x", ("n", 2)), var("bias", (2,)), var("scale", (2,))
    module = backbone([x], [first, second], gs.op.tanh(x * second) + first)
    loss, optimizer = gs.loss.MSELoss(), gs.optimizer.SGD(0.1)
    trainer = gs.Trainer.create(module, loss, optimizer, clip_norm=clip_norm)
    trainer.load_params([np.ones(2, "f")] * 2)
    trainer.export_library(tmp_path, max_dims={"n": 1})
    device, y, values = Device(shared(tmp_path)), np.zeros((1, 2), "f"), np.zeros(2, "f")
    device.library.model_culprit.restype = c_char_p
    assert device.load((tmp_path / "model.state").read_bytes()) == OK
    assert (device.step(np.float32([[np.inf, 1]]), y), device("culprit")) == (status, b"scale")
    assert device("get_weight", b"scale", values) == OK
    assert values[0] == 1 and (values[1] < 1) == (status == UPDATE_SKIPPED)
    assert (device.step(y, y + np.nan), device("culprit")) == (NOT_FINITE, None)
    assert (device.step(y, y), device("culprit")) == (OK, None)


def test_exporting_again_keeps_what_a_device_saved(tmp_path):
    trainer, path = make_trainer(), tmp_path / "model.state"
    trainer.export_library(tmp_path, max_dims={"n": 8})
    device, saved = Device(shared(tmp_path)), np.fromfile(path, np.uint8)
    assert device.load(saved) == device.step(*data(8)) == device("save", saved) == OK
    saved.tofile(path)
    with pytest.warns(UserWarning, match="a device's training") as caught:
        for _ in range(2):
            trainer.export_library(tmp_path)
    (kept,) = tmp_path.glob("model.*.state")
    assert len(caught) == 1 and kept.read_bytes() == saved.tobytes() != path.read_bytes()
