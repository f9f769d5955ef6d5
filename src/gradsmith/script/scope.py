"""What names mean in a script, and what may be reached from them with a dot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from gradsmith.errors import ScriptError
from gradsmith.ir import Array, Expr, TensorType, TupleType
from gradsmith.ops.definition import Op
from gradsmith.ops.namespace import Namespace
from gradsmith.script.limits import Budget
from gradsmith.script.source import ScriptText

BUILTINS: Mapping[str, Any] = {"float": float, "int": int, "len": len, "max": max, "min": min}

_FIELDS: Mapping[type, tuple[str, ...]] = {
    Expr: ("type", "struct_info", "shape", "dtype", "ndim"),
    TensorType: ("shape", "dtype", "ndim"),
    TupleType: ("fields",),
}


@dataclass(frozen=True)
class Members:
    """Something with a closed set of attributes, such as the module that a function is in."""

    name: str
    find: Callable[[str], Any]

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class AttributeArray:
    """What `R.array` gives. One that is filled may be vast, so only an attribute can hold it."""

    data: Array

    def __repr__(self) -> str:
        return "R.array(...), which is for attributes; use R.const"


@dataclass
class Context:
    """What one parse shares. Only in Python, where the user's program runs anyway, may a script
    read the attributes of objects that are not ours."""

    source: ScriptText
    in_python: bool
    budget: Budget = field(default_factory=Budget)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Members):
            return owner.find(name)
        if isinstance(owner, Expr) and name == "astype":
            return owner.astype
        for kind, names in _FIELDS.items():
            if isinstance(owner, kind):
                if name not in names:
                    raise ScriptError(f"{owner!r} has {', '.join(names)}, but no {name}")
                return getattr(owner, name)
        try:
            if isinstance(owner, ModuleType) and owner.__name__.startswith("gradsmith.script."):
                return word_of(owner, name)
            if name.startswith("_") or not (self.in_python or isinstance(owner, Namespace)):
                what = owner.name if isinstance(owner, Op) else f"{owner!r:.80}"
                raise ScriptError(f"a script cannot read the attribute {name} of {what}")
            return getattr(owner, name)
        except AttributeError as error:
            raise ScriptError(str(error)) from None


def word_of(dialect: ModuleType, name: str) -> Any:
    """A public name of `I`, `R` or `T`, and never something that its file happens to import."""
    if name in dialect.__all__:
        return getattr(dialect, name)
    others = vars(dialect).get("__getattr__")
    if others is None:
        raise ScriptError(f"{dialect.__name__} has no {name}; it has {', '.join(dialect.__all__)}")
    return others(name)
