"""Importing a transformers model without reading its weights.

transformers does the loading, so that renamed, tied, merged and missing weights come out as they
do there. It is handed tensors that are mapped from the files, and that it cannot convert.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.files import PathLike
from gradsmith.frontends.backbone import TRANSFORMERS
from gradsmith.frontends.dynamic import Dynamic
from gradsmith.frontends.torch import from_torch
from gradsmith.frontends.torch.attributes import description_of
from gradsmith.frontends.torch.stand_ins import stand_in_for
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.ir import Array, IRModule
from gradsmith.names import suggestion
from gradsmith.training.pretrained.folders import (
    GENERATION,
    StoredTensor,
    first_line,
    folder_of,
    stored_tensors,
)
from gradsmith.training.quantize.transform import Quantize


def load(
    name: PathLike,
    example: Any,
    dynamic: Dynamic | None,
    quantize: str | None,
    model_class: Any,
    revision: str | None,
    changes: Mapping[str, Any],
) -> IRModule:
    quantizing = None if quantize is None else Quantize(quantize)
    module, new = _imported(name, folder_of(name, revision), example, dynamic, model_class, changes)
    if quantizing is None:
        return module
    # Only the files' weights: a new head has yet to be trained.
    frozen = {n: replace(x, role="frozen") for n, x in module.weights.items() if n not in new}
    smaller = quantizing(module.with_weights({**module.weights, **frozen}))
    return smaller.with_weights({n: module.weights.get(n, x) for n, x in smaller.weights.items()})


def _imported(
    name: PathLike,
    folder: Path,
    example: Any,
    dynamic: Dynamic | None,
    model_class: Any,
    changes: Mapping[str, Any],
) -> tuple[IRModule, list[str]]:
    """The module, and the weights that the files lack. The PyTorch model does not outlive it."""
    config = read_config(folder, changes)
    model, new = _model(class_for(config, model_class), config, folder)
    if dynamic is None and isinstance(example, Mapping):
        dynamic = _lengths(example, config.is_encoder_decoder)
    module = from_torch(model.train(), example, dynamic)
    base = os.path.abspath(name) if os.path.isdir(name) else str(name)
    description = description_of(model) | {"base": base, "new": new}
    return module.with_attr(TRANSFORMERS, json.dumps(description)), new


def read_config(folder: Path, changes: Mapping[str, Any]) -> Any:
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **changes
        )
    except Exception as error:  # its validators have error classes of their own
        raise InvalidValueError(
            f"transformers cannot read the configuration in {folder}: {first_line(error)}"
        ) from error
    for name in changes.keys() & unused.keys():
        raise InvalidValueError(
            f"the configuration has no setting {name}", hint=suggestion(name, config.to_dict())
        )
    if getattr(config, "quantization_config", None):
        raise UnsupportedError(
            f"the weights in {folder} are in another library's quantized format",
            hint='name the model that they were made from, and pass quantize="int4"',
        )
    return config


def class_for(config: Any, chosen: Any) -> Any:
    """The class `chosen`, what it resolves to if it is an Auto class, or the config's own."""
    if chosen is None:
        chosen = getattr(transformers, next(iter(config.architectures or ()), "?"), None)
        if chosen is None:
            raise InvalidValueError(
                f"transformers has no architecture {config.architectures}",
                hint="pass model_class, such as transformers.AutoModelForCausalLM",
            )
    if (classes := getattr(chosen, "_model_mapping", None)) is not None:
        if type(config) not in classes:
            raise InvalidValueError(f"{chosen.__name__} has no {config.model_type} model")
        chosen = classes[type(config)]
        chosen = chosen[0] if isinstance(chosen, tuple | list) else chosen
    if not (isinstance(chosen, type) and issubclass(chosen, transformers.PreTrainedModel)):
        raise InvalidTypeError(f"model_class is a model class of transformers, not {chosen!r:.80}")
    return chosen


class _Unconverted(torch.Tensor):
    """A tensor that stays in its file when the loader asks for it in float32."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self if index is ... else super().__getitem__(index)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self.as_subclass(torch.Tensor)


def _as_tensor(stored: StoredTensor) -> torch.Tensor:
    array, dtype = stored.array, getattr(torch, stored.array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    data = stored.private if array.flags.aligned else stored.private.copy()
    tensor = torch.frombuffer(data, dtype=dtype).view(array.shape)
    return tensor.as_subclass(_Unconverted) if dtype.is_floating_point else tensor


@contextmanager
def without_progress_bars() -> Iterator[None]:
    logging = transformers.utils.logging
    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            logging.enable_progress_bar()


def _model(kind: Any, config: Any, folder: Path) -> tuple[Any, list[str]]:
    """The model in float32, with stand-ins for its parameters, and the weights that are new."""
    stored = list(stored_tensors(folder))
    tensors = {each.name: _as_tensor(each) for each in stored}
    in_files = {_place(tensors[each.name]): each.array for each in stored}
    try:
        with without_progress_bars():
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=dict(tensors),
                dtype=torch.float32,
                output_loading_info=True,
            )
        if model.can_generate() and (folder / GENERATION).exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:
        raise InvalidValueError(
            f"transformers cannot load {folder} as a {kind.__name__}: {first_line(error)}"
        ) from error
    new = sorted(report["missing_keys"])
    if all(name in new for name, _ in model.named_parameters()):
        raise InvalidValueError(f"{folder} has none of the weights of a {kind.__name__}")

    def array_of(parameter: torch.Tensor) -> Array:
        is_as_stored = _place(parameter) in in_files and not parameter._version
        return in_files[_place(parameter)] if is_as_stored else view_of(parameter).copy()

    stand_in_for({x: array_of(x) for x in model.parameters() if x.is_floating_point()})
    for buffer in model.buffers():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = buffer.float()
    return model, new


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _lengths(example: Mapping[str, Any], has_decoder: bool) -> Dynamic:
    """Names for the axes that run along tokens, since a collator pads each batch to its own."""
    shapes = {name: tuple(x.shape) for name, x in example.items() if getattr(x, "ndim", 0) == 2}
    decoder = [n for n in shapes if has_decoder and (n == "labels" or n.startswith("decoder_"))]
    found: dict[str, dict[int, str | None]] = {name: {1: "target_seq"} for name in decoder}
    for name in shapes.keys() - found.keys():
        # Floating labels are a score for each class, which may be as many as the tokens.
        is_scores = name == "labels" and "float" in str(example[name].dtype)
        if shapes[name] == shapes.get("input_ids") and not is_scores:
            found[name] = {1: "seq"}
    return dict(sorted(found.items()))
