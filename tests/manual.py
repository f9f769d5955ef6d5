"""Runs the Python examples of a page, in order and in one namespace: `python -m tests.manual PAGE`.

An example that is a fragment gets the names and files that it assumes from a function here.
"""

import os
import re
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

import gradsmith as gs
from tests.training.models import backbone, classifier, data, mlp, var

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
LANGUAGES = {"python", "sh", "text", "c", "llvm", "toml", "yaml", "json"}
SETUPS = {}


def examples(page):
    """Every block must name a known language, so that none is passed over by a slip."""
    fenced = r"(?ms)^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1"
    blocks = re.findall(fenced, page.read_text(encoding="utf-8"))
    for _, language, code in blocks:
        assert language in LANGUAGES, f"{page.name} must say the language of:\n{code}"
    return [textwrap.dedent(code) for _, language, code in blocks if language == "python"]


def run(page):
    """The names that the examples leave. They write their files into the current directory."""
    names, setups = {}, dict(SETUPS.get(page.name, {}))
    with tempfile.TemporaryDirectory() as folder:
        for number, code in enumerate(examples(page), 1):
            for phrase in [phrase for phrase in setups if phrase in code]:
                names |= setups.pop(phrase)()
            path = Path(folder, f"example_{number}.py")  # scripts are parsed from their source
            path.write_text(code, encoding="utf-8")
            exec(compile(code, path, "exec"), names)
    assert not setups, f"no example of {page.name} has {list(setups)}"
    return names


def before(page, phrase=""):
    """Call the function before the page's first example that has `phrase`, and use its names."""

    def register(setup):
        SETUPS.setdefault(page, {})[phrase] = setup
        return setup

    return register


@before("checkpoints.md")
@before("distributed.md")
@before("memory.md")
@before("optimizers.md")
@before("training.md")
def a_classifier():
    x, y = data(8)
    arrays = {"x": x, "y": y, "xs": x, "ys": y, "test_xs": x, "test_ys": y}
    parts = {"loss": gs.loss.CrossEntropyLoss(), "optimizer": gs.optimizer.Adam(0.01)}
    return {"gs": gs, "backbone": mlp(), **parts, **arrays}


@before("optimizers.md", "trainer.lr")
def a_trainer():
    return {"trainer": classifier(gs.optimizer.Adam(0.01), clip_norm=1.0)}


@before("checkpoints.md", "trainer.save")
def a_checkpoint():
    trainer = classifier(gs.optimizer.Adam(0.01))
    return {"trainer": trainer, "os": os, "path": "run.safetensors", "module": mlp()}


@before("training.md", "SetupTrainer")
def ten_classes():
    x, weight = var("x", ("n", 4)), var("weight", (4, 10))
    return {"backbone": backbone([x], [weight], x @ weight)}


@before("distributed.md", "R.shard")
def a_scripts_variables():
    from gradsmith.script import R

    return {"R": R, "x": var("x", ("n", 4)), "up": var("up", (4, 8)), "down": var("down", (8, 4))}


@before("exporting.md", "trained.state")
def a_devices_state():
    shutil.copy("out/model.state", "out/trained.state")  # export/test_examples.py runs the device
    return {}


@before("fine-tuning.md")
def a_model_with_projections():
    import torch

    model = torch.nn.Sequential()
    model.attention = torch.nn.Sequential()
    model.attention.q_proj, model.attention.v_proj = torch.nn.Linear(4, 8), torch.nn.Linear(8, 8)
    model.classifier = torch.nn.Linear(8, 3)
    x, y = data(8)
    names = {"torch": torch, "model": model, "inputs": x, "targets": y}
    return a_classifier() | names | {"backbone": gs.from_torch(model, (torch.from_numpy(x),))}


@before("fine-tuning.md", "from_pretrained")
def a_pretrained_model():
    from tests.training.pretrained.models import tokens, write_llama

    return {"name_or_folder": write_llama("base"), "loader": [tokens()]}


@before("onnx.md")
def an_onnx_file():
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        linear (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, weight) }""")
    weight = onnx.numpy_helper.from_array(np.ones((4, 3), "float32"), "weight")
    model.graph.initializer.append(weight)
    onnx.save(model, "model.onnx")
    return a_classifier()


@before("pytorch.md", "input_ids")
def a_language_model():
    import torch

    from tests.frontends.torch.test_architectures import gpt2

    return {"model": gpt2(), "ids": torch.randint(5, (2, 6))}


if __name__ == "__main__":
    run(Path(sys.argv[1]))
