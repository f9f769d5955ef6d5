"""Reading the end of a loss as a sum of terms, each a batch's own value times a common scale.

    sum(l * mask) / maximum(sum(mask), 1)  ->  [sum(l * mask)] * (1 / maximum(total[sum(mask)], 1))

Linear ops act on the first factor. Any other op *closes* its operands: it is rebuilt on variables
that stand for totals over all the parts. Only the ops above the reductions are rebuilt, so the
model's nodes stay shared with its other results.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import reduce
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeAlias

from gradsmith.errors import Error
from gradsmith.ir import Call, Constant, Dim, Expr, TensorType, Tuple, TupleItem, Var, const
from gradsmith.ir.dims import dim_max, exact_quotient, product
from gradsmith.ir.dtypes import is_float, is_integer
from gradsmith.ir.graph import field, is_call, postorder
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import Kind, Op, kind_of, op_of
from gradsmith.ops.nn.common import widened
from gradsmith.ops.nn.modes import mode_rule_of
from gradsmith.ops.primitive import Primitive, ReduceRules, rules_of
from gradsmith.ops.primitives.arithmetic import as_dtype_of, is_constant
from gradsmith.ops.primitives.markers import Identity
from gradsmith.ops.primitives.views import unstretched
from gradsmith.ops.tensor.creation import scalar
from gradsmith.passes.loss_terms.dependence import Dependence, Level

WIDE = "float64"  # of everything without rows: a total outgrows the dtype that holds its mean
_LINEAR = (op.negative, op.sum, op.reshape, op.permute_dims, op.broadcast_to)
_CHOOSING = (op.slice, op.gather)  # linear too, but they would choose among rows
_SUMS, _PRODUCTS = (op.add, op.subtract), (op.multiply, op.divide, op.contract)
_THROUGH_ROWS = (*_LINEAR, *_SUMS, *_PRODUCTS, op.astype, op.where)


class Sort(Enum):
    """How a term's value on the whole batch follows from its values on the parts."""

    ROWS = auto()  # they are joined
    SUM = auto()  # they are added
    FIXED = auto()  # they are equal
    CALL = auto()  # they are taken to be alike, and averaged
    OPAQUE = auto()  # it does not, as with a maximum: they are averaged
    CLOSED = auto()  # the term is written in totals already


class Term(NamedTuple):
    sort: Sort
    value: Expr
    scale: Expr | None = None  # a scalar, written in totals


Terms: TypeAlias = list[Term]


class _NotDecomposableError(Exception):
    """A node is no function of totals of a fixed shape."""


class Reader:
    """Reads nodes as terms, and collects the variables that their scales are written in."""

    def __init__(self, dependence: Dependence, training: bool) -> None:
        self.dependence, self.training = dependence, training
        self.totals: dict[Var, Expr] = {}  # each with a part's share of it
        self.averages: dict[Var, Expr] = {}  # each with a part's value
        self.divisors: list[tuple[Expr, bool]] = []  # each with whether it is `nll_loss`'s
        self._variables: dict[tuple[bool, int], Var] = {}
        self._terms: dict[Expr, Terms] = {}
        self._bodies: dict[Expr, Expr | None] = {}
        self._owners: dict[Expr, Op] = {}  # the composite whose body a node is from
        self._counts: dict[Expr, list[Dim]] = {}  # what a sum may be divided by to make a mean

    def read(self, root: Expr) -> Terms:
        self.dependence.add(root)
        stack = [root]
        while stack:
            node = stack[-1]
            if pending := [x for x in self._sources(node) if x not in self._terms]:
                stack += pending
            elif stack.pop() not in self._terms:
                self._terms[node] = self._read(node)
        return self._terms[root]

    def total(self, share: Expr) -> Var:
        return self._variable(self.totals, share)

    def average(self, value: Expr) -> Var:
        return self._variable(self.averages, value)

    def closed(self, terms: Terms) -> Expr:
        """The sum of `terms`, written in totals."""
        return reduce(op.add, map(self._closed, terms))

    def _closed(self, term: Term) -> Expr:
        if term.sort is Sort.SUM:
            total = self.total(term.value)
            return total if term.scale is None else _scaled(total, term.scale)
        return term.value if term.sort in (Sort.FIXED, Sort.CLOSED) else self.average(term.value)

    def _variable(self, table: dict[Var, Expr], value: Expr) -> Var:
        if not _is_static(value):
            raise _NotDecomposableError
        key = table is self.totals, self.dependence.number(value)
        if key not in self._variables:
            self._variables[key] = Var("total", TensorType(value.shape, WIDE))
            table[self._variables[key]] = value
        return self._variables[key]

    def _sources(self, node: Expr) -> Sequence[Expr]:
        """The nodes that must be read before `node`. Rows are entered only to find a scale."""
        if node not in self.dependence.coupled or not isinstance(node.type, TensorType):
            return ()
        if (body := self._body(node)) is not None:
            return (body,)
        if not isinstance(node, Call):
            return ()
        if node in self.dependence.with_rows and node.op not in _THROUGH_ROWS:
            return ()
        return [arg for arg in node.args if isinstance(arg.type, TensorType)]

    def _body(self, node: Expr) -> Expr | None:
        """What `node` stands for, unless that would lose a gradient rule or a mode."""
        if node in self._bodies:
            return self._bodies[node]
        body = None
        if isinstance(node, TupleItem):
            whole = node.args[0] if isinstance(node.args[0], Tuple) else self._body(node.args[0])
            body = None if whole is None else field(whole, node.index)
        elif is_call(node, op.nn.by_mode):
            body = node.args[0 if self.training else 1]
        elif isinstance(node, Call) and _is_its_body(node):
            body = body_of(node)
            self._owners |= dict.fromkeys(postorder([body], stop=set(node.args)), op_of(node))
        if body is not None:
            self.dependence.add(body)
        self._bodies[node] = body
        return body

    def _whole(self, node: Expr) -> Terms:
        """`node` as one term."""
        if node in self.dependence.with_rows:
            return [Term(Sort.ROWS, node)]
        sorts = {Level.FIXED: Sort.FIXED, Level.CALL: Sort.CALL, Level.BATCH: Sort.OPAQUE}
        return [Term(sorts[self.dependence.levels[node]], as_dtype_of(node, WIDE))]

    def _read(self, node: Expr) -> Terms:
        sources, has_rows = self._sources(node), node in self.dependence.with_rows
        is_open = node in self.dependence.coupled and len(sources) == len(node.args)
        try:
            if sources and self._body(node) is not None:
                terms = self._terms[sources[0]]
            elif not is_open or not isinstance(node, Call) or not isinstance(node.type, TensorType):
                return self._whole(node)
            elif has_rows:
                terms = self._of_rows(node)
            elif self.dependence.with_rows.isdisjoint(node.args):
                terms = self._of_scalars(node)
            else:
                terms = self._reduced(node)
        except _NotDecomposableError:
            return self._whole(node)
        for x in sources:  # a sum may become a mean until it gets another scale
            if x in self._counts and _scales(self._terms[x]) == _scales(terms):
                self._counts.setdefault(node, self._counts[x])
        return self._whole(node) if has_rows and not _are_scaled(terms) else terms

    def _of_rows(self, call: Call) -> Terms:
        """Take the batch's scalars out of an op on rows, as in `l * mask / sum(mask)`."""
        with_rows, args = self.dependence.with_rows, call.args
        if call.op in _SUMS and with_rows.issuperset(args):
            return self._added(call)
        if call.op in (op.multiply, op.divide):
            for x, factor in _orders(call):
                if x in with_rows and factor not in with_rows and self._is_scale(factor):
                    scale = self._scale(call, factor)
                    return [_times(_stretched(term, call), scale) for term in self._terms[x]]
        places = [at for at, x in enumerate(args) if _are_scaled(self._terms[x])]
        if len(places) != 1 or args[places[0]] not in with_rows or not _is_linear(call, places[0]):
            raise _NotDecomposableError
        (at,) = places
        return [t._replace(value=_with_arg(call, at, t.value)) for t in self._terms[args[at]]]

    def _reduced(self, call: Call) -> Terms:
        """An op that takes rows and gives none."""
        if call.op in (op.any, op.all):  # counts of the parts where it holds, or fails
            found = self.total(
                as_dtype_of(call if call.op is op.any else op.logical_not(call), WIDE)
            )
            holds = found > 0 if call.op is op.any else op.equal(found, 0)
            return [Term(Sort.CLOSED, holds.astype(WIDE))]
        if call.op is op.scatter and call.attrs.reduction == "add":  # a histogram
            base, *rest = call.args
            if self.dependence.is_proportional(rest[-1].tensor_type.size):
                added = call.with_args([op.zeros(base.shape, base.dtype), *rest])
                terms = [*self._terms[base], Term(Sort.SUM, as_dtype_of(added, WIDE))]
                return list(self._merged(terms).values())
        sizes = [x.tensor_type.size for x in call.args if x in self.dependence.with_rows]
        if call.op not in (op.sum, op.contract) or not all(
            map(self.dependence.is_proportional, sizes)
        ):
            raise _NotDecomposableError
        if call.op is op.sum:
            shape = call.args[0].shape
            self._counts[call] = [*accumulate(shape, mul), product(ReduceRules.of(call).reduced())]
        at = next((n for n, x in enumerate(call.args) if _are_scaled(self._terms[x])), None)
        if at is None or call.args[at] not in self.dependence.with_rows:
            return [Term(Sort.SUM, as_dtype_of(call, WIDE))]
        wide = call.with_args([widened(x) for x in call.args])
        return [
            Term(Sort.SUM, _with_arg(wide, at, widened(x)).astype(WIDE), scale)
            for _, x, scale in self._terms[call.args[at]]
        ]

    def _of_scalars(self, call: Call) -> Terms:
        """An op with no rows on either side, though it depends on them."""
        if call.op is op.dim_value:
            return self._of_size(call.attrs.dim)
        operands = [self._terms[x] for x in call.args]
        if not operands:
            raise _NotDecomposableError
        if call.op is op.stop_gradient:
            return [
                Term(sort, op.stop_gradient(x), scale if scale is None else op.stop_gradient(scale))
                for sort, x, scale in operands[0]
            ]
        is_marker = isinstance(call.op, Primitive) and isinstance(rules_of(call), Identity)
        if is_marker and is_float(call.dtype):  # each part keeps its own checks
            return [
                t._replace(value=call.with_args([t.value])) if t.sort is Sort.SUM else t
                for t in operands[0]
            ]
        is_exact = is_float(call.dtype) or all(is_integer(x.dtype) for x in (call, *call.args))
        return (is_exact and self._linear(call, operands)) or self._nonlinear(call)

    def _of_size(self, size: Dim) -> Terms:
        rows = self.dependence.rows
        size = rows if size == dim_max(rows, 1) else size  # no part is empty
        if self.dependence.is_proportional(size):
            return [Term(Sort.SUM, scalar(size, WIDE))]
        for unit in (rows, *self.dependence.counts):
            if isinstance(offset := size - unit, int):
                return [Term(Sort.SUM, scalar(unit, WIDE)), Term(Sort.FIXED, const(offset, WIDE))]
            if size == dim_max(unit, 1):
                return [Term(Sort.CLOSED, op.maximum(self.total(scalar(unit, WIDE)), 1))]
        raise _NotDecomposableError

    def _linear(self, call: Call, operands: Sequence[Terms]) -> Terms | None:
        if call.op is op.astype:
            return operands[0]
        if call.op in _SUMS:
            return self._added(call)
        if call.op is op.concat:
            return self._joined(call)
        if call.op in _LINEAR or (call.op in _CHOOSING and self._are_fixed(call.args[1:])):
            return [t._replace(value=_with_arg(call, 0, t.value)) for t in operands[0]]
        if call.op not in _PRODUCTS or (call.op is op.divide and not is_float(call.dtype)):
            return None
        for x, factor in _orders(call):
            if (terms := self._product(call, x, factor)) is not None:
                return terms
        return None

    def _product(self, call: Call, x: Expr, factor: Expr) -> Terms | None:
        """`x` times or over `factor`, if that keeps its sums open."""
        terms, rows = self._terms[x], self.dependence.rows
        are_sums = all(term.sort is Sort.SUM for term in terms)
        if are_sums and (width := self._width(call, x, factor)) is not None:
            count = self.total(scalar(rows, WIDE))
            self.divisors.append((count, False))
            per_row = (t._replace(value=t.value / width) for t in terms)
            return [_times(_stretched(term, call), 1 / count) for term in per_row]
        level = self.dependence.levels[factor]
        stays_closed = any(term.sort in (Sort.FIXED, Sort.CLOSED) for term in terms)
        if level is Level.FIXED or (level is Level.CALL and not stays_closed):
            wide, is_first = as_dtype_of(factor, WIDE), x is call.args[0]
            pairs = ([t.value, wide] if is_first else [wide, t.value] for t in terms)
            return [t._replace(value=call.with_args(p)) for t, p in zip(terms, pairs, strict=True)]
        if not are_sums or call.op is op.contract or not is_float(call.dtype):
            return None
        if self._is_scale(factor):
            scale = self._scale(call, factor)
            return [_times(_stretched(term, call), scale) for term in terms]
        if call.op is op.divide:  # a count for each column
            return [Term(Sort.CLOSED, _scaled(self._operand(x), 1 / self._divisor(call)))]
        return None

    def _width(self, call: Call, x: Expr, factor: Expr) -> int | Expr | None:
        """The `w` for which `call` divides the sum `x` by `w * rows`, if it does."""
        rows, (term, *more) = self.dependence.rows, self._terms[factor]
        if self.dependence.is_symbolic:
            is_total = not more and term.sort is Sort.SUM and term.scale is None
            if call.op is not op.divide or not is_total or not is_call(term.value, op.dim_value):
                return None
            width = exact_quotient(term.value.attrs.dim, rows)
            return width if isinstance(width, int) and width else None
        # With a fixed batch a count is a plain number, known by being the number of terms summed.
        if call.op is op.contract:
            return None
        for count in self._counts.get(x, ()):
            is_named = count != 1 or call.op is op.divide or call in self._owners
            width = exact_quotient(count, rows)
            if width and is_named and _spells(factor, count, inverse=call.op is op.multiply):
                return scalar(width, WIDE)
        return None

    def _are_fixed(self, nodes: Iterable[Expr]) -> bool:
        return all(self.dependence.levels[x] is Level.FIXED for x in nodes)

    def _is_scale(self, x: Expr) -> bool:
        has_total = all(term.sort is not Sort.OPAQUE for term in self._terms[x])
        is_of_batch = self.dependence.levels[x] is Level.BATCH
        return is_of_batch and has_total and is_float(x.dtype) and x.tensor_type.size == 1

    def _scale(self, call: Call, factor: Expr) -> Expr:
        scale = 1 / self._divisor(call) if call.op is op.divide else self._operand(factor)
        return op.reshape(scale, ()) if scale.ndim else scale

    def _divisor(self, call: Call) -> Expr:
        divisor = self._operand(call.args[1])
        self.divisors.append((divisor, self._owners.get(call) is op.nn.nll_loss))
        return divisor

    def _added(self, call: Call) -> Terms:
        first, second = (self._terms[x] for x in call.args)
        if call.op is op.subtract:
            second = [term._replace(value=-term.value) for term in second]
        return list(self._merged(_stretched(term, call) for term in (*first, *second)).values())

    def _merged(self, terms: Iterable[Term]) -> dict[tuple[Sort, int | None], Term]:
        """`terms`, with those of one sort and scale added up."""
        merged: dict[tuple[Sort, int | None], Term] = {}
        for term in terms:
            key = term.sort, None if term.scale is None else self.dependence.number(term.scale)
            like = merged.get(key)
            merged[key] = term if like is None else like._replace(value=like.value + term.value)
        return merged

    def _joined(self, call: Call) -> Terms:
        """A concatenation, as one for each sort and scale, with zeros for the other terms."""
        operands = [self._merged(self._terms[x]) for x in call.args]
        joined = []
        for key, term in {key: term for each in operands for key, term in each.items()}.items():
            pairs = zip(operands, call.args, strict=True)
            parts = [
                each[key].value if key in each else op.zeros(x.shape, WIDE) for each, x in pairs
            ]
            joined.append(term._replace(value=call.with_args(parts)))
        return joined

    def _operand(self, x: Expr) -> Expr:
        """`x` written in totals: in `WIDE` if it is floating, and else in its own dtype."""
        sorts = {term.sort for term in self._terms[x]}
        if Sort.OPAQUE in sorts or (Sort.CALL in sorts and not is_float(x.dtype)):
            raise _NotDecomposableError
        if self._are_fixed([x]) and not is_float(x.dtype):
            return x
        return as_dtype_of(self.closed(self._terms[x]), WIDE if is_float(x.dtype) else x.dtype)

    def _nonlinear(self, call: Call) -> Terms:
        is_plain = kind_of(call) is not Kind.OPAQUE and mode_rule_of(call) is None
        if not is_plain or not _is_static(call) or any(True for _ in call.attrs.dims()):
            raise _NotDecomposableError
        args = [self._operand(x) for x in call.args]
        if call.op is op.divide:
            self._divisor(call)
        try:
            value = call.with_args(args)
        except Error:  # an op of the user's that takes one dtype only
            raise _NotDecomposableError from None
        return [Term(Sort.CLOSED, as_dtype_of(value, WIDE))]


def _is_its_body(call: Call) -> bool:
    if not isinstance(call.op, Composite) or call.op in (op.any, op.all) or mode_rule_of(call):
        return False
    return call.op is op.mean or op_of(call).gradient_rule is None


def _is_static(x: Expr) -> bool:
    return all(isinstance(size, int) for size in x.shape)


def _is_linear(call: Call, at: int) -> bool:
    """Whether `call`, one of `_THROUGH_ROWS`, scales as its operand `at` does."""
    if call.op is op.where:
        return at > 0 and is_constant(unstretched(call.args[3 - at]), 0)
    return call.op not in _SUMS and is_float(call.dtype) and (at == 0 or call.op is not op.divide)


def _scales(terms: Terms) -> set[Expr]:
    return {term.scale for term in terms if term.scale is not None}


def _are_scaled(terms: Terms) -> bool:
    return bool(_scales(terms))


def _orders(call: Call) -> list[tuple[Expr, Expr]]:
    """The ways to read a product as a value and its factor."""
    a, b = call.args
    return [(a, b)] if call.op is op.divide else [(a, b), (b, a)]


def _with_arg(call: Expr, at: int, value: Expr) -> Expr:
    return call.with_args([*call.args[:at], value, *call.args[at + 1 :]])


def _stretched(term: Term, like: Expr) -> Term:
    if term.value.shape == like.shape:
        return term
    return term._replace(value=op.broadcast_to(term.value, like.shape))


def _times(term: Term, scale: Expr) -> Term:
    return term._replace(scale=scale if term.scale is None else term.scale * scale)


def _scaled(total: Expr, scale: Expr) -> Expr:
    """The product, in which nothing over a count of 0 is 0, since a part may have no labels.

    Anything else over 0 is still infinite. That is added, so that no gradient reads `total`.
    """
    is_empty = op.isinf(scale)
    beyond = op.where(is_empty & op.not_equal(total, 0), const(math.inf, WIDE), 0)
    return total * op.where(is_empty, 0, scale) + beyond


def _spells(x: Expr, count: Dim, inverse: bool) -> bool:
    """Whether `x` is the number `count`, or its `inverse` as float32 rounds that."""
    while is_call(x, op.astype):
        (x,) = x.args
    if isinstance(x, Constant) and x.data.size == 1 and isinstance(count, int):
        value = float(x.data.item())
        return math.isclose(value * count, 1, rel_tol=1e-6) if inverse else value == count
    return not inverse and is_call(x, op.dim_value) and x.attrs.dim == count
