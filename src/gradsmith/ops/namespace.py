"""The registry as attributes: `gs.op.nn.relu` and `R.nn.relu` are the op named "nn.relu"."""

from typing import Any

from gradsmith.ops.definition import registered_ops


class Namespace:
    """The ops whose names start with `prefix`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            path = self._prefix + name
            if (found := registered_ops().get(path)) is not None:
                # A user's op may be defined again, and ours may not.
                return vars(self).setdefault(name, found) if found.builtin else found
            if name in dir(self):  # a group: kept, since listing the registry is slow
                return vars(self).setdefault(name, Namespace(f"{path}."))
        raise AttributeError(f"there is no op named {self._prefix + name!r}")

    def __dir__(self) -> list[str]:
        names = (name for name in registered_ops() if name.startswith(self._prefix))
        return sorted({name.removeprefix(self._prefix).partition(".")[0] for name in names})
