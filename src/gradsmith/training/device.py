"""A trainer on its way to a device and back."""

from gradsmith.training.checkpoint import Checkpoint, read_checkpoint
from gradsmith.training.engine import Engine
from gradsmith.training.files import PathLike


def read_saved(engine: Engine, path: PathLike) -> Checkpoint:
    return read_checkpoint(path)
