"""PyTorch's failures to trace as short errors, without its logs and its names for unknowns."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.branches import USE_WHERE
from gradsmith.frontends.torch.frames import line_of

FROM_DATA = re.compile(r"\bz?uf?\d")  # PyTorch's names for numbers read from tensors
_ON_DATA = ("GuardOnDataDependentSymNode", "DataDependentOutputException")
USE_BACKEND = (
    'train torch.compile(model, backend="gradsmith"), which leaves such calls to Python and '
    "compiles the rest"
)


class DataDependenceError(UnsupportedError):
    """The traced code wants the value of a tensor, and the tracer has only its shape."""


def depends_on_data(error: Exception) -> bool:
    return type(error).__name__ in _ON_DATA or "data-dependent" in str(error)


def untraceable(error: Exception) -> UnsupportedError:
    reason = next(iter(str(error).strip().splitlines()), "")
    if ".numpy()" in reason:
        return UnsupportedError(
            "the model hands a tensor to NumPy or SciPy, which a compiled step cannot call",
            where=line_of(error),
            hint=USE_BACKEND,
        )
    if depends_on_data(error) or FROM_DATA.search(reason):
        return DataDependenceError(
            "the model cannot be traced: its Python uses a number or a size that depends on the "
            "values of a tensor",
            where=line_of(error),
            hint=f"keep the value in a tensor, without item(), int() or tolist(); {USE_WHERE}",
        )
    return UnsupportedError(
        f"torch.export cannot trace the model: {type(error).__name__}: {reason}",
        where=line_of(error),
        hint="the model must run on the example, at any batch size",
    )


@contextmanager
def without_torch_logs() -> Iterator[None]:
    """PyTorch logs a traceback for errors that it then raises, and that we handle or reword."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING  # which shows only if TORCH_LOGS asks for it

    names = [name for name in logging.root.manager.loggerDict if name.split(".")[0] == "torch"]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)
