import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import gradsmith as gs
from tests.frontends.onnx.models import interpreted, model, normal

WEIGHT = normal(4, 3)


def linear():
    return model("g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=WEIGHT)


CONSTANT = "w = Constant <value = float[1] {0}> ()"
BRANCH = "b () => (float[4, 3] w) {{ {} }}".format
CHOICE = "w = If(yes) <then_branch{0}, else_branch{0}>".format
# How a model comes by `w`: its nodes, the rest of a function `F`, and the way to the tensor.
PLACES = {
    "initializer": ("", "", lambda m: m.graph.initializer.add()),
    "constant": (CONSTANT, "", lambda m: first(m.graph).t),
    "branch initializer": (
        CHOICE(f" = {BRANCH('')}"), "", lambda m: first(m.graph).g.initializer.add()
    ),
    "branch constant": (CHOICE(f" = {BRANCH(CONSTANT)}"), "", lambda m: first(first(m.graph).g).t),
    "function": (
        "w = local.F(yes)", f"(yes) => (w) {{ {CONSTANT} }}", lambda m: first(m.functions[0]).t
    ),
    "default tensor": (
        "w = local.F(yes)",
        "<a: tensor = float[1] {0}> (yes) => (w) { w = Constant <value: tensor = @a> () }",
        lambda m: m.functions[0].attribute_proto[0].t,
    ),
    "default branch": (
        "w = local.F(yes)",
        f"<a: graph = {BRANCH(CONSTANT)}> (yes) => (w) {{ {CHOICE(': graph = @a')} }}",
        lambda m: first(m.functions[0].attribute_proto[0].g).t,
    ),
}  # fmt: skip


def first(owner):
    return owner.node[0].attribute[0]


def stored_at(folder, location, place="initializer", **entries):
    """A model in `folder` whose weight claims to be in the file `location`."""
    nodes, function, find = PLACES[place]
    proto = model(
        f"g (float[n, 4] x) => (float[n, 3] y) {{ {nodes} y = MatMul(x, w) }}",
        functions=function and f'<domain: "local", opset_import: ["": 21]> F {function}',
        yes=True,
    )
    weight = find(proto)
    weight.CopyFrom(onnx.TensorProto(name="w", dims=WEIGHT.shape, data_type=onnx.TensorProto.FLOAT))
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def assert_loads(source):
    np.testing.assert_array_equal(gs.from_onnx(source).weights["w"].array, WEIGHT)


def test_takes_paths_bytes_and_messages(tmp_path):
    proto, path = linear(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    for source in (path, str(path), path.read_bytes(), proto):
        assert_loads(source)
    assert proto == linear()
    with pytest.raises(gs.Error, match="not int") as caught:
        gs.from_onnx(3)
    assert isinstance(caught.value, TypeError)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(gs.Error, match=f"cannot read the model .*{path.name}"):
            gs.from_onnx(path)


def test_reads_external_data_as_onnx_writes_it(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="data", size_threshold=0)
    assert_loads(path)
    with pytest.raises(gs.Error, match="pass the model's path"):
        gs.from_onnx(onnx.load(path, load_external_data=False))


def test_external_data_may_be_in_a_subfolder_at_an_offset(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/data").write_bytes(b"12345" + WEIGHT.tobytes() + b"6")
    assert_loads(stored_at(tmp_path, "sub/data", offset=5, length=WEIGHT.nbytes))


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_beside_the_model_not_in_the_working_folder(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(bytes(WEIGHT.nbytes))
    path = stored_at(tmp_path / "model", "data", place)
    with pytest.raises(gs.Error, match="missing"):
        gs.from_onnx(path)
    with pytest.raises(gs.Error, match="pass the model's path"):
        gs.from_onnx(path.read_bytes())
    (tmp_path / "model/data").write_bytes(WEIGHT.tobytes())
    np.testing.assert_array_equal(interpreted(gs.from_onnx(path), np.eye(4, dtype="f"))[0], WEIGHT)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", ["parent", "detour", "absolute", "file link", "folder link"])
@pytest.mark.posix
def test_external_data_cannot_leave_the_folder(tmp_path, way, place):
    outside, folder = tmp_path / "outside", tmp_path / "out"  # one name begins with the other
    outside.write_bytes(WEIGHT.tobytes())
    (folder / "sub").mkdir(parents=True)
    (folder / "file").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    location = {
        "parent": "../outside",
        "detour": "sub/../../outside",
        "absolute": outside,
        "file link": "file",
        "folder link": "up/outside",
    }[way]
    path = stored_at(folder, location, place)
    with pytest.raises(gs.Error, match="outside the model's folder"):
        gs.from_onnx(path)
    with pytest.raises(gs.Error, match="outside the model's folder"):
        gs.save_onnx(path, {}, tmp_path / "copy.onnx")


@pytest.mark.posix
def test_a_hub_cache_links_to_both_the_model_and_its_data(tmp_path):
    blob = stored_at(tmp_path / "blobs", "weights")
    (tmp_path / "blobs/0123").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/weights").symlink_to("../blobs/0123")
    assert_loads(tmp_path / "snapshot/model.onnx")


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("absent", {}, "missing"),
        ("loop", {}, "missing"),
        ("", {}, "not a regular file"),
        ("pipe", {}, "not a regular file"),
        ("short", {"length": 48}, "truncated at 40"),
        ("short", {"length": 1 << 60}, "truncated at 40"),
        ("short", {}, r"'w' does not hold the float32\[4, 3\]"),
        ("short", {"offset": -8}, "unusable offset"),
    ],
)
@pytest.mark.posix
def test_bad_external_data(tmp_path, location, entries, message):
    (tmp_path / "short").write_bytes(WEIGHT.tobytes()[:40])
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(gs.Error, match=message):
        gs.from_onnx(stored_at(tmp_path, location, **entries))


def test_every_truncation_is_an_error():
    proto = linear()
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(gs.Error):
            gs.from_onnx(whole[:length])


def test_damage_never_raises_anything_but_our_error():
    whole = model(
        """g (float[n, 2, 5, 5] x) => (float[n, 4] y) {
            c = Conv <pads = [1, 1, 1, 1], auto_pad = "NOTSET"> (x, w)
            s = Shape(c)  r = Reshape(c, s)  l = local.F <a = 0.5> (r)
            y = ReduceMean <keepdims = 0> (l, axes)
        }""",
        functions="""<domain: "local", opset_import: ["": 21]>
            F <a> (p) => (q) { q = LeakyRelu <alpha: float = @a> (p) }""",
        w=normal(4, 2, 1, 1),
        axes=[2, 3],
    ).SerializeToString()
    refused = 0
    for position in range(len(whole)):
        for flipped in (0x01, 0x08, 0x80):
            damaged = bytearray(whole)
            damaged[position] ^= flipped
            try:
                gs.from_onnx(bytes(damaged)).script()
            except gs.Error:
                refused += 1
    assert refused > len(whole)


def test_works_without_pytorch(tmp_path):
    onnx.save(linear(), path := tmp_path / "model.onnx")
    program = f"""import sys; sys.modules["torch"] = None; import gradsmith as gs
assert list(gs.from_onnx({str(path)!r}).weights) == ["w"]"""
    subprocess.run([sys.executable, "-c", program], check=True)
