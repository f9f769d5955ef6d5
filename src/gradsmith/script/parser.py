"""`parse`: the text of a script, read as a module or a function."""

import ast
from collections.abc import Mapping
from typing import Any

from gradsmith.errors import ScriptError
from gradsmith.ir import TensorType, const
from gradsmith.ops import op
from gradsmith.script import ir, relax, tir
from gradsmith.script.definitions import ModuleReader, decoration, read_function
from gradsmith.script.expressions import Evaluator
from gradsmith.script.functions import is_remark
from gradsmith.script.scope import Context, Members
from gradsmith.script.source import ScriptText

__all__ = ["ir", "parse", "relax", "tir"]

_DIALECTS = {"I": ir, "R": relax, "T": tir}
_SCRIPT = {**_DIALECTS, "ir": ir, "relax": relax, "tir": tir, "ir_module": ir.ir_module}
# All that an import line can reach. It only gives these other names: nothing is imported.
_IMPORTABLE: Mapping[str, Any] = {
    "gradsmith.op": op,
    "gradsmith.const": const,
    "gradsmith.TensorType": TensorType,
    "gradsmith.TensorStructInfo": TensorType,
    **{f"gradsmith.script.{name}": value for name, value in _SCRIPT.items()},
    **{f"gradsmith.script.parser.{name}": value for name, value in _SCRIPT.items()},
}
_PACKAGES = ("gradsmith", "gradsmith.script", "gradsmith.script.parser")


def parse(text: str | bytes, filename: str = "<script>") -> Any:
    """The `IRModule` or the lone `Function` that `text` defines. `filename` is for errors.

    The text is read, never executed. Beside its one definition it may have import lines,
    assignments of constants and loop functions.
    """
    source = ScriptText.from_text(text, str(filename))
    context = Context(source, in_python=False)
    names: dict[str, Any] = {**_SCRIPT, "gs": _imported("gradsmith")}
    evaluator = Evaluator(context, names)
    defined = loops = None
    for node in source.tree.body:
        with source.at(node):
            match node:
                case ast.Import() | ast.ImportFrom():
                    names |= _import(node)
                case ast.Assign([ast.Name(name)], value):
                    names[name] = evaluator.value(value)
                case ast.FunctionDef(name) if decoration(evaluator, node)[0] == "T.prim_func":
                    loops = read_function(context, names, node, *decoration(evaluator, node))
                    names[name] = loops
                case ast.ClassDef() | ast.FunctionDef() if defined is not None:
                    raise ScriptError("a script defines one module or one function, not several")
                case ast.ClassDef():
                    decoration(evaluator, node)
                    defined = ModuleReader(context, names, node).read()
                case ast.FunctionDef():
                    defined = read_function(context, names, node, *decoration(evaluator, node))
                case _ if not is_remark(node):
                    raise ScriptError("a script has only imports, constants and one definition")
    if defined is None and loops is None:
        raise ScriptError("the script defines no module and no function", where=source.filename)
    return loops if defined is None else defined


def _imported(path: str) -> Any:
    if path in _PACKAGES:
        return Members(path, lambda name: _imported(f"{path}.{name}"))
    if path not in _IMPORTABLE:
        raise ScriptError(f"a script cannot use {path}")
    return _IMPORTABLE[path]


def _import(node: ast.Import | ast.ImportFrom) -> dict[str, Any]:
    """The names that an import line defines. Those of other packages stay undefined."""
    paths = {}
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        else:
            top = alias.name.partition(".")[0]
            paths[alias.asname or top] = alias.name if alias.asname else top
    known = {name: path for name, path in paths.items() if path in _IMPORTABLE or path in _PACKAGES}
    return {name: _imported(path) for name, path in known.items()}
