"""Models of the transformers library: loading them from their files, and saving them."""

from typing import Any

from gradsmith.files import PathLike
from gradsmith.frontends.dynamic import Dynamic
from gradsmith.frontends.extras import require_extra
from gradsmith.ir import IRModule

__all__ = ["from_pretrained"]


def from_pretrained(
    name_or_folder: PathLike,
    example_batch: Any,
    dynamic: Dynamic | None = None,
    quantize: str | None = None,
    *,
    model_class: Any = None,
    revision: str | None = None,
    **config: Any,
) -> IRModule:
    """A module for a transformers model, in train mode, whose weights stay in their files.

    example_batch: the arguments to trace it with, as for `from_torch`.
    dynamic: as for `from_torch`. By default the length of sequences of tokens is symbolic too.
    quantize: "int8" or "int4" applies `Quantize` to the weights that the files hold.
    model_class: such as `AutoModelForSequenceClassification`, if not the files' own architecture.
    revision: the branch, tag or commit of a model on the Hugging Face Hub.
    config: changes to its configuration, such as `num_labels=3`.
    """
    require_extra("transformers", "Hugging Face")
    require_extra("torch", "PyTorch")
    from gradsmith.training.pretrained.loading import load

    return load(name_or_folder, example_batch, dynamic, quantize, model_class, revision, config)
