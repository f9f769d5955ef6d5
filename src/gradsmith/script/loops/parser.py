"""Reading the signature and the statements of a `@T.prim_func`."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gradsmith.errors import InvalidTypeError, ScriptError
from gradsmith.ir import Call, Dim, Poly, Requirement, TensorType, Var, symbol
from gradsmith.ir.dims import Counter, Symbol, provably_nonnegative, symbols_of
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.unify import solve_order
from gradsmith.loops.scalars import Buffer, Computed, Load, Local, Scalar
from gradsmith.loops.statements import Assign, For, If, Let, Statement, Store
from gradsmith.loops.tensor_function import LoopStage, TensorBuffer, TensorFunction, ValueCheck
from gradsmith.ops import attributes
from gradsmith.ops.definition import Kind, Op
from gradsmith.script import forms, limits
from gradsmith.script.functions import is_remark, plain_parameters
from gradsmith.script.loops.scalars import ScalarEvaluator, as_offset, as_scalar
from gradsmith.script.scope import Context


class LoopReader(ScalarEvaluator):
    """Only locals can be assigned again, and a name lasts to the end of the block that made it."""

    def __init__(self, context: Context, names: Mapping[str, Any]) -> None:
        super().__init__(context, names)
        self.defined: dict[str, Any] = {}
        self.symbols: set[Symbol] = set()
        self.inputs: dict[Buffer, TensorType] = {}
        self.allocated: dict[Buffer, TensorType] = {}
        self.size_checks: list[Requirement] = []
        self.value_checks: list[ValueCheck] = []
        self.nesting = 0

    def lookup(self, name: str) -> Any:
        return self.defined[name] if name in self.defined else super().lookup(name)

    def define(self, name: str, value: Any) -> None:
        if name in self.defined:
            raise ScriptError(
                f"{name} is defined already, and is not a variable that can change",
                hint=f"a variable starts as a typed value, such as {name} = T.float32(0)",
            )
        self.defined[name] = value

    @contextmanager
    def block(self) -> Iterator[None]:
        count = len(self.defined)
        self.nesting += 1
        limits.at_most(limits.DEEPEST_EXPRESSION, self.nesting, "statements nest too deeply")
        yield
        self.nesting -= 1
        while len(self.defined) > count:
            self.defined.popitem()

    def word(self, node: ast.expr) -> str | None:
        """The keyword that `node` calls, if any."""
        if not isinstance(node, ast.Call):
            return None
        is_range = isinstance(node.func, ast.Name) and node.func.id == "range"
        return "range" if is_range else forms.keyword_of(self.value(node.func))

    def positional(self, node: Any, *counts: int) -> list[Any]:
        args, named = self.arguments(node)
        if named or (counts and len(args) not in counts):
            wanted = " or ".join(map(str, counts)) or "its"
            raise InvalidTypeError(f"{self.word(node)} takes {wanted} arguments, by position")
        return args

    def known(self, dims: Sequence[Dim]) -> None:
        """Require that sizes depend on nothing but the function's parameters."""
        for name in symbols_of(dims):
            if name not in self.symbols:
                raise ScriptError(f"{name} is not a dimension that the parameters determine")

    def value(self, node: ast.expr) -> Any:
        value = super().value(node)
        if isinstance(value, Poly):  # text such as R.shape(["k"]) can name any dimension
            names = symbols_of([value])
            self.known([name.dim for name in names if self.defined.get(name.name) is not name.dim])
        return value

    def read(self, name: str, node: ast.FunctionDef) -> TensorFunction:
        sizes = self.parameters(node)
        *statements, last = node.body
        stages = self.stages([each for each in statements if not self.declaration(each)])
        with self.source.at(last):
            if not isinstance(last, ast.Return) or last.value is None:
                raise ScriptError(f"{name} must end by returning buffers that it allocates")
            result = self.result(self.value(last.value))
        inputs, allocated = (
            tuple(TensorBuffer(*item) for item in each.items())
            for each in (self.inputs, self.allocated)
        )
        checks = tuple(self.size_checks), tuple(self.value_checks)
        return TensorFunction(name, inputs, sizes, allocated, *checks, stages, result)

    def parameters(self, node: ast.FunctionDef) -> tuple[Symbol, ...]:
        sizes = []
        values: dict[str, Any] = {}
        for param in plain_parameters(node):
            with self.source.at(param):
                type_ = param.annotation and self.value(param.annotation)
                if type_ is forms.int64:
                    sizes.append(Symbol(param.arg))
                    values[param.arg] = symbol(param.arg)
                elif type(type_) is TensorType:
                    values[param.arg] = buffer = Buffer(param.arg, type_.dtype)
                    self.inputs[buffer] = type_
                else:
                    raise InvalidTypeError(f"{param.arg} must be a T.Buffer(...) or a T.int64")
        shapes = [tuple(each.dim for each in sizes), *(each.shape for each in self.inputs.values())]
        self.symbols.update(each.symbol for each in solve_order(shapes))
        self.known([dim for shape in shapes for dim in shape])
        self.defined.update(values)
        return tuple(sizes)

    def declaration(self, node: ast.stmt) -> bool:
        """Take in `node` if it declares a dimension, a buffer or a check for the whole function."""
        with self.source.at(node):
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(args=[]) as call) if (
                    self.word(call) == "T.int64"
                ):
                    self.known([symbol(name)])
                    self.define(name, symbol(name))
                case ast.Assign([ast.Name(name)], ast.Call() as call) if (
                    self.word(call) == "T.alloc_buffer"
                ):
                    args, named = self.arguments(call)
                    type_ = self.checked(TensorType(*args, **named))
                    self.known(type_.shape)
                    self.define(name, Buffer(name, type_.dtype))
                    self.allocated[self.defined[name]] = type_
                case ast.Expr(call) if self.word(call) == "T.require":
                    margin, message, values = self.positional(call, 3)
                    dims = attributes.dims(values)
                    self.known(dims)
                    check = Requirement(as_offset(margin), attributes.text(message), dims)
                    self.size_checks.append(check)
                case ast.Expr(ast.Call() as call) if self.word(call) == "T.check":
                    self.value_check(*self.arguments(call))
                case _:
                    return is_remark(node)
        return True

    def value_check(self, args: list[Any], named: dict[str, Any]) -> None:
        match args:
            case [Op(kind=Kind.CHECK) as op, Buffer() as buffer]:
                type_ = self.inputs.get(buffer) or self.allocated[buffer]
                call = op(Var(buffer.name, type_), **named)
                assert isinstance(call, Call)
                self.known(list(call.attrs.dims()))
                self.value_checks.append(ValueCheck(op.name, buffer, call.attrs))
            case _:
                raise InvalidTypeError("T.check takes an op such as R.check_index, then a buffer")

    def result(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self.result, value))
        if not isinstance(value, Buffer) or value not in self.allocated:
            raise InvalidTypeError("a loop function returns only buffers that it allocates")
        return value

    def stages(self, statements: Sequence[ast.stmt]) -> tuple[LoopStage, ...]:
        """Each parallel loop is a stage, and so is each run of statements between them."""
        stages: list[LoopStage] = []
        serial: list[ast.stmt] = []
        for node in (*statements, None):
            if node and not (isinstance(node, ast.For) and self.word(node.iter) == "T.parallel"):
                serial.append(node)
                continue
            if body := self.body(serial):
                stages.append(LoopStage((), body))
            serial = []
            if isinstance(node, ast.For):
                with self.source.at(node), self.block():
                    counters = self.counters(node, self.positional(node.iter))
                    stages.append(LoopStage(counters, self.body(node.body)))
        return tuple(stages)

    def counters(self, node: ast.For, extents: Sequence[Any]) -> tuple[Counter, ...]:
        targets = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target]
        names = [each.id for each in targets if isinstance(each, ast.Name)]
        if node.orelse or not extents or not len(names) == len(targets) == len(extents):
            raise ScriptError("a loop has one name for each of its ranges, and no else")
        counters = tuple(map(Counter, names, map(as_offset, extents)))
        for counter in counters:
            self.define(counter.name, counter.dim)
        return counters

    def body(self, statements: Sequence[ast.stmt]) -> tuple[Statement, ...]:
        body: list[Statement] = []
        with self.block():
            for node in statements:
                with self.source.at(node):
                    body += self.statement(node)
        return tuple(body)

    def statement(self, node: ast.stmt) -> list[Statement]:
        match node:
            case ast.For() if self.word(node.iter) == "range":
                *first, stop = self.positional(node.iter, 1, 2)
                start = as_offset(first[0]) if first else 0
                if not provably_nonnegative(start):
                    raise ScriptError(f"a loop cannot start at {start}, which may be negative")
                with self.block():
                    (counter,) = self.counters(node, [stop])
                    return [For(counter, start, stop, self.body(node.body))]
            case ast.If(condition, body, otherwise):
                test = as_scalar(self.value(condition), "bool")
                return [If(test, self.body(body), self.body(otherwise))]
            case ast.Assign([ast.Name(name)], call) if self.word(call) == "T.index":
                value = as_scalar(self.positional(call, 1)[0], "int64")
                if Symbol(name) in self.symbols:
                    raise ScriptError(f"{name} is the name of a dimension")
                self.define(name, symbol(name))
                return [Let(Symbol(name), Computed(value).dim)]
            case ast.Assign([target], value):
                return self.assign(target, self.value(value))
            case ast.AugAssign(target):
                return self.assign(target, self.augmented(node))
            case _ if is_remark(node):
                return []
        raise ScriptError(
            "a loop function cannot have this statement here",
            hint="it has assignments, if and for; T.parallel and declarations must be outermost",
        )

    def assign(self, target: ast.expr, value: Any) -> list[Statement]:
        if isinstance(target, ast.Name):
            local = self.defined.get(target.id)
            if not isinstance(local, Local):
                is_variable = isinstance(value, Scalar | bool)
                local = Local(target.id, as_scalar(value).dtype, 1) if is_variable else value
                self.define(target.id, local)
                if not is_variable:
                    return []
            return [Assign(local, as_scalar(value, local.dtype))]
        element = self.value(target)
        if not isinstance(element, Load) or element.buffer not in self.allocated:
            raise ScriptError("only variables and elements of allocated buffers can be assigned to")
        dtype = compute_dtype(element.buffer.dtype)
        return [Store(element.buffer, element.index, as_scalar(value, dtype))]
