"""The words of the script language that mean something only to its parser."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gradsmith.errors import ScriptError
from gradsmith.ir import Dim, Shape
from gradsmith.ir.dims import Bounded
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.types import as_shape
from gradsmith.ops.attributes import text
from gradsmith.ops.definition import Op, find_op

Marked = TypeVar("Marked", bound=Callable[..., Any])

_keywords: dict[int, str] = {}


def keyword(name: str) -> Callable[[Marked], Marked]:
    """Make a function the keyword `name`, which the parser knows under any alias."""

    def mark(function: Marked) -> Marked:
        _keywords[id(function)] = name
        return function

    return mark


def keyword_of(value: Any) -> str | None:
    return _keywords.get(id(value))


def only_in_scripts(name: str, doc: str) -> Callable[..., Any]:
    def form(*args: Any, **kwargs: Any) -> Any:
        raise ScriptError(f"{name} has a meaning only inside a script function")

    form.__name__, form.__doc__ = name.partition(".")[2], doc
    return keyword(name)(form)


dataflow = only_in_scripts("R.dataflow", "`with R.dataflow():` is a block of local variables.")
output = only_in_scripts("R.output", "Ends a dataflow block, naming what stays visible after it.")
func_attr = only_in_scripts("R.func_attr", "Sets the function's attributes from a dict.")


@keyword("T.int64")
def int64(value: Any = None) -> Dim:
    """`n = T.int64()` names the parameters' dimension `n`, and `T.int64(3)` is the size 3."""
    if value is None:
        raise ScriptError("T.int64() names a dimension only inside a script function")
    return as_dim(value)


def bounded(name: str, bound: Any) -> Dim:
    """The size, of at most `bound`, that an op with `defines=name` finds at run time."""
    return Bounded(text(name), as_dim(bound)).dim


@keyword("I.module_attrs")
def module_attrs(attrs: Mapping[str, Any]) -> None:
    """Sets the module's attributes. Python runs a class's body, so this must be callable."""


def shape(values: Any) -> Shape:
    """A list of dimensions, for an op that takes a shape."""
    return as_shape(values)


def op(name: str) -> Op:
    """The op of that name, for one that `R.<name>` cannot spell."""
    return find_op(name)
