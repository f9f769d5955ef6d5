import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gradsmith as gs
from gradsmith.cli import main
from gradsmith.cli.data import read_arguments
from gradsmith.ir import Weight
from gradsmith.training.files.modules import save_module
from tests.training.models import (
    assert_close,
    backbone,
    cross_entropies,
    data,
    mlp,
    mlp_logits,
    var,
)

X, Y = data(40)
WEIGHTS = {name: weight.array for name, weight in mlp().weights.items()}
LOGITS = mlp_logits(WEIGHTS, X)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has a model and data. Gives its output or its error."""
    monkeypatch.chdir(tmp_path)
    save_module(mlp(), "net.py")
    Path("bare.py").write_text(mlp().script())
    np.savez("data.npz", x=X, y=Y)

    def run(line, status=0):
        found = main(line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        if status:
            assert not out and err.startswith("gradsmith: error: ") and err.count("\n") == 1
        return err if status else json.loads(out) if "--json" in line else out

    return run


def test_the_version_and_help_need_no_compiler():
    code = (
        "import sys; from gradsmith.cli import main; main(['--version']); main(['train', '-h']); "
        "sys.exit('llvmlite' in sys.modules)"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert out.splitlines()[0] == f"gradsmith {gs.__version__}".encode() and b"--resume" in out


def test_train_resume_eval_and_predict(run):
    train = "train bare.py data.npz --lr 0.05 --batch-size 8 --warmup 3 --json"
    result = run(f"{train} --epochs 4 -o whole.safetensors --validation data.npz")
    assert (result["epochs"], result["steps"], len(result["history"]["loss"])) == (4, 20, 4)
    run(f"{train} --epochs 2")
    assert "--resume to carry on, or --force" in run(f"{train} --epochs 2", status=1)
    assert run(f"{train} --epochs 4 --resume")["loss"] == result["loss"]
    trained = load_file("checkpoint.safetensors")
    assert_close(trained, load_file("whole.safetensors"))

    logits = mlp_logits(trained, X)
    scores = {"loss": cross_entropies(logits, Y).mean(), "accuracy": (logits.argmax(1) == Y).mean()}
    assert scores["accuracy"] > 0.8
    arguments = "bare.py data.npz --weights checkpoint.safetensors --batch-size 16"
    assert run(f"eval {arguments} --json") == pytest.approx(scores, rel=1e-5)
    run(f"predict {arguments} -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), logits, atol=1e-5)


def test_a_table_trains_as_its_arrays_do_and_predicts_by_name(run):
    def write(name, names):
        columns = dict(zip("abcd", X.T, strict=True)) | {"kind": Y, "id": range(len(Y))}
        rows = zip(*(columns[each] for each in names), strict=True)
        Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in [names, *rows]))

    write("train.csv", ["a", "b", "kind", "c", "d"])
    write("other.csv", ["id", "d", "c", "kind", "b", "a"])
    run("train net.py data.npz --epochs 2 -o arrays.safetensors")
    assert "name it with --target" in run("train net.py train.csv", status=1)
    run("train net.py train.csv --target kind")
    run("train net.py other.csv --epochs 2 --resume")
    trained = load_file("checkpoint.safetensors")
    assert_close(trained, load_file("arrays.safetensors"))
    logits, weights = mlp_logits(trained, X), "--weights checkpoint.safetensors --json"
    loss = run(f"eval net.py other.csv {weights}")["loss"]
    assert loss == pytest.approx(cross_entropies(logits, Y).mean(), rel=1e-5)
    for arguments, expected in [
        (f"other.csv {weights}", logits),
        ("train.csv --target kind --json", LOGITS),
    ]:
        found = run(f"predict net.py {arguments}")["predictions"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "only data file" in run("eval net.py train.csv data.npz", status=1)


def test_a_script_saved_on_windows(run):
    text = Path("net.py").read_text().replace("    ", "\t").replace("\n", "\r\n")
    Path("net.py").write_bytes(b"\xef\xbb\xbf" + text.encode())
    np.testing.assert_allclose(
        run("predict net.py data.npz --json")["predictions"], LOGITS, 0, 1e-5
    )


def test_onnx_and_pt2_files(run):
    import onnx
    import torch

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> net (float[n, 4] rows) => (float[n, 2] out)'
        "<float[4, 2] w = {1, 0, 0, 1, 0, 0, 0, 0}> { out = MatMul(rows, w) }"
    )
    onnx.save(model, "net.onnx")
    np.testing.assert_array_equal(run("predict net.onnx data.npz --json")["predictions"], X[:, :2])

    layer = torch.nn.Linear(4, 3)
    torch.export.save(torch.export.export(layer, (torch.ones(8, 4),)), "net.pt2")
    expected = torch.nn.functional.cross_entropy(layer(torch.tensor(X)), torch.tensor(Y)).item()
    assert run("train net.pt2 data.npz --lr 0 --json")["loss"] == pytest.approx(expected, rel=1e-5)


def test_show(run):
    shown = run("show net.py --json")
    assert shown["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 4]}]
    assert [each["values"] for each in shown["weights"]] == [24, 6, 18]
    assert "output predictions: float32[n, 3]" in run("show net.py")
    gs.assert_structural_equal(gs.parse(run("show net.py --script")), mlp())
    assert run("show net.py --graphviz").startswith("digraph")


def test_export_carries_on_from_a_checkpoint_and_its_state_resumes(run):
    run("train net.py data.npz -o run.ckpt -q --batch-size 10")
    line = "export net.py -o out --name net --target cortex-m4 --max-dim n=16"
    assert run(f"{line} --resume run.ckpt --json")["output"] == "out"
    assert "#define NET_MAX_DIM_N 16" in Path("out/net.h").read_text()
    assert "one of the command's inputs" in run(f"{line} --resume out/net.state --force", 1)
    scores = [run(f"eval bare.py data.npz --weights {x}") for x in ("out/net.state", "run.ckpt")]
    assert scores[0] == scores[1]
    more = run("train net.py data.npz -o out/net.state --resume -q --batch-size 10 --json")
    assert more["steps"] == 8


def test_profile(run):
    result = run("profile net.py data.npz --trace trace.json --dump stages --json")
    assert len(result["kernels"]) == len(json.loads(Path("trace.json").read_text())["traceEvents"])
    assert "stages is not empty" in run("profile net.py data.npz --dump stages", status=1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train absent.onnx data.npz", 1, "cannot read absent.onnx: "),
        ("train net.py absent.npz", 1, "cannot read absent.npz"),
        ("train net.py net.py", 1, "must end in .npy"),
        ("train data.npz net.py", 1, "not a model"),
        ("train net.py data.npz --resume", 1, "cannot read checkpoint.safetensors"),
        ("train net.py data.npz -o net.py --force", 1, "one of the command's inputs"),
        ("train net.py data.npz -o net.weights.safetensors --force", 1, "the command's inputs"),
        ("train net.py data.npz data.npz", 1, "are not joined"),
        ("train net.py data.npz --loss hinge", 1, "hinge"),
        ("train net.py data.npz --loss {", 1, "not valid JSON"),
        ("train net.py data.npz --loss mse", 1, "targets must have the shape"),
        ("train net.py data.npz --target z", 1, "no array z"),
        ("train net.py data.npz --epochs 0", 2, "--epochs"),
        ("train net.py", 2, "Missing argument"),
        ("export net.py -o .", 1, "is not empty"),
        ("export net.py -o out --max-dim n", 1, "NAME=SIZE"),
        ("export net.py -o out --target z80", 1, "unknown target"),
        ("export net.py -o out --name a.b", 1, "cannot be named"),
        ("fly", 2, "fly"),
        ("eval bare.py data.npz", 1, "no values for a.weight"),
        ("predict net.py data.npz -o old.npy", 1, "old.npy exists"),
        ("show broken.py", 1, "broken.py:2"),
        ("show broken.onnx", 1, "broken.onnx"),
        ("show broken.pt2", 1, "broken.pt2"),
    ],
)
def test_errors_are_one_line_and_write_nothing(run, line, status, message):
    for name in ("broken.py", "broken.onnx", "broken.pt2", "old.npy"):
        Path(name).write_text("# a comment\nclass (")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_arrays_are_found_by_key_by_name_or_in_order(run):
    def read(names, *keys):
        paths = [Path(name) for name in names.split()]
        (x,), (y,) = read_arguments(paths, [var("pixels", ())], [var("targets", ())], *keys)
        return int(x), int(y)

    for name, value in {"a": 1, "b": 2, "x": 1, "y": 2}.items():
        np.save(name, value)
    np.savez("plain.npz", 1, 2)
    np.savez("named.npz", targets=2, y=3, x=4, pixels=1)
    np.savez("rest.npz", digits=2, X=1)
    save_file({"p": np.array(2), "q": np.array(1)}, "vague.safetensors")
    for names in ("a.npy b.npy", "y.npy x.npy", "plain.npz", "named.npz", "rest.npz"):
        assert read(names) == (1, 2)
    assert read("vague.safetensors", ["q"], ["p"]) == (1, 2)
    np.savez("one.npz", 1)
    np.savez("two.npz", 2)
    assert (read("one.npz two.npz"), read("x.npy x.npy")) == ((1, 2), (1, 1))
    assert read("named.npz named.npz", ["named.npz:x"], ["named.npz:y"]) == (4, 3)
    np.savez("rivals.npz", x=1, y=2, labels=3)
    for names in ("vague.safetensors", "rivals.npz", "named.npz x.npy named.npz"):
        with pytest.raises(gs.Error, match="--input and --target"):
            read(names)


def test_predictions_are_joined_along_their_rows(run):
    x = var("x", ("n", 4))
    save_module(backbone([x], [], gs.op.permute_dims(x)), "turned.py")
    assert run("predict turned.py data.npz --batch-size 8 --json")["predictions"] == X.T.tolist()
    save_module(backbone([x], [], gs.op.sum(x, axis=0)), "summed.py")
    assert "--batch-size 40" in run("predict summed.py data.npz --batch-size 8", status=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "packed.npz"])
def test_damaged_data_raises_only_our_errors(run, name):
    np.save("x.npy", X[:2])
    np.savez("x.npz", x=X[:2])
    np.savez_compressed("packed.npz", x=X[:2])
    path, rng, refused = Path(name), random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(300):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + rng.choice([1, 1, 999]) :])
        try:
            read_arguments([path], [var("x", ())], [])
        except gs.Error:
            refused += 1
    assert refused > 100


def test_resuming_restores_the_schedule_and_only_force_starts_afresh(run):
    train = "train net.py data.npz --batch-size 16 --drop-last -q --json"
    run(f"{train} --lr 0.5 --warmup 8 --epochs 3 -o whole.safetensors")
    for again in ("", "--lr 0.5"):
        assert run(f"{train} --lr 0.5 --warmup 8 --force")["steps"] == 2
        run(f"{train} --epochs 3 --resume {again}")
        assert_close(load_file("checkpoint.safetensors"), load_file("whole.safetensors"))


def test_the_class_axis_is_found_or_asked_for(run):
    def line(shape, labels):
        x, w = var("x", ("n", *shape)), var("w", ())
        save_module(backbone([x], [w], x * w, weights={"w": Weight(np.ones((), "f4"))}), "net.py")
        np.savez("data.npz", x=logits[:, : shape[0], : shape[1]], y=labels)
        return "eval net.py data.npz --json"

    logits = np.random.default_rng(0).normal(size=(6, 4, 4))
    assert run(line((3, 4), logits[:, :3].argmax(1)))["accuracy"] == 1
    assert run(line((3, 4), logits[:, :3].argmax(2)))["accuracy"] == 1
    square = line((4, 4), logits.argmax(1))
    assert "--class-axis" in run(square, status=1)
    assert run(f"{square} --class-axis 1")["accuracy"] == 1


def test_predict_draws_fresh_noise_for_each_batch(run):
    x = var("x", ("n", 4))
    save_module(backbone([x], [], gs.op.nn.uniform(x.shape)), "noise.py")
    rows = run("predict noise.py data.npz --batch-size 8 --json")["predictions"]
    assert len(np.unique(rows, axis=0)) == len(X)
