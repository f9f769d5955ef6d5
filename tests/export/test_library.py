"""Exported libraries against the in-process trainer, on every target."""

import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import gradsmith as gs
from benchmarks.workloads import GPT, WORKLOADS
from gradsmith.target import resolve_target, runs_here
from gradsmith.training.files.tensors import read_tensors
from tests.export.devices import EMULATED, make, require, run, train_here, train_there
from tests.training.models import backbone, data, mlp, noisy_net, var

STEPS = 20
WRITABLE = "BbCDdGgSsVv"  # as nm marks them
ARITHMETIC = r"|__aeabi_\w+|__[a-z]+[sd][fi][23]?"
WINDOWS = "|__chkstk|___chkstk_ms|_fltused"
# One of each kind of instruction set, calling convention and object format.
DISTINCT = [
    "aarch64-linux-gnu", "riscv64-linux-gnu", "wasm32-wasi", "cortex-m4", "cortex-m7",
    "cortex-m0plus", "cortex-m55", "rv32imc", "armv7-linux-gnueabihf", "x86_64-windows-msvc",
]  # fmt: skip
OPTIMIZERS = {
    "adam": gs.optimizer.Adam,
    "adamw": gs.optimizer.AdamW,
    "momentum": lambda lr: gs.optimizer.MomentumSGD(lr, 0.9),
}


def imported(model, batches, optimizer, **options):
    module = gs.from_torch(model, (torch.tensor(batches[0][0]),))
    return gs.Trainer.create(module, gs.loss.CrossEntropyLoss(), optimizer, **options)


def images(shape, sizes=(3, 2)):
    rng = np.random.default_rng(0)
    sizes = sizes * (STEPS // len(sizes))
    return [(rng.normal(size=(n, *shape)).astype("f"), rng.integers(10, size=n)) for n in sizes]


def tokens(vocab, length):
    rng = np.random.default_rng(0)
    sizes = (3, 2) * (STEPS // 2)
    return [
        (rng.integers(vocab, size=(n, length)), rng.integers(vocab, size=n * length)) for n in sizes
    ]


def create(module=None, optimizer=None, **options):
    optimizer = optimizer or gs.optimizer.Adam(0.01)
    return gs.Trainer.create(module or mlp(), gs.loss.CrossEntropyLoss(), optimizer, **options)


def assert_same_run(folder, target, trainer, batches):
    here = train_here(trainer, batches)
    there = train_there(folder, target, trainer, batches, here.output)
    for found, expected in zip(there, here, strict=True):
        np.testing.assert_array_equal(found, expected)
    trainer.save(folder / "here.safetensors")
    trainer.zero_init_params()
    trainer.load(folder / "trained.state")
    trainer.save(folder / "there.safetensors")
    saved = [load_file(folder / f"{side}.safetensors") for side in ("there", "here")]
    np.testing.assert_equal(*saved)


def assert_close_run(folder, target, trainer, batches, here=None):
    here = here or train_here(trainer, batches)
    there = train_there(folder, target, trainer, batches, here.output)
    for found, expected in zip(there, here, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    if target != "wasm32-wasi":  # which nm cannot read
        found = symbols(folder)
        is_narrow = resolve_target(target).pointer_bits == 32
        allowed = "mem(cpy|move|set)" + ARITHMETIC * is_narrow + WINDOWS * ("windows" in target)
        assert all(re.fullmatch(allowed, name) for name in found["U"]), found["U"]
        # Every COFF object has empty sections for data, with a symbol each.
        assert all(found[kind] <= {".data", ".bss"} for kind in found.keys() & WRITABLE)


def load_file(path):
    return {name: array.tobytes() for name, array in read_tensors(path)[0].items()}


def symbols(folder):
    """The names of model.o's symbols, by nm's letter for their kind."""
    found = {}
    for line in run("nm", "model.o", folder=folder).splitlines():
        *_, kind, name = line.split()
        found.setdefault(kind, set()).add(name)
    return found


@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt"])
@pytest.mark.slow
def test_a_workload_trains_bit_for_bit_and_cleanly_under_valgrind(name, tmp_path):
    target, workload = "x86-64-v3", WORKLOADS[name]
    if not runs_here(resolve_target(target)):
        pytest.skip("needs a processor with AVX2")
    batches = tokens(256, 6) if name == "gpt" else images(workload.batch()[0].shape[1:])
    torch.manual_seed(0)
    optimizer = OPTIMIZERS[workload.optimizer](workload.lr)
    trainer = imported(workload.model(), batches, optimizer, target=target)
    trainer.export_library(tmp_path, target)
    assert_same_run(tmp_path, target, trainer, batches)
    found = symbols(tmp_path)
    assert found["U"] <= {"memcpy", "memmove", "memset"}
    assert found.keys().isdisjoint(WRITABLE)
    if name == "mlp":
        sections = run("size", "model.o", folder=tmp_path).splitlines()[1].split()
        assert int(sections[0]) < 64_000 and sections[1:3] == ["0", "0"]
    require("valgrind")
    checked = "RUN=valgrind -q --error-exitcode=1 --leak-check=full"
    output = np.asarray(trainer.predict(batches[1][0]))
    train_there(tmp_path, target, trainer, batches[:2], output, checked)


@pytest.mark.parametrize("target", ["native", "x86-64"])
def test_dropout_frozen_weights_clipping_and_accumulation_export_exactly(target, tmp_path):
    if not runs_here(resolve_target(target)):
        pytest.skip("needs an x86-64 processor")
    options = {"trainable": ["w2", "gamma"], "clip_norm": 0.5, "accumulate": 3, "target": target}
    trainer = create(noisy_net(), seed=5, **options)
    trainer.update(*data(6))  # so that the export is in the middle of a group
    trainer.export_library(tmp_path, target)
    assert_same_run(tmp_path, target, trainer, [data(n) for n in (70, 5) * 10])


def small_cnn():
    layers = [nn.Conv2d(2, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.Tanh()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(45, 10)]
    return nn.Sequential(*layers), images((2, 6, 6), (7, 2)), gs.optimizer.Adam(0.003)


def small_gpt():
    model = GPT(vocab=11, context=5, width=8, heads=2, depth=1)
    return model, tokens(11, 5), gs.optimizer.MomentumSGD(0.05, 0.9)


@pytest.fixture(scope="module", params=[small_cnn, small_gpt])
def small_run(request, tmp_path_factory):
    """A trainer, where it started from, its batches, and what came of them in process."""
    torch.manual_seed(0)
    model, batches, optimizer = request.param()
    trainer, start = imported(model, batches, optimizer), tmp_path_factory.mktemp("run") / "start"
    trainer.save(start)
    return trainer, start, batches, train_here(trainer, batches), trainer.export_params()


@pytest.mark.parametrize("target", DISTINCT)
@pytest.mark.slow
def test_small_models_train_alike_under_emulation(small_run, target, tmp_path):
    require(*EMULATED[target][0])
    trainer, start, batches, here, weights = small_run
    trainer.load(start)
    trainer.export_library(tmp_path, target)
    assert "step 10: loss" in make(tmp_path, target)
    make(tmp_path, target, "clean")
    assert_close_run(tmp_path, target, trainer, batches, here)
    trainer.load(tmp_path / "trained.state")
    assert trainer.steps == STEPS
    for name, weight in trainer.export_params().items():
        np.testing.assert_allclose(weight, weights[name], rtol=1e-4, atol=1e-4)


def test_bfloat16_dot_instructions_train_as_plain_multiplies_do(tmp_path):
    require(*EMULATED["aarch64-linux-gnu"][0])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(37, 50), nn.Tanh(), nn.Linear(50, 1030))
    batches = images((37,), (35, 3))[:4]
    trainer = imported(model, batches, gs.optimizer.SGD(0.5), precision="bfloat16")
    trainer.export_library(tmp_path, "aarch64-linux-gnu:neoverse-v1")
    assert_close_run(tmp_path, "aarch64-linux-gnu", trainer, batches)
    assert "bfdot" in run("aarch64-linux-gnu-objdump", "-d", "model.o", folder=tmp_path)


def assorted(x, w, table):
    """Functions and dtypes that a small processor has no instruction for."""
    op, h = gs.op, x @ w
    wide, whole = op.astype(h, "float64"), op.astype(x * 100, "int64")
    terms = [op.sin(h), op.cos(h), op.erf(h), op.power(h * h + 1, 0.3), op.log(h * h + 1)]
    terms += [op.floor(x), op.ceil(x), op.round(x), op.maximum(h, x), op.minimum(h, x)]
    terms += [op.sqrt(wide * wide + 1), op.exp(-wide * wide), op.tanh(wide), op.sin(wide)]
    terms += [op.astype(x, "float16"), op.astype(x, "bfloat16"), op.floor(op.astype(x, "float64"))]
    terms += [op.floor_divide(whole, op.abs(whole) // 7 + 1), op.astype(x * 20, "int8") > 3]
    terms.append(op.astype(op.iota(4) * 2**40, "float32") / 2**40)  # no index of 32 bits holds it
    total = sum(op.astype(term, "float32") for term in terms)
    return total * 0.1 @ table + op.take(table, op.argmax(x, axis=1), axis=0)


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.slow
def test_no_op_needs_a_math_library(target, tmp_path):
    require(*EMULATED[target][0])
    x, *params = var("x", ("n", 4)), var("w", (4, 4)), var("table", (4, 3))
    trainer = create(backbone([x], params, assorted(x, *params)), gs.optimizer.SGD(0.01))
    trainer.export_library(tmp_path, target)
    assert_close_run(tmp_path, target, trainer, [data(9), data(4)])


@pytest.mark.parametrize(
    ("target", "start", "machine"),
    [
        ("x86-64-v4", b"\x7fELF", 62),
        ("aarch64-linux-android", b"\x7fELF", 183),
        ("aarch64-linux-gnu:cortex-a76", b"\x7fELF", 183),
        ("arm64-apple-macos", b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01", None),
        ("x86_64-apple-macos", b"\xcf\xfa\xed\xfe\x07\x00\x00\x01", None),
    ],
)
def test_other_targets_build_with_no_compiler(target, start, machine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    create().export_library(tmp_path, target)
    code = (tmp_path / "model.o").read_bytes()
    assert code.startswith(start) and b"model_train_step" in code
    assert machine is None or code[18] == machine


def test_the_example_runs_and_its_state_comes_back(tmp_path):
    trainer = create()
    trainer.export_library(tmp_path, name="net")
    expected = {"CMakeLists.txt", "Makefile", "example.c", "net.h", "net.o", "net.state"}
    assert {path.name for path in tmp_path.iterdir()} == expected
    losses = [float(x) for x in re.findall(r"loss (\S+)", make(tmp_path))]
    assert len(losses) == 10 and losses[-1] < losses[0]
    trainer.load(tmp_path / "net.example.state")
    assert trainer.steps == 10


def test_any_names_give_valid_c_and_cpp_and_two_libraries_link_together(tmp_path):
    hostile = '*/ #error "no" /* ??/\n\\ $(shell false) é'
    x, z = var(hostile, ("int", "NULL", 2)), var("class", ("int", 2))
    w = var(hostile + "w", (2, 3))
    logits = (gs.op.sum(x, axis=1) + z) @ w
    create(backbone([x, z], [w], logits)).export_library(tmp_path, max_dims={"int": 2, "NULL": 3})
    assert "step 10" in make(tmp_path)
    fixed, v = var("loss", (2, 4)), var("v", (4, 3))
    create(backbone([fixed], [v], fixed @ v)).export_library(tmp_path / "other", name="Other")
    assert "step 10" in make(tmp_path / "other")
    (tmp_path / "both.cpp").write_text(
        '#include <cstdio>\n#include "model.h"\n#include "other/Other.h"\n'
        "static char scratch[OTHER_MAX_SCRATCH_BYTES + MODEL_MAX_DIM_INT_1];\n"
        "int main() { std::fputs(model_weight_name(0), stdout); "
        "return scratch[0] + (Other_scratch_bytes(nullptr, 1) != OTHER_MAX_SCRATCH_BYTES); }\n"
    )
    flags = ("-Wall", "-Wextra", "-pedantic", "-Werror", "-trigraphs")
    run("g++", *flags, "both.cpp", "model.o", "other/Other.o", "-o", "both", folder=tmp_path)
    assert run(str(tmp_path / "both")) == hostile + "w"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "a-b"}, "cannot be named"),
        ({"name": "../up"}, "cannot be named"),
        ({"name": "example"}, "is taken"),
        ({"target": "mips-linux"}, "unknown target"),
        ({"max_dims": {"m": 1}}, r"dimensions \['n'\]"),
        ({"max_dims": {"n": 0}}, "at least 1"),
        ({"max_dims": {"n": 2.5}}, "an integer"),
        ({"max_dims": 4}, "must be a dict"),
        ({"max_dims": {"n": 1 << 27}, "target": "wasm32-wasi"}, "32-bit target"),
        ({"max_dims": {"n": 1 << 70}}, "64-bit target"),
    ],
)
def test_a_refused_export_writes_nothing(arguments, words, tmp_path):
    with pytest.raises(gs.Error, match=words):
        create().export_library(tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_for_32_bits_is_refused(tmp_path):
    x, w = var("x", ("n", 1 << 15)), var("w", (1 << 15, 1 << 14))
    module = gs.SetupTrainer(
        gs.loss.MSELoss(), gs.optimizer.SGD(0.1), [gs.TensorType(("n", 1 << 14), "float32")] * 2
    )(backbone([x], [w], x @ w))
    # Zeroed pages that are never touched take no memory.
    trainer = gs.Trainer(module, gs.VirtualMachine(gs.compile(module), gs.cpu()), gs.cpu())
    with pytest.raises(MemoryError, match=r"2,147,483,\d+ bytes.*32-bit"):
        trainer.export_library(tmp_path, "cortex-m7")


def test_a_memory_limit_holds_at_max_dims(tmp_path):
    def exported(**options):
        torch.manual_seed(0)
        layers = [layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.Tanh())]
        trainer = imported(nn.Sequential(*layers), batches, gs.optimizer.SGD(0.1), **options)
        trainer.export_library(tmp_path, max_dims={str(trainer.inputs[0].shape[0]): 4096})
        sizes = re.findall(r"(?:STATE|SCRATCH)_BYTES (\d+)", (tmp_path / "model.h").read_text())
        return trainer, sum(map(int, sizes))

    batches = images((16,), (4096,))[:3]
    limit = exported()[1] * 9 // 10
    trainer, needed = exported(memory_limit=limit)
    assert needed <= limit
    assert_same_run(tmp_path, "native", trainer, batches)
    with pytest.raises(gs.Error, match="give max_dims"):
        trainer.export_library(tmp_path)


def test_a_failed_write_replaces_no_file(tmp_path):
    trainer = create()
    trainer.export_library(tmp_path)
    trainer.update(*data(4))
    before = (tmp_path / "model.state").read_bytes()
    with pytest.raises(gs.Error, match="already has"):
        trainer.export_library(tmp_path, overwrite=False)
    (tmp_path / "Makefile").unlink()
    (tmp_path / "Makefile").mkdir()
    with pytest.raises(gs.Error, match="not a regular file"):
        trainer.export_library(tmp_path)
    assert (tmp_path / "model.state").read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 6
    shutil.rmtree(tmp_path / "Makefile")
    trainer.export_library(tmp_path)
    assert (tmp_path / "model.state").read_bytes() != before


def test_exporting_again_keeps_the_files_that_are_the_users_own(tmp_path):
    trainer, example = create(), tmp_path / "example.c"
    (tmp_path / "Makefile").write_text("all:\n")
    with pytest.warns(UserWarning, match="kept your own Makefile") as caught:
        trainer.export_library(tmp_path)
    assert (tmp_path / "Makefile").read_text() == "all:\n" and caught[0].filename == __file__
    (tmp_path / "Makefile").unlink()
    trainer.export_library(tmp_path, name="net")
    edited = example.read_text().replace("step <= 10", "step <= 99")
    assert '"net.h"' in edited
    example.write_text(edited)
    with pytest.warns(UserWarning, match="kept your own example.c"):
        trainer.export_library(tmp_path)
    assert example.read_text() == edited and "model.o" in (tmp_path / "Makefile").read_text()
