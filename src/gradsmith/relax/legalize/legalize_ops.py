"""LegalizeOps: every op call as a call of a loop function that the module holds."""

import itertools
from collections.abc import Iterator

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Binding, Block, Function, IRModule, located
from gradsmith.ir.dims import Atom, Dim, Symbol, symbol, symbols_of
from gradsmith.ir.graph import is_call, postorder, rebuilt
from gradsmith.ir.identifiers import Identifiers
from gradsmith.ir.module.verifier import dims_of
from gradsmith.ir.nodes import Call, Constant, Expr, Invoke, Var, resize
from gradsmith.ir.types import TensorType, TupleType, Type, substitute_type
from gradsmith.ir.unify import solve_order
from gradsmith.loops.printer import RESERVED
from gradsmith.loops.scalars import Buffer
from gradsmith.loops.tensor_function import TensorBuffer, TensorFunction
from gradsmith.ops.call_tir import call_tir
from gradsmith.ops.composite import expand
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.definition import Kind, flat_operands, kind_of
from gradsmith.passes.autodiff.expand import differentiate, holds_gradient
from gradsmith.passes.loops.optimize import has_loops
from gradsmith.relax.legalize.plain_loops import NestWriter


class LegalizeOps:
    """A pass that turns each op call into `R.call_tir` of a loop function named after the op.

    The loops are plain ones, to read and to edit. Compiling does not need this pass, and gives
    faster code without it. Loop functions have no gradient, so differentiate first.
    """

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise InvalidTypeError(f"LegalizeOps applies to a module, not to {mod!r:.80}")
        legalizer = _Legalizer(mod)
        functions = {
            name: legalizer.function(_differentiated(mod, name))
            for name, function in mod.functions.items()
            if isinstance(function, Function)
        }
        return mod.with_functions({**functions, **legalizer.added})


def _differentiated(mod: IRModule, name: str) -> Function:
    """The function `name` without `grad` nodes, which could not see through loops."""
    function = mod[name]
    if not any(holds_gradient(x) or is_call(x, custom) for _, x in function.bindings):
        return function
    params, result = mod.graph(name)
    return Function(params, differentiate(result).root, attrs=function.attrs, name=function.name)


class _Legalizer:
    def __init__(self, module: IRModule) -> None:
        self.module = module
        self.added: dict[str, TensorFunction] = {}
        self.numbers: dict[str, Iterator[int]] = {}
        self.written: dict[object, tuple[TensorFunction, list[Constant], list[Dim]]] = {}

    def function(self, function: Function) -> Function:
        # What `shape_of` knows of its elements is lost, so some variables need another type.
        images: dict[Expr, Expr] = {}
        blocks = []
        for block in function.blocks:
            bindings, outputs = [], set()
            for var, old in block.bindings:
                with located(old.origin):
                    value = self.legalized(rebuilt(old, images))
                new = var if var.type == value.type else Var(var.name_hint, value.type)
                images[var] = new
                bindings.append(Binding(new, value))
                if var in block.outputs:
                    outputs.add(new)
            blocks.append(Block(tuple(bindings), block.dataflow, frozenset(outputs)))
        params, result, attrs = function.params, rebuilt(function.result, images), function.attrs
        return Function(params, result, blocks=blocks, attrs=attrs, name=function.name)

    def legalized(self, value: Expr) -> Expr:
        if isinstance(value, Invoke):
            return Invoke(value.callee, value.args, _plain(value.type))
        # A call of loops is done already, and an exchange between ranks is no loop.
        if not isinstance(value, Call) or value.op is call_tir or kind_of(value) is Kind.OPAQUE:
            return value
        if has_loops(expand(value)):  # they stay ops, with bodies of ops
            return value
        signature = value.op, value.arity, value.attrs, tuple(arg.type for arg in value.args)
        if signature not in self.written:
            self.written[signature] = _write(self.name(value.op.name), value)
        function, constants, sizes = self.written[signature]
        self.added[function.name] = function
        return call_tir(function, [*value.args, *constants], sizes)

    def name(self, op_name: str) -> str:
        stem = op_name.rpartition(".")[2]
        numbers = self.numbers.setdefault(stem, itertools.count())
        names = (f"{stem}{number or ''}" for number in numbers)
        return next(name for name in names if name not in self.module and name not in self.added)


def _plain(type_: Type) -> Type:
    if isinstance(type_, TupleType):
        return TupleType(map(_plain, type_.fields))
    return TensorType(type_.shape, type_.dtype)


def _write(name: str, call: Call) -> tuple[TensorFunction, list[Constant], list[Dim]]:
    """The loop function for `call`, and the constants and sizes it takes beside `call.args`."""
    names = Identifiers(RESERVED)
    dims = (dim for arg in call.args for dim in dims_of(arg.type))
    outer = symbols_of([*dims, *call.attrs.dims()])
    # Under names that print unchanged, indices read back in the same normal form.
    renamed: dict[Atom, Dim] = {each: symbol(names.fresh(each.name)) for each in outer}
    hints = [hint for hint, operand in call.operands().items() for _ in flat_operands([operand])]
    params = [
        Var(hint, substitute_type(arg.type, renamed))
        for hint, arg in zip(hints, call.args, strict=True)
    ]
    result = expand(resize(call, params, renamed))
    constants = [x for x in postorder([result]) if isinstance(x, Constant) and x.data.size != 1]
    inputs: dict[Expr, Buffer] = {p: Buffer(names.fresh(p.name_hint), p.dtype) for p in params}
    inputs.update((each, Buffer(names.fresh("table"), each.dtype)) for each in constants)

    solved = {each.symbol.dim for each in solve_order([param.shape for param in params])}
    passed = [each for each in outer if renamed[each] not in solved]
    writer = NestWriter(result, inputs, names)
    function = TensorFunction(
        name,
        tuple(TensorBuffer(buffer, TensorType(x.shape, x.dtype)) for x, buffer in inputs.items()),
        tuple(Symbol(str(renamed[each])) for each in passed),
        tuple(writer.allocated),
        tuple(writer.size_checks),
        tuple(writer.value_checks),
        tuple(writer.stages),
        writer.result,
    )
    return function, constants, [each.dim for each in passed]
