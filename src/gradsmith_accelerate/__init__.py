"""Lets Accelerate, on which transformers' Trainer runs, take the backend "gradsmith".

Accelerate takes only the backends on a list of its own, and reads that before PyTorch looks for
others. So PyTorch calls `install` as it is imported, by an entry point. This package stands apart
from gradsmith, so that such a call costs next to nothing.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HOME, _NAME = "accelerate.utils.dataclasses", "GRADSMITH"


def install() -> None:
    """Add the backend to Accelerate's list, now or as soon as that is imported."""
    if _HOME in sys.modules:
        _add_backend(sys.modules[_HOME])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _add_backend(home: ModuleType) -> None:
    backends: Any = getattr(home, "DynamoBackend", None)
    if backends is not None and issubclass(backends, str) and _NAME not in backends.__members__:
        member = str.__new__(backends, _NAME)  # an enum has no public way to gain a member
        vars(member).update(_name_=_NAME, _value_=_NAME)
        type.__setattr__(backends, _NAME, member)
        tables: Any = vars(backends)
        tables["_member_map_"][_NAME] = tables["_value2member_map_"][_NAME] = member


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_add(module: ModuleType) -> None:
                run(module)
                if module.__name__ == _HOME:  # an archive has one loader for all its modules
                    _add_backend(module)

            loader.exec_module = run_and_add
        return spec
