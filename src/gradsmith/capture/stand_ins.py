"""Objects that the traced function finds in the place of its own."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

APPENDING = ("append", "extend")
LOGGING = (
    "debug", "info", "warning", "warn", "error", "exception", "critical", "log", "info_once",
    "warning_once", "warning_advice",
)  # fmt: skip
# The objects that only report, by the module and the name of their class, with their methods.
REPORTERS = {
    ("logging", "Logger"): LOGGING,
    ("logging", "LoggerAdapter"): LOGGING,
    ("tqdm.std", "tqdm"): (
        "update", "set_postfix", "set_postfix_str", "set_description", "set_description_str",
        "refresh", "write",
    ),
    ("torch.utils.tensorboard.writer", "SummaryWriter"): (
        "add_scalar", "add_scalars", "add_histogram", "add_image", "add_images", "add_text",
        "flush",
    ),
}  # fmt: skip
# Native code keeps the contents of these, where no guard sees them change.
SEALED = {
    ("array", "array"), ("builtins", "memoryview"), ("_ctypes", "_CData"), ("mmap", "mmap"),
    ("pandas.core.generic", "NDFrame"),
}  # fmt: skip


def class_names(value: Any) -> list[tuple[str, str]]:
    """These tell an object's classes without importing their libraries."""
    return [(each.__module__, each.__name__) for each in type(value).__mro__]


class Sink:
    """Takes calls of some methods, which are made after the step. Nothing can be read from it."""

    def __init__(
        self,
        methods: Collection[str],
        deferred: Callable[[str], Any],
        read: Callable[[str], Any],
    ) -> None:
        self._methods, self._deferred, self._read = methods, deferred, read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._deferred(name) if name in self._methods else self._read(name)

    def __iadd__(self, items: Any) -> "Sink":
        self.extend(items)
        return self

    def __len__(self) -> int:
        return int(self._read("__len__")())

    def __getitem__(self, index: Any) -> Any:
        return self._read("__getitem__")(index)

    def __repr__(self) -> str:
        return str(self._read("__repr__")())


class Poison:
    """A value that a trace cannot know or must not touch. Any use of it calls `refuse`."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, cls))._refuse()


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_USES = (
    "neg", "bool", "float", "int", "index", "repr", "format", "getitem", "iter", "lt", "le", "gt",
    "ge", "eq", "ne", "reduce_ex", "next", "len", "enter", "exit", "setitem",
)  # fmt: skip
for _name in (*_USES, *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(Poison, f"__{_name}__", lambda self, *_: self._refuse())
