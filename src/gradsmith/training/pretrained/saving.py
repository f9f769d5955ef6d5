"""Saving a trainer's weights as a folder for transformers or, if they are adapters, for PEFT."""

import json
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import FileError, PathLike, make_folder, writable
from gradsmith.ir import Array
from gradsmith.ir.routine import Role
from gradsmith.names import listed
from gradsmith.runtime.mapped import sources_of
from gradsmith.training.engine.engine import Engine
from gradsmith.training.engine.weights import export_weights, whole_weights
from gradsmith.training.files.tensors import write_tensors
from gradsmith.training.lora import SUFFIXES, without_adapters
from gradsmith.training.pretrained.folders import CONFIG
from gradsmith.training.pretrained.loading import without_progress_bars
from gradsmith.training.step.routines import WEIGHTS

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_MERGE = "pass merge=True to save the whole model"


def save(
    engine: Engine, folder: PathLike, described: str, alpha: float | None, merge: bool
) -> None:
    """`described` is the module's description of its model. Every rank calls it, and one writes."""
    description = json.loads(described)
    model, is_adapter = _skeleton(description), alpha is not None and not merge
    with engine.lock:
        if is_adapter:
            assert alpha is not None
            config, arrays = _adapter(engine, model, description, alpha)
        else:
            arrays = without_adapters(export_weights(engine, WEIGHTS), alpha)
    if engine.rank:
        return
    place = make_folder(folder)
    # transformers applies an adapter that it finds to the model beside it.
    if (place / (other := CONFIG if is_adapter else ADAPTER_CONFIG)).exists():
        raise FileError(
            f"{folder} has a {other}, and a model and an adapter cannot share a folder",
            hint="name another folder",
        )
    writable(place / (ADAPTER_CONFIG if is_adapter else CONFIG))
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=place) as name:
        draft = Path(name)
        if is_adapter:
            write_tensors(draft / ADAPTER_WEIGHTS, arrays, {"format": "pt"})
            (draft / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        else:
            _write_model(model, arrays, draft)
        _move_in(draft, place, engine)


def _move_in(draft: Path, place: Path, engine: Engine) -> None:
    sources = {s.path for array in engine.memory.mapped.values() for s in sources_of(array)}
    if any(Path(source).parent == place.resolve() for source in sources):
        raise FileError(
            f"{place} holds the base model that this trainer reads", hint="name another folder"
        )
    for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
        os.replace(file, place / file.name)


def _skeleton(description: Mapping[str, Any]) -> Any:
    """The model's modules, with no memory under their weights."""
    kind: Any = getattr(transformers, description["class"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise UnsupportedError(
            f"transformers has no class {description['class']}",
            hint="use copy_to(model), and then the model's own save_pretrained",
        )
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(description["config"]))
    if description["generation"]:
        model.generation_config = transformers.GenerationConfig.from_dict(description["generation"])
    return model


def _write_model(model: Any, arrays: Mapping[str, Array], folder: Path) -> None:
    own = model.state_dict(keep_vars=True)
    if missing := [name for name in own if name not in arrays]:
        raise InvalidValueError(f"the trainer has no value for {listed(missing)}")
    is_double = any(array.dtype == np.float64 for array in arrays.values())
    made: dict[int, torch.Tensor] = {}  # a tied weight is one array, and must stay one tensor
    for name, old in own.items():
        if id(array := arrays[name]) not in made:
            dtype = (np.float64 if is_double else np.float32) if old.is_floating_point() else None
            tensor = torch.from_numpy(np.ascontiguousarray(array, dtype).reshape(array.shape))
            is_parameter = isinstance(old, torch.nn.Parameter)
            made[id(array)] = torch.nn.Parameter(tensor, False) if is_parameter else tensor
        layer, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(layer), attribute, made[id(array)])
    with without_progress_bars():
        model.save_pretrained(folder)


def _adapter(
    engine: Engine, model: Any, description: Mapping[str, Any], alpha: float
) -> tuple[dict[str, Any], dict[str, Array]]:
    """PEFT's configuration and tensors. A layer that differs from the base's is saved whole."""
    entries = engine.having(WEIGHTS)
    factors = [x for x in entries if x.name.endswith(SUFFIXES)]
    changed = [x for x in entries if x.role is not Role.FROZEN or x.name in engine.rewritten]
    names = {name for x in changed if x not in factors for name in whole_weights(engine, x)}
    whole = _whole_layers(model, {*names, *description["new"]})
    inside = [n for n in model.state_dict() if n.startswith(tuple(f"{x}." for x in whole))]
    values = export_weights(engine, WEIGHTS, {*inside, *(x.name for x in factors)})

    arrays: dict[str, Array] = {}
    targets, rank = [], int(factors[0].type.shape[1])
    for weight in [n.removesuffix(SUFFIXES[0]) for n in values if n.endswith(SUFFIXES[0])]:
        if weight not in inside:
            layer = weight.removesuffix(".weight")
            pair = _in_peft_layout(model, weight, *(values.pop(weight + s) for s in SUFFIXES))
            arrays |= {f"{_PEFT_PREFIX}{layer}.{name}": array for name, array in pair.items()}
            targets.append(layer)
    if not targets:
        raise UnsupportedError("every layer that has an adapter is trained whole too", hint=_MERGE)
    merged = without_adapters(values, alpha)
    arrays |= {_PEFT_PREFIX + name: merged[name] for name in inside}
    config = {
        "peft_type": "LORA",
        "task_type": _task_of(model),
        "auto_mapping": {
            "base_model_class": type(model).__name__,
            "parent_library": "transformers",
        },
        "base_model_name_or_path": description["base"] or None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": targets,
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(isinstance(model.get_submodule(x), Conv1D) for x in targets),
        "inference_mode": True,
    }
    return config, arrays


def _whole_layers(model: Any, weights: Collection[str]) -> list[str]:
    """The outermost of the layers that hold `weights`, and those that PEFT would take for them."""
    layers = {name.rpartition(".")[0] for name in model.state_dict().keys() & weights}
    if "" in layers:
        raise UnsupportedError("PEFT cannot save a weight that is in no layer", hint=_MERGE)
    every = [name for name, _ in model.named_modules(remove_duplicate=False)]
    layers = {name for name in every if name.endswith(tuple(layers))}
    return sorted(x for x in layers if not x.startswith(tuple(f"{each}." for each in layers)))


def _in_peft_layout(model: Any, weight: str, a: Array, b: Array) -> dict[str, Array]:
    """Our factors follow the weight's layout. PEFT's A is always the one that meets the input."""
    path, _, attribute = weight.rpartition(".")
    layer = model.get_submodule(path) if attribute == "weight" else None
    if isinstance(layer, torch.nn.Linear):
        return {"lora_A.weight": b, "lora_B.weight": a}
    if isinstance(layer, Conv1D):
        return {"lora_A.weight": a.T, "lora_B.weight": b.T}
    if isinstance(layer, torch.nn.Embedding):
        return {"lora_embedding_A": a.T, "lora_embedding_B": b.T}
    if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d) and layer.groups == 1:
        filters = b.reshape(len(b), *layer.weight.shape[1:])
        mixing = a.reshape(*a.shape, *[1] * len(layer.kernel_size))
        return {"lora_A.weight": filters, "lora_B.weight": mixing}
    raise UnsupportedError(f"PEFT has no adapter for {weight}", hint=_MERGE)


def _task_of(model: Any) -> str | None:
    """Only the tasks for which PEFT expects no weights of a head."""
    tasks = {
        "CAUSAL_LM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "SEQ_2_SEQ_LM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    }
    config = type(model.config)
    return next((t for t, of in tasks.items() if of.get(config, None) is type(model)), None)
