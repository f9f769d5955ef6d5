import os

import numpy as np
import onnx
import pytest

import gradsmith as gs
from gradsmith.frontends.onnx import saving
from tests.frontends.onnx.models import assert_same, model, normal, onnx_runtime

X, W, B = normal(5, 40), normal(40, 30), normal(30)


@pytest.fixture
def path(tmp_path):
    proto = model("g (float[n, 40] x) => (float[n, 30] y) { y = Gemm(x, w, b) }", w=W)
    proto.graph.initializer.append(onnx.helper.make_tensor("b", onnx.TensorProto.FLOAT, [30], B))
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_replaces_the_weights_that_are_given(path):
    proto = onnx.load(path)
    gs.save_onnx(proto, {"b": -B.astype(np.float64)}, new := path.with_name("new.onnx"))
    onnx.checker.check_model(new)
    assert_same(onnx_runtime(new, X), [X @ W - B])
    assert proto == onnx.load(path)


@pytest.mark.posix
def test_overwrites_its_source_and_keeps_the_permissions(path):
    path.chmod(0o640)
    gs.save_onnx(path, {"w": np.asfortranarray(2 * W)}, path)
    assert_same(onnx_runtime(path, X), [X @ (2 * W) + B])
    assert (path.stat().st_mode & 0o777, os.listdir(path.parent)) == (0o640, [path.name])


def test_a_model_too_large_for_one_file_gets_a_data_file(path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_INLINE_BYTES", 1000)
    gs.save_onnx(path, {"w": -W}, path)
    earlier = path.with_name("earlier.onnx")
    earlier.write_bytes(path.read_bytes())
    gs.save_onnx(path, {"w": 3 * W}, path)
    assert path.stat().st_size < 1000
    assert_same(onnx_runtime(path, X), [X @ (3 * W) + B])
    assert_same(onnx_runtime(earlier, X), [B - X @ W])
    np.testing.assert_array_equal(gs.from_onnx(path).weights["w"].array, 3 * W)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w.lora_a": W}, "no initializer named 'w.lora_a'"),
        ({"w": W.T}, r"w must have the shape \(40, 30\)"),
        ({"b": "text"}, "b must be an array"),
        ({"b": np.full(30, 1e300)}, "cannot hold"),
        ([W, B], "a trainer or a dict"),
    ],
)
def test_bad_weights_change_nothing(path, weights, message):
    before = path.read_bytes()
    with pytest.raises(gs.Error, match=message):
        gs.save_onnx(path, weights, path)
    assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gs.Error, match="No space left"):
        gs.save_onnx(path, {"w": -W}, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


@pytest.mark.posix
def test_a_link_is_replaced_and_what_it_led_to_is_kept(path):
    before, link = path.read_bytes(), path.with_name("link.onnx")
    link.symlink_to(path)
    gs.save_onnx(link, {"w": -W}, link)
    assert_same(onnx_runtime(link, X), [B - X @ W])
    assert path.read_bytes() == before


@pytest.mark.posix
def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    for destination in (pipe, path.parent):
        with pytest.raises(gs.Error, match="not a regular file"):
            gs.save_onnx(path, {}, destination)
