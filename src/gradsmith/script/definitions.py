"""Reading what a script defines: a module, or a function by itself."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradsmith.errors import InvalidTypeError, ScriptError
from gradsmith.ir import Function, IRModule
from gradsmith.ir.module.callee import Callee
from gradsmith.loops.tensor_function import TensorFunction
from gradsmith.script import forms, limits
from gradsmith.script.expressions import Evaluator
from gradsmith.script.functions import FunctionReader, is_remark, read_attrs
from gradsmith.script.loops.parser import LoopReader
from gradsmith.script.scope import Context, Members
from gradsmith.script.source import Definition
from gradsmith.script.versions import VERSION, migrated


class DecoratorOptions(NamedTuple):
    """A decorator's arguments. The last three are Relax's, and change nothing."""

    name: str | None = None
    names: Mapping[str, str] = {}
    version: int = VERSION
    pure: bool = True
    private: bool = False
    check_well_formed: bool = True

    @staticmethod
    def of(named: Mapping[str, Any]) -> DecoratorOptions:
        for unknown in named.keys() - DecoratorOptions._fields:
            raise InvalidTypeError(f"the decorator has no option {unknown}")
        options = DecoratorOptions(**named)
        if not isinstance(options.names, Mapping) or not all(
            isinstance(text, str)
            for text in (options.name or "", *options.names, *options.names.values())
        ):
            raise InvalidTypeError("name is text, and names is a dict from text to text")
        if options.version != VERSION:
            raise ScriptError(
                f"the script has version {options.version!r:.20}, but this gradsmith has {VERSION}",
                hint="a newer format needs a newer gradsmith",
            )
        return options


def decoration(evaluator: Evaluator, node: Definition) -> tuple[str, DecoratorOptions]:
    """The keyword that decorates `node`, and its options."""
    wanted = ("I.ir_module",) if isinstance(node, ast.ClassDef) else ("R.function", "T.prim_func")
    with evaluator.source.at(node):
        if len(node.decorator_list) == 1:
            (decorator,) = node.decorator_list
            call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
            word = forms.keyword_of(evaluator.value(call.func))
            if word is not None and word in wanted and not call.args:
                return word, DecoratorOptions.of(evaluator.arguments(call)[1])
        raise ScriptError(f"{node.name} must have one decorator, @{wanted[0]}")


def read_function(
    context: Context,
    names: Mapping[str, Any],
    node: ast.FunctionDef,
    word: str,
    options: DecoratorOptions,
) -> Any:
    name = node.name if options.name is None else options.name
    with context.source.at(node):
        if word == "T.prim_func":
            return LoopReader(context, names).read(name, node)
        return FunctionReader(context, names, options.names).read(name, node)


class ModuleReader:
    """Each function is read when it is first wanted, so one may call another that comes later."""

    def __init__(self, context: Context, names: Mapping[str, Any], node: ast.ClassDef) -> None:
        self.context, self.node = context, node
        self.outside = Evaluator(context, names)
        self.names = {**names, node.name: Members(node.name, self.member)}
        self.unread: dict[str, tuple[ast.FunctionDef, str, DecoratorOptions]] = {}
        self.titles: dict[str, str] = {}  # the functions' names, by identifier
        self.functions: dict[str, Any] = {}
        self.reading: list[str] = []

    def read(self) -> IRModule:
        attrs: dict[str, Any] = {}
        taken: set[str] = set()
        for statement in self.node.body:
            with self.context.source.at(statement):
                if declared := self.declare(statement, attrs):
                    identifier, title = declared
                    if identifier in self.titles or title in taken:
                        raise ScriptError(f"the module already has a function {title!r}")
                    self.titles[identifier] = title
                    taken.add(title)
        functions = {title: self.function(key) for key, title in self.titles.items()}
        return migrated(IRModule(functions, attrs), self.node)

    def declare(self, node: ast.stmt, attrs: dict[str, Any]) -> tuple[str, str] | None:
        """Take in one statement of the class. For a function, return its identifier and name."""
        match node:
            case ast.FunctionDef(identifier):
                word, options = decoration(self.outside, node)
                self.unread[identifier] = node, word, options
                return identifier, identifier if options.name is None else options.name
            case ast.Expr(ast.Call(f) as call) if self.outside.value(f) is forms.module_attrs:
                attrs.update(read_attrs(self.outside, call))
                return None
            case ast.Assign([ast.Name(identifier)], value):
                if isinstance(function := self.outside.value(value), Function | TensorFunction):
                    self.functions[identifier] = function
                    return identifier, identifier
            case _ if is_remark(node):
                return None
        raise ScriptError("a module holds only functions and I.module_attrs")

    def function(self, identifier: str) -> Any:
        if identifier in self.reading:
            cycle = [*self.reading[self.reading.index(identifier) :], identifier]
            raise ScriptError(f"functions cannot be recursive: {' -> '.join(cycle)}")
        if identifier not in self.functions:
            what = "calls of later functions nest too deeply"
            limits.at_most(limits.DEEPEST_CALLS, len(self.reading), what)
            self.reading.append(identifier)
            read = read_function(self.context, self.names, *self.unread[identifier])
            self.functions[self.reading.pop()] = read
        return self.functions[identifier]

    def member(self, identifier: str) -> Any:
        if identifier not in self.titles:
            raise ScriptError(f"{self.node.name} has no function {identifier}")
        function = self.function(identifier)
        is_graph = isinstance(function, Function)
        return Callee(self.titles[identifier], function) if is_graph else function
