"""What a module remembers of the PyTorch model that it was imported from."""

import dis
import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradsmith.frontends.backbone import ANY_KEY, TRANSFORMERS, UNTRACED


def attributes_of(model: Any, example: Any) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        return {}
    attrs: dict[str, Any] = {UNTRACED: tuple(_keywords(model, example).items())}
    library, kind = sys.modules.get("transformers"), type(model)
    is_theirs = library is not None and kind.__module__.startswith("transformers.models.")
    if is_theirs and hasattr(model, "save_pretrained"):
        attrs[TRANSFORMERS] = json.dumps(description_of(model))
    return attrs


def description_of(model: Any) -> dict[str, Any]:
    """All that it takes to save a transformers model, but for its weights."""
    generation = getattr(model, "generation_config", None)
    return {
        "class": type(model).__name__,
        "base": model.name_or_path,
        "config": json.loads(model.config.to_json_string()),
        "generation": generation and json.loads(generation.to_json_string()),
        "new": [],  # the weights that the base lacks
    }


def _keywords(model: torch.nn.Module, example: Any) -> dict[str, str]:
    """The keywords that `forward` would use, each with the text of its value in the trace."""
    unwrap = getattr(type(model), "get_base_model", None)  # PEFT's wrappers pass everything on
    inner = unwrap(model) if unwrap else model
    forward = inspect.unwrap(inner.forward)
    try:
        parameters = inspect.signature(inner.forward).parameters
    except (TypeError, ValueError):
        return {ANY_KEY: ""}
    values: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if not _is_read(name, forward) or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            values |= dict.fromkeys(_further_keywords(parameter.annotation, inner))
        else:
            values[name] = parameter.default
    if isinstance(example, Mapping):
        values |= example
    elif isinstance(example, tuple | list):
        values |= zip(parameters, example, strict=False)
    return {k: repr(v) if type(v) in (bool, int, float, str) else "" for k, v in values.items()}


def _is_read(name: str, function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or name in code.co_cellvars or {"locals", "vars"} & set(code.co_names):
        return True
    loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
    return any(name in (each if isinstance(each, tuple) else [each]) for each in loads)


def _further_keywords(annotation: Any, model: Any) -> Iterator[str]:
    """What `**kwargs` may hold: the keys that it declares, or else anything."""
    declared = next(iter(typing.get_args(annotation)), None)
    is_transformers = type(model).__module__.startswith("transformers.")
    yield from getattr(declared, "__annotations__", () if is_transformers else [ANY_KEY])
    if is_transformers:  # they are handed on to its loss
        yield from ("num_items_in_batch", "ignore_index", "shift_labels")
