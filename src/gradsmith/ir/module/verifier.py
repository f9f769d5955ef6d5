"""Checking that functions and modules keep the rules that passes rely on."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from gradsmith.errors import Error, InvalidTypeError, InvalidValueError
from gradsmith.ir.dims import Dim, Symbol, symbols_of
from gradsmith.ir.graph import postorder
from gradsmith.ir.module.callee import Callee
from gradsmith.ir.module.function import Block, Function
from gradsmith.ir.module.module import IRModule
from gradsmith.ir.nodes import Call, Constant, Expr, Invoke, Tuple, Var
from gradsmith.ir.origin import located
from gradsmith.ir.types import ShapeType, Type, same_type, tensor_types


def well_formed(node: IRModule | Function) -> bool:
    """Whether a module or a function is valid.

    Each variable is defined once, before its uses and in their scope; calls are not nested; types
    are those that the ops give; every dimension comes from a parameter; and the functions that a
    module calls exist and are not recursive.
    """
    if not isinstance(node, IRModule | Function):
        raise InvalidTypeError(f"well_formed takes a module or a function, not {node!r:.80}")
    try:
        verify(node)
    except Error:
        return False
    return True


def verify(node: IRModule | Function) -> None:
    """Raise an error that names the first fault, unless `node` is well formed."""
    if isinstance(node, Function):
        verify_function(node)
        _verify_types(node, None)
        return
    callees: dict[str, list[str]] = {}
    for name, function in node.functions.items():
        if isinstance(function, Function):
            verify_function(function, name)
            _verify_types(function, node)
            callees[name] = [v.callee for _, v in function.bindings if isinstance(v, Invoke)]
    try:
        TopologicalSorter(callees).prepare()
    except CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InvalidValueError(f"functions cannot be recursive: {cycle}") from None


def verify_function(function: Function, name: str | None = None) -> None:
    """Check scopes and A-normal form, which is all that can go wrong when ops made the nodes."""
    scope = _Scope(function.name if name is None else name, function.params)
    for block in function.blocks:
        scope.run(block)
    scope.use([function.result])


def dims_of(type_: Type) -> Iterator[Dim]:
    for tensor in tensor_types(type_):
        yield from tensor.dims if isinstance(tensor, ShapeType) else tensor.shape


def parameter_symbols(params: Iterable[Var]) -> list[Symbol]:
    """The named dimensions that a function may use."""
    return symbols_of(dim for param in params for dim in dims_of(param.type))


def verify_symbols(value: Expr, known: set[Symbol]) -> None:
    """Require that a call's attributes bring in no dimension from nowhere."""
    if isinstance(value, Call):
        for name in symbols_of(value.attrs.dims()):
            if name not in known:
                raise InvalidValueError(
                    f"the dimension {name} is in no parameter's shape, so it has no value"
                )


class _Scope:
    def __init__(self, name: str, params: Iterable[Var]) -> None:
        self.name = name
        self.defined: set[Expr] = set()
        self.visible: set[Expr] = set()
        self.symbols = set(parameter_symbols(params))
        for param in params:
            self.define(param)

    def define(self, var: Var) -> None:
        if var in self.defined:
            raise InvalidValueError(f"{self.name} defines the variable {var} twice")
        self.defined.add(var)
        self.visible.add(var)

    def use(self, atoms: Iterable[Expr]) -> None:
        for node in postorder(atoms, stop=self.visible):
            if node in self.defined:
                raise InvalidValueError(f"{self.name} uses {node} outside its dataflow block")
            if isinstance(node, Var):
                raise InvalidValueError(f"{self.name} uses {node} without defining it first")
            if not isinstance(node, Constant | Tuple):
                raise InvalidValueError(f"{self.name} uses {node} without binding it to a variable")

    def run(self, block: Block) -> None:
        for var, value in block.bindings:
            with located(value.origin):
                self.use(value.args or ([value] if isinstance(value, Var) else []))
                verify_symbols(value, self.symbols)
                if var.type is not value.type and not same_type(var.type, value.type):
                    raise InvalidTypeError(f"{var} is {var.type}, but is given {value.type}")
            self.define(var)
        own = {var for var, _ in block.bindings}
        for var in block.outputs - own:
            raise InvalidValueError(f"{self.name} outputs {var} from a block that does not bind it")
        if block.dataflow:
            self.visible -= own - block.outputs


def _verify_types(function: Function, module: IRModule | None) -> None:
    for var, value in function.bindings:
        with located(value.origin):
            inferred = _infer(value, module)
            if inferred is not value.type and not same_type(inferred, value.type):
                raise InvalidTypeError(f"{var} claims to be {value.type}, but is {inferred}")


def _infer(value: Expr, module: IRModule | None) -> Type:
    if isinstance(value, Call):
        return value.op(**value.operands(), **value.attrs).type
    if isinstance(value, Invoke) and module is not None:
        callee: Any = module[value.callee]
        if not isinstance(callee, Function):
            raise InvalidTypeError(f"{value.callee} is a loop function; call it through R.call_tir")
        return Callee(value.callee, callee).result_type([arg.type for arg in value.args])
    return value.type
