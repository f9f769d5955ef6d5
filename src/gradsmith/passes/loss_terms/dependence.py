"""What each node of a graph depends on, as far as cutting a batch into parts is concerned."""

from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any

from gradsmith.ir import Call, Dim, Expr, Shape, TensorType, Var, postorder
from gradsmith.ir.counts import counts_in, defined_by
from gradsmith.ir.dims import counts_of, exact_quotient, symbols_of
from gradsmith.ir.graph import is_call
from gradsmith.ir.subgraph import bodies_of
from gradsmith.ir.types import tensor_types
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.gradient import vjp
from gradsmith.ops.nn.modes import mode_rule_of
from gradsmith.passes.simplify import identity_of


class Level(IntEnum):
    FIXED = 0  # constants and parameters, which are the same for every part
    CALL = 1  # what a call brings besides its rows: other arguments and sizes, states and noise
    BATCH = 2  # the rows, or their number


def rows_of(arguments: Sequence[Var]) -> Dim:
    """The size of a batch: the first axis of the first argument that has one."""
    return next((x.shape[0] for x in arguments if x.ndim), 1)


class Dependence:
    """Facts about the nodes that have been given to `add`.

    A symbolic batch shows in the types. One of fixed size is followed from the arguments, through
    the axes whose size is a multiple of it.
    """

    def __init__(self, arguments: Sequence[Var], params: Collection[Var]) -> None:
        self.rows, self._arguments, self._params = rows_of(arguments), set(arguments), set(params)
        self._symbols = symbols_of([self.rows])
        if self._symbols:
            # An argument with a length of its own, such as a graph's edges, grows with the batch.
            known = symbols_of(d for x in arguments if self._has_symbol(x.shape) for d in x.shape)
            leading = symbols_of(d for x in arguments for d in x.shape[:1])
            self._symbols += [each for each in leading if each not in known]
        self.counts: list[Dim] = []  # of the elements that masks select among the rows
        self.levels: dict[Expr, Level] = {}
        self.with_rows: set[Expr] = set()
        self.coupled: set[Expr] = set()  # made from a value of the whole batch, such as a count
        self._numbers: dict[Expr, int] = {}
        self._by_identity: dict[Any, int] = {}
        self._modal: dict[Any, bool] = {}

    @property
    def is_symbolic(self) -> bool:
        return bool(self._symbols)

    def add(self, root: Expr) -> None:
        for node in postorder([root], stop=self.levels):
            if (name := defined_by(node)) and not is_call(node, op.bounded_range):
                own = [count for count in counts_in(node.type) if count.name == name]
                self.counts += [count.dim for count in own if self.is_proportional(count.bound)]
            if self._has_rows(node):
                self.with_rows.add(node)
            self.levels[node] = level = self._level(node)
            is_whole = level is Level.BATCH and node not in self.with_rows
            if is_whole or not self.coupled.isdisjoint(node.args):
                self.coupled.add(node)

    def is_proportional(self, size: Dim) -> bool:
        """Whether `size` is so much for each row, so that the sizes of the parts add up to it."""
        units: list[Dim] = [each.dim for each in self._symbols] or [self.rows]
        quotients = (exact_quotient(size, unit) for unit in (*units, *self.counts))
        return any(each is not None and not self._has_symbol([each]) for each in quotients)

    def number(self, root: Expr) -> int:
        """A number that is the same for nodes that compute the same thing in the same way."""
        for node in postorder([root], stop=self._numbers):
            args: Any = tuple(self._numbers[arg] for arg in node.args)
            # A gradient is by one node, and not by another that is equal to it.
            is_unique = self._is_modal(node) or is_call(node, vjp)
            key = node if is_unique else identity_of(node, args)
            self._numbers[node] = self._by_identity.setdefault(key, len(self._by_identity))
        return self._numbers[root]

    def _has_symbol(self, sizes: Sequence[Dim]) -> bool:
        return bool(counts_of(sizes)) or any(each in self._symbols for each in symbols_of(sizes))

    def _row_axis(self, shape: Shape) -> int | None:
        if self.rows in shape:
            return shape.index(self.rows)
        return next((a for a, size in enumerate(shape) if self.is_proportional(size)), None)

    def _has_rows(self, node: Expr) -> bool:
        shapes = [each.shape for each in tensor_types(node.type)]
        if self.is_symbolic or counts_in(node.type):
            return any(map(self._has_symbol, shapes))
        if isinstance(node, Var):
            return node in self._arguments and self._row_axis(node.shape[:1]) is not None
        if self.with_rows.isdisjoint(node.args):
            return False
        reduces = isinstance(node, Call) and (kind_of(node) is Kind.REDUCE or node.op is op.mean)
        if reduces and self._row_axis(node.args[0].shape) in node.attrs.axis:  # type: ignore[attr-defined]
            return False
        return any(self._row_axis(shape) is not None for shape in shapes)

    def _level(self, node: Expr) -> Level:
        sizes: list[Dim] = list(node.attrs.dims()) if isinstance(node, Call) else []
        if node in self.with_rows or self._has_symbol(sizes):
            return Level.BATCH
        level = max((self.levels[arg] for arg in node.args), default=Level.FIXED)
        if level is not Level.FIXED:
            return level
        sizes += node.shape if isinstance(node.type, TensorType) else ()
        is_given = isinstance(node, Var) and node not in self._params
        return Level.CALL if is_given or symbols_of(sizes) or self._is_modal(node) else level

    def _is_modal(self, node: Expr) -> bool:
        """Whether `node` holds an op, such as dropout, that `set_mode` has yet to settle."""
        if bodies := bodies_of(node):
            return any(self._is_modal(x) for body in bodies.values() for x in body.order)
        if not isinstance(node, Call) or not isinstance(node.op, Composite):
            return False
        key = node.op, node.arity, node.attrs, tuple(arg.type for arg in node.args)
        if key not in self._modal:
            self._modal[key] = mode_rule_of(node) is not None or any(
                map(self._is_modal, postorder([body_of(node)], stop=set(node.args)))
            )
        return self._modal[key]
