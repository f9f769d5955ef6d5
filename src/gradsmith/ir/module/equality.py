"""Structural equality: the same program, whatever its variables and dimensions are called."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.ir.dims import Atom, Dim, Poly, provably_equal, substitute, symbols_of
from gradsmith.ir.graph import field
from gradsmith.ir.module.function import Binding, Function
from gradsmith.ir.module.module import IRModule
from gradsmith.ir.module.verifier import dims_of
from gradsmith.ir.nodes import Array, Call, Constant, Expr, Invoke, Tuple, TupleItem, Var
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ir.types import ShapeType, TensorType, TupleType
from gradsmith.ir.unify import solve_order

_MOST_PAIRINGS = 720


class MismatchError(InvalidValueError):
    """Two programs that were asserted to be equal are not."""


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    """Whether two modules, functions, expressions or types are the same but for names.

    The order of bindings, aliases, blocks and their outputs, and attributes all count; constants
    are compared bit by bit. Weights and `global_symbol` do not count. Variables that no function
    defines must be the same objects, unless `map_free_vars` is set.
    """
    try:
        assert_structural_equal(lhs, rhs, map_free_vars)
    except MismatchError:
        return False
    return True


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise a `gs.Error` that shows the first difference, unless `structural_equal`."""
    _Comparison(map_free_vars).values(lhs, rhs)


def without_repeats(array: Array) -> Array:
    """`array` with each broadcast axis cut to one element."""
    return np.asarray(array[tuple(slice(None if step else 1) for step in array.strides)])


def bits_of(array: Array) -> Array:
    """The elements as unsigned integers, under which NaN equals itself and -0.0 is not 0.0."""
    return array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))


def _same_array(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.name != b.dtype.name:
        return False
    a, b = without_repeats(a), without_repeats(b)
    return bool(np.all(bits_of(a) == bits_of(b) if a.dtype.kind in "fV" else a == b))


def _plain(value: Any) -> Any:
    """One form for the values that a script spells alike."""
    while isinstance(value, TupleItem) and isinstance(value.args[0], Tuple):
        value = field(value.args[0], value.index)
    if isinstance(value, Constant):
        return value.data
    if isinstance(value, np.generic):
        return value.item()
    return tuple(value) if isinstance(value, list) else value


def _steps(function: Function) -> list[tuple[Binding, str]]:
    """Each binding with its place. Empty blocks and the seams between plain ones leave no trace."""
    steps = []
    for block in function.blocks:
        for position, binding in enumerate(block.bindings):
            place = "outside dataflow blocks"
            if block.dataflow:
                role = "an output of" if binding.var in block.outputs else "local to"
                place = f"{role} a {'dataflow block' if position else 'new dataflow block'}"
            steps.append((binding, place))
    return steps


class _Comparison:
    """Pairs the variables and dimensions of the left side with those of the right, one to one."""

    def __init__(self, map_free_vars: bool, where: str = "") -> None:
        self.map_free_vars, self.where = map_free_vars, where
        self.partners: dict[Expr, Expr] = {}
        self.sizes: dict[Atom, Dim] = {}
        self.taken: set[Expr | Atom] = set()  # on the right side
        self.compared: set[tuple[Expr, Expr]] = set()

    def require(self, same: bool, what: str, a: Any, b: Any) -> None:
        if not same:
            raise MismatchError(f"{what} differ: {a!s:.200} against {b!s:.200}", where=self.where)

    def values(self, a: Any, b: Any, what: str = "the values") -> None:
        if isinstance(a, Expr) and isinstance(b, Expr):
            self.expressions(a, b)
            return
        a, b = _plain(a), _plain(b)
        if isinstance(a, IRModule) and isinstance(b, IRModule):
            self.modules(a, b)
        elif isinstance(a, Function) and isinstance(b, Function):
            _Comparison(self.map_free_vars, self.where).functions(a, b)
        elif isinstance(a, Subgraph) and isinstance(b, Subgraph):
            self.bodies(a, b)
        elif isinstance(a, TensorType | TupleType):
            self.require(self.same_type(a, b), "the types", a, b)
        elif isinstance(a, Mapping) and isinstance(b, Mapping):
            self.require(a.keys() == b.keys(), f"the names of {what}", list(a), list(b))
            for key in a:
                self.values(a[key], b[key], f"the values of {key}")
        elif isinstance(a, tuple) and isinstance(b, tuple):
            self.require(len(a) == len(b), what, a, b)
            for pair in zip(a, b, strict=True):
                self.values(*pair, what)
        else:
            self.require(self.same_leaf(a, b), what, a, b)

    def same_leaf(self, a: Any, b: Any) -> bool:
        if isinstance(a, Poly) or isinstance(b, Poly):
            return isinstance(a, Poly | int) and isinstance(b, Poly | int) and self.same_dim(a, b)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return _same_array(a, b)
        if isinstance(a, float) and isinstance(b, float):
            return a.hex() == b.hex()
        return type(a) is type(b) and bool(a == b)

    def modules(self, a: IRModule, b: IRModule) -> None:
        self.require(set(a) == set(b), "the modules' functions", list(a), list(b))
        for name in a:
            _Comparison(self.map_free_vars, f"in {name}").values(a[name], b[name], "the functions")
        self.values(a.attrs, b.attrs, "the modules' attributes")

    def functions(self, a: Function, b: Function) -> None:
        where = self.where or f"in {a.name}"
        self.where = where
        self.require(len(a.params) == len(b.params), "the parameters", a.params, b.params)
        self.pair_sizes(a.params, b.params)
        for left, right in zip(a.params, b.params, strict=True):
            self.where = f"{where}, at the parameter {left}"
            self.values(left.type, right.type)
            self.pair(left, right)
        steps = _steps(a), _steps(b)
        for (ours, place), (theirs, other_place) in zip(*steps, strict=False):
            self.where = f"{where}, at {ours.var} = {ours.value} and {theirs.var} = {theirs.value}"
            self.expressions(ours.value, theirs.value)
            self.require(place == other_place, "the places", place, other_place)
            self.pair(ours.var, theirs.var)
        self.where = where
        self.require(len(steps[0]) == len(steps[1]), "the numbers of bindings", *map(len, steps))
        self.where = f"{where}, at the result"
        self.expressions(a.result, b.result)
        self.where = where
        attrs = ({k: v for k, v in f.attrs.items() if k != "global_symbol"} for f in (a, b))
        self.values(next(attrs), next(attrs), "the functions' attributes")

    def bodies(self, a: Subgraph, b: Subgraph) -> None:
        self.require(len(a.params) == len(b.params), "the parameters", a.params, b.params)
        for left, right in zip(a.params, b.params, strict=True):
            self.values(left.type, right.type)
            self.pair(left, right)
        self.expressions(Tuple(a.results), Tuple(b.results))

    def pair(self, a: Expr, b: Expr) -> None:
        self.partners[a] = b
        self.taken.add(b)

    def expressions(self, a: Expr, b: Expr) -> None:
        pending = [(a, b)]
        while pending:
            pair = pending.pop()
            if pair in self.compared:
                continue
            self.compared.add(pair)
            left, right = map(_plain, pair)
            self.require(type(left) is type(right), "the expressions", *pair)
            if isinstance(left, np.ndarray):
                self.require(_same_array(left, right), "the constants", *pair)
            else:
                self.nodes(left, right)
                pending += zip(left.args[::-1], right.args[::-1], strict=True)

    def nodes(self, a: Expr, b: Any) -> None:
        """Compare two nodes of one class, short of their arguments."""
        if isinstance(a, Var):
            if a not in self.partners and b not in self.taken and (a is b or self.map_free_vars):
                self.values(a.type, b.type)
                self.pair(a, b)
            self.require(self.partners.get(a) is b, "the variables", a, b)
        elif isinstance(a, Call):
            self.require(a.op is b.op, "the ops", a.op.name, b.op.name)
            self.require(a.arity == b.arity, "the operands", a.operands(), b.operands())
            self.values(a.attrs, b.attrs, "the attributes")
        elif isinstance(a, TupleItem):
            self.require(a.index == b.index, "the fields", a.index, b.index)
        elif isinstance(a, Invoke):
            self.require(a.callee == b.callee, "the functions called", a.callee, b.callee)
        self.require(len(a.args) == len(b.args), "the arguments", a.args, b.args)

    def pair_sizes(self, a: Sequence[Var], b: Sequence[Var]) -> None:
        """Pair the dimensions that the same axes determine, so that `n + m` needs no guess."""
        left, right = (solve_order([tuple(dims_of(p.type)) for p in side]) for side in (a, b))
        for ours, theirs in zip(left, right, strict=False):
            self.sizes[ours.symbol] = theirs.symbol.dim
            self.taken.add(theirs.symbol)

    def same_type(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if isinstance(a, TupleType):
            return len(a.fields) == len(b.fields) and all(map(self.same_type, a.fields, b.fields))
        left, right = (t.dims if isinstance(t, ShapeType) else t.shape for t in (a, b))
        alike = a.dtype == b.dtype and len(left) == len(right)
        return alike and all(map(self.same_dim, left, right))

    def same_dim(self, a: Dim, b: Dim) -> bool:
        ours = [name for name in symbols_of([a]) if name not in self.sizes]
        theirs = [name for name in symbols_of([b]) if name not in self.taken]
        if len(ours) != len(theirs):
            return False
        for order in itertools.islice(itertools.permutations(theirs), _MOST_PAIRINGS):
            self.sizes.update(zip(ours, (name.dim for name in order), strict=True))
            if provably_equal(substitute(a, self.sizes), b):
                self.taken.update(theirs)
                return True
        return False
