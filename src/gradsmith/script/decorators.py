"""`@I.ir_module` and `@R.function`: they find the decorated source and hand it to the parser."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from gradsmith.errors import Error, InvalidTypeError, ScriptError
from gradsmith.script import forms
from gradsmith.script.definitions import DecoratorOptions, ModuleReader, read_function
from gradsmith.script.expressions import Evaluator
from gradsmith.script.scope import Context
from gradsmith.script.source import first_line, python_source


@forms.keyword("I.ir_module")
def ir_module(cls: Any = None, /, **options: Any) -> Any:
    """Make an `IRModule` of a class of `@R.function`s."""
    DecoratorOptions.of(options)
    if cls is None:
        return lambda cls: _read_class(cls, sys._getframe(1))
    return _read_class(cls, sys._getframe(1))


@forms.keyword("R.function")
def function(definition: Any = None, /, **options: Any) -> Any:
    """Make a `Function` of a Python definition, which is read and never run.

    For names that Python cannot spell, `name` gives the function's, and `names` maps identifiers
    to those of parameters and dimensions.
    """
    return _decorate("R.function", definition, DecoratorOptions.of(options))


@forms.keyword("T.prim_func")
def prim_func(definition: Any = None, /, **options: Any) -> Any:
    """Make a loop function, for `R.call_tir`, of a Python definition."""
    return _decorate("T.prim_func", definition, DecoratorOptions.of(options))


def _decorate(word: str, definition: Any, options: DecoratorOptions) -> Any:
    """Do the work of a function's decorator, called from where the function is defined."""
    if definition is None:
        return lambda definition: _read_function(word, definition, options, sys._getframe(1))
    return _read_function(word, definition, options, sys._getframe(2))


def _read_function(word: str, definition: Any, options: DecoratorOptions, frame: FrameType) -> Any:
    if not inspect.isfunction(definition):
        raise InvalidTypeError(f"@{word} decorates a function, not {definition!r:.80}")
    code = definition.__code__
    context = Context(python_source(code.co_filename, definition.__globals__), in_python=True)
    place = (code.co_name, code.co_firstlineno)
    for node, parent in context.source.definitions:
        if isinstance(node, ast.FunctionDef) and (node.name, first_line(node)) == place:
            if _is_module(context, parent, frame):
                return definition  # it may call its siblings, so it is read with them
            own = frame.f_globals is definition.__globals__
            names = _scope(frame, [definition]) if own else _closure(definition)
            return read_function(context, {**definition.__globals__, **names}, node, word, options)
    raise _lost(code.co_name, code.co_filename)


def _is_module(context: Context, node: ast.AST, frame: FrameType) -> bool:
    """Whether `node`, whose body `frame` is running, is a class under `@I.ir_module`."""
    if isinstance(node, ast.ClassDef) and frame.f_back:
        evaluator = Evaluator(context, _scope(frame.f_back, []))
        for decorator in node.decorator_list:
            with contextlib.suppress(Error):  # someone else's decorator
                named = decorator.func if isinstance(decorator, ast.Call) else decorator
                if evaluator.value(named) is ir_module:
                    return True
    return False


def _read_class(cls: Any, frame: FrameType) -> Any:
    if not isinstance(cls, type):
        raise InvalidTypeError(f"@I.ir_module decorates a class, not {cls!r:.80}")
    filename = frame.f_code.co_filename
    context = Context(python_source(filename, frame.f_globals), in_python=True)
    above = [
        node
        for node, _ in context.source.definitions
        if isinstance(node, ast.ClassDef)
        and node.name == cls.__name__
        and first_line(node) <= frame.f_lineno
    ]
    if not above:
        raise _lost(cls.__name__, filename)
    names = _scope(frame, filter(inspect.isfunction, vars(cls).values()))
    return ModuleReader(context, names, max(above, key=first_line)).read()


def _scope(frame: FrameType, functions: Iterable[Any]) -> dict[str, Any]:
    names = {**frame.f_globals, **frame.f_locals}
    for each in functions:
        names |= _closure(each)
    return names


def _closure(function: Any) -> dict[str, Any]:
    names = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet, like the module's own name
            names[name] = cell.cell_contents
    return names


def _lost(name: str, filename: str) -> Error:
    return ScriptError(
        f"cannot find the source of {name} in {filename}, and a script is read from its source",
        hint="define it in a file or a notebook cell, or pass its text to gs.parse",
    )
