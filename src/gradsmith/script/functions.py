"""Reading the signature and the statements of an `@R.function`."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.errors import InvalidTypeError, ScriptError
from gradsmith.ir import Constant, Dim, Expr, Function, Type, Var, located, symbol
from gradsmith.ir.dims import Atom, Symbol
from gradsmith.ir.graph import flatten
from gradsmith.ir.module.builder import Body
from gradsmith.ir.module.verifier import parameter_symbols, verify_function, verify_symbols
from gradsmith.ir.nodes import as_expr
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ir.types import substitute_type
from gradsmith.script import forms
from gradsmith.script.expressions import Evaluator
from gradsmith.script.scope import BUILTINS, AttributeArray, Context
from gradsmith.script.types import as_annotation, fits

_DECLARATION = object()  # the value of `T.int64()`, until it is assigned to a name


def is_remark(node: ast.stmt) -> bool:
    """Whether a statement is `pass` or a docstring."""
    text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return text or isinstance(node, ast.Pass)


def plain_parameters(node: ast.FunctionDef) -> list[ast.arg]:
    listed = node.args
    if listed.vararg or listed.kwarg or listed.kwonlyargs or listed.defaults:
        raise ScriptError("parameters cannot have defaults, * or **")
    params = listed.posonlyargs + listed.args
    if len({param.arg for param in params}) != len(params):
        raise ScriptError("two parameters have the same name")
    return params


def read_attrs(evaluator: Evaluator, call: ast.Call) -> dict[str, Any]:
    """The dict that is passed to `R.func_attr` or `I.module_attrs`."""
    args, named = evaluator.arguments(call)
    if named or len(args) != 1 or not isinstance(args[0], Mapping):
        raise InvalidTypeError("attributes are given as one dict")
    return {key: _attribute(value) for key, value in args[0].items()}


def _attribute(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_attribute, value))
    if isinstance(value, dict):
        return {key: _attribute(item) for key, item in value.items()}
    if isinstance(value, Expr) and not isinstance(value, Constant):
        raise InvalidTypeError(f"an attribute cannot hold {value!r}, which is known at run time")
    return value.data if isinstance(value, Constant | AttributeArray) else value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_tensors, value))
    return isinstance(value, Expr)


class FunctionReader(Evaluator):
    """`spellings` maps identifiers to the names of parameters and dimensions they stand for."""

    def __init__(
        self, context: Context, names: Mapping[str, Any], spellings: Mapping[str, str]
    ) -> None:
        super().__init__(context, names)
        self.spellings = spellings
        self.respelled: dict[Atom, Dim] = {Symbol(k): symbol(v) for k, v in spellings.items()}
        self.locals: dict[str, Any] = {}
        self.symbols: set[Symbol] = set()
        self.attrs: dict[str, Any] = {}
        self.outer: FunctionReader | None = None  # of a nested function
        self.body = Body()
        self.counted = 0  # of the open block's bindings, how many `account` has seen

    def lookup(self, name: str) -> Any:
        if name in self.locals:
            return self.locals[name]
        if self.outer is not None:
            value = self.outer.lookup(name)
            if isinstance(value, Var | Subgraph):
                raise ScriptError(
                    f"a nested function cannot use {name} from around it",
                    hint="make a tensor one of its parameters, and pass it in `captures`",
                )
            return value
        if name not in self.names and name not in BUILTINS and self.dim(name).atoms <= self.symbols:
            return self.dim(name)
        return super().lookup(name)

    def dim(self, identifier: str) -> Any:
        return symbol(self.spellings.get(identifier, identifier))

    def call(self, function: Any, args: list[Any], named: dict[str, Any]) -> Any:
        if function is forms.int64 and not args and not named:
            return _DECLARATION
        return super().call(function, args, named)

    def read(self, name: str, node: ast.FunctionDef) -> Function:
        params = [self.parameter(each) for each in plain_parameters(node)]
        self.symbols.update(parameter_symbols(params))
        declared = node.returns and self.signature_type(node.returns)
        self.locals.update(zip((each.arg for each in plain_parameters(node)), params, strict=True))
        *statements, last = node.body
        for statement in statements:
            self.run(statement)
        if not isinstance(last, ast.Return) or last.value is None:
            self.run(last)
            raise ScriptError(f"{name} must end by returning a value")
        with self.source.at(last), located(self.source.origin(last)):
            result = self.body.atom(self.expression(self.value(last.value)))
            self.account()
            if declared is not None and not fits(result.type, declared):
                raise InvalidTypeError(f"{name} returns {result.type}, but declares {declared}")
        function = self.body.finish(name, params, result, self.attrs)
        if (
            self.context.in_python and not self.outer
        ):  # only there can a name bring in another function's variable
            verify_function(function)
        return function

    def read_body(self, node: ast.FunctionDef) -> Subgraph:
        """A nested function. It sees the dimensions around it, but no tensors."""
        if node.decorator_list:
            raise ScriptError("the body of a loop or a branch takes no decorator")
        inner = FunctionReader(self.context, self.names, self.spellings)
        inner.symbols, inner.outer = set(self.symbols), self
        function = inner.read(node.name, node)
        if unknown := inner.symbols - self.symbols:
            raise ScriptError(f"the dimension {unknown.pop()} is not one of the function's")
        params, result = function.graph()
        return Subgraph(params, flatten(result))

    def parameter(self, node: ast.arg) -> Var:
        with self.source.at(node):
            type_ = node.annotation and self.signature_type(node.annotation)
            if not isinstance(type_, Type):
                raise InvalidTypeError(
                    f"the parameter {node.arg} needs a type with a shape",
                    hint=f'write {node.arg}: R.Tensor(("n", 3), "float32"), naming sizes that vary',
                )
            return Var(self.spellings.get(node.arg, node.arg), type_)

    def signature_type(self, node: ast.expr) -> Any:
        type_ = self.annotation(node)
        if self.respelled and isinstance(type_, Type) and not self.outer:
            return substitute_type(type_, self.respelled)
        return type_

    def annotation(self, node: ast.expr) -> Any:
        value = self.value(node)
        self.budget.pass_on(value)
        return as_annotation(value)

    def run(self, node: ast.stmt) -> None:
        with self.source.at(node), located(self.source.origin(node)):
            match node:
                case ast.Assign([target], value):
                    self.assign(target, self.value(value))
                case ast.AnnAssign(ast.Name(name) as target, annotation, ast.expr() as value):
                    declared = self.annotation(annotation)
                    given = self.expression(self.value(value))
                    if not fits(given.type, declared):
                        raise InvalidTypeError(
                            f"{name} is {given.type}, not the declared {declared}"
                        )
                    self.assign(target, given)
                case ast.FunctionDef(name):
                    self.locals[name] = self.read_body(node)
                case ast.AugAssign(ast.Name() as target):
                    self.assign(target, self.augmented(node))
                case ast.With([ast.withitem(opener, None)]) if self.calls(opener, forms.dataflow):
                    self.dataflow(node.body)
                case ast.Expr(ast.Call() as call) if self.calls(call, forms.func_attr):
                    self.attrs.update(read_attrs(self, call))
                case _ if not is_remark(node):
                    raise self.misplaced(node)
            self.account()

    def misplaced(self, node: ast.stmt) -> ScriptError:
        if isinstance(node, ast.Return):
            return ScriptError("return, with a value, must be the function's last statement")
        if isinstance(node, ast.Expr):
            if self.calls(node.value, forms.output):
                return ScriptError("R.output must be the last statement of a dataflow block")
            self.value(node.value)
            return ScriptError("this value is not used", hint="assign it to a name")
        return ScriptError(
            "a script cannot have this kind of statement",
            hint="it has assignments, dataflow blocks and one return; loop with R.scan",
        )

    def calls(self, node: ast.expr, form: Any) -> bool:
        return isinstance(node, ast.Call) and self.value(node.func) is form

    def expression(self, value: Any) -> Expr:
        if not isinstance(value, Expr):
            self.budget.pass_on(value)
        return as_expr(value)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if value is _DECLARATION:
                self.locals[name] = self.dim(name)
            case ast.Name(name):
                if isinstance(value, tuple | list):
                    self.budget.pass_on(value)
                if _holds_tensors(value):
                    value = self.body.bind(as_expr(value), name)
                self.locals[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                values = self.unpack(value)
                if len(values) != len(targets):
                    raise ScriptError(
                        f"cannot unpack {len(values)} values into {len(targets)} names"
                    )
                for pair in zip(targets, values, strict=True):
                    self.assign(*pair)
            case _:
                raise ScriptError("only names can be assigned to: tensors never change")

    def account(self) -> None:
        """Check and pay for the bindings that the last statement made."""
        made = self.body.bindings[self.counted :]
        self.counted += len(made)
        self.budget.bind(len(made))
        for _, value in made:
            verify_symbols(value, self.symbols)

    def dataflow(self, statements: Sequence[ast.stmt]) -> None:
        self.body.begin_dataflow()
        self.counted = 0
        *others, last = statements
        for statement in others:
            self.run(statement)
        outputs: list[Var] = []
        match last:
            case ast.Expr(ast.Call(_, args, []) as call) if self.calls(call, forms.output):
                with self.source.at(last):
                    outputs = self.outputs(self.items(args))
            case _:
                self.run(last)
        self.body.end_dataflow(outputs)
        self.counted = 0

    def outputs(self, values: list[Any]) -> list[Var]:
        own = {var for var, _ in self.body.bindings}
        for value in values:
            if not isinstance(value, Var) or value not in own:
                raise ScriptError(f"R.output takes variables of its block, and not {value!r:.80}")
        return values
