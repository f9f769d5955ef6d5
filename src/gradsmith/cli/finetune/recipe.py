"""The options that decide what a run learns, which its folder keeps for resuming."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, get_type_hints

from gradsmith.errors import InvalidValueError
from gradsmith.files import reading, write_text

CHECKPOINT, _RECIPE = "checkpoint.safetensors", "finetune.json"
# With another of these, the checkpoint would not fit, or its held-out examples would be trained on.
_FIXED = ("quantize", "rank", "alpha", "layers", "accumulate", "holdout", "seed", "max_length")


class Recipe(NamedTuple):
    quantize: str
    epochs: int
    batch_size: int
    accumulate: int
    lr: float
    rank: int
    alpha: float | None
    layers: list[str] | None
    max_length: int
    validation: str | None
    holdout: float
    seed: int

    def check(self) -> None:
        for name in ("lr", "alpha"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InvalidValueError(f"--{name} must be a positive number, not {value}")
        if math.isnan(self.holdout):
            raise InvalidValueError("--holdout must be a share of the examples, such as 0.05")

    def save(self, folder: Path) -> None:
        write_text(folder / _RECIPE, json.dumps(self._asdict(), indent=2) + "\n")


def check_folder(folder: Path, resume: bool, force: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InvalidValueError(f"{folder} is not a folder")
    if (folder / "config.json").exists():
        raise InvalidValueError(f"{folder} holds a model", hint="name another folder with -o")
    if resume and not (folder / CHECKPOINT).exists():
        raise InvalidValueError(f"{folder} has no {CHECKPOINT} to resume from")
    # A run that ended before its first step leaves only its options.
    taken = folder.exists() and any(each.name != _RECIPE for each in folder.iterdir())
    if taken and not (resume or force):
        raise InvalidValueError(
            f"{folder} is not empty", hint="pass --resume to carry on, or --force to overwrite it"
        )


def resumed(folder: Path, recipe: Recipe, given: Collection[str]) -> Recipe:
    """The options of the run in `folder`, with those of `recipe` that were `given` anew."""
    with reading(folder / _RECIPE) as path:
        try:
            stored = Recipe(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            stored = None
    kinds = get_type_hints(Recipe) | {"layers": list | None}
    if stored is None or not all(isinstance(getattr(stored, x), kinds[x]) for x in kinds):
        raise InvalidValueError(f"{path} does not hold the options of a run")
    for name in _FIXED:
        if name in given and getattr(recipe, name) != getattr(stored, name):
            raise InvalidValueError(
                f"the run in {folder} has {name} = {getattr(stored, name)}, which cannot change",
                hint="leave that option out, or start another run",
            )
    return stored._replace(**{name: getattr(recipe, name) for name in given})
