"""Loops and branches. `scan` is the one primitive; `cond` and `while_loop` are gated scans.

Each op takes Python functions, which it runs once on fresh variables, or the closed bodies that
they give, which is the form that prints and parses.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeAlias

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Requirement, TensorType, Tuple, TupleType, Type, Var, const
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.graph import fields
from gradsmith.ir.nodes import as_expr, recording_calls
from gradsmith.ir.subgraph import HasBodies, Subgraph, close
from gradsmith.ir.types import same_shape, same_type
from gradsmith.ops.attributes import Flag, Operand, Operands, Size, integer, optional
from gradsmith.ops.composite import Composite
from gradsmith.ops.definition import Kind, Op
from gradsmith.ops.primitive import Primitive, Rules
from gradsmith.ops.primitives.arithmetic import equal, where
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.views import reshape, sizes_are_nonnegative
from gradsmith.ops.tensor.shapes import reshaped

Tree: TypeAlias = Any  # None, a tensor, or a tuple or a list of trees
_PREDICATE = TensorType((), "bool")


def _subgraph(value: Any, _: Any) -> Subgraph:
    if not isinstance(value, Subgraph):
        raise InvalidTypeError(f"expected a body, not {value!r:.80}")
    return value


Closed = Annotated[Subgraph, _subgraph]


def _plain(x: Expr) -> TensorType:
    return TensorType(x.shape, x.dtype)


def _slice_type(x: Expr) -> TensorType:
    if not x.ndim:
        raise ShapeError(f"cannot scan over {x.type}, which has no axis")
    return TensorType(x.shape[1:], x.dtype)


def _require_types(what: str, found: Sequence[Expr], wanted: Sequence[Type], other: str) -> None:
    if len(found) != len(wanted):
        raise InvalidTypeError(f"{what} has {len(found)} tensors, but {other} has {len(wanted)}")
    for number, (value, type_) in enumerate(zip(found, wanted, strict=True)):
        if not same_type(value.type, type_):
            error = ShapeError if value.dtype == getattr(type_, "dtype", "") else InvalidTypeError
            raise error(f"tensor {number} of {what} is {value.type}, but of {other} {type_}")


class Scan(Rules):
    """A loop: `carry, y = body(carry, x)` for each `x` along axis 0 of `xs`, with the `y` stacked.

    See [loops](loops.md). Steps at which the parameter numbered `gate` is false are skipped.
    """

    # `body` takes the carry, a slice of each of `xs`, and the captures. It gives the next carry and
    # then the ys, and so does the op. A skipped step keeps the carry, and its ys are zeros.
    kind = Kind.OPAQUE
    body: Closed
    carry: Operands = ()
    xs: Operands = ()
    length: Annotated[Any, optional(lambda value, _: as_dim(value))] = None
    reverse: Flag = False
    captures: Operands = ()
    gate: Annotated[int | None, optional(integer)] = None

    def infer(self) -> TupleType:
        slices, carried = [_slice_type(x) for x in self.xs], [_plain(x) for x in self.carry]
        if self.length is None:
            if not self.xs:
                raise InvalidValueError("with nothing to scan over, it needs a length")
            self.length = self.xs[0].shape[0]
        for x in self.xs:
            if not same_shape(x.shape[:1], (self.length,)):
                raise ShapeError(f"there are {self.length} steps, but one of xs is {x.type}")
        params, results = self.body.params, self.body.results
        given = [*carried, *slices, *map(_plain, self.captures)]
        _require_types("what the body takes", params, given, "what it is given")
        _require_types("the next carry", results[: len(carried)], carried, "the first carry")
        gates = [n for n, each in enumerate(params) if each.type == _PREDICATE]
        if self.gate is not None and self.gate not in gates:
            raise InvalidValueError(f"the gate, {self.gate}, must number a bool scalar parameter")
        stacked = (TensorType((self.length, *y.shape), y.dtype) for y in results[len(carried) :])
        return TupleType([*carried, *stacked])

    def requirements(self) -> Iterable[Requirement]:
        return sizes_are_nonnegative((self.length,))

    def reference(self, *operands: Any) -> Any:
        raise AssertionError("the interpreter runs the body itself")


def _as_predicate(x: Expr, what: str) -> Expr:
    if not isinstance(x.type, TensorType) or x.dtype != "bool" or x.type.size != 1:
        raise InvalidTypeError(
            f"{what} must be one bool, not {x.type}", hint="reduce it with op.any or op.all"
        )
    return reshaped(x, ())


def _cond(predicate: Operand, if_true: Closed, if_false: Closed, operands: Operands = ()) -> Expr:
    """`if_true(*operands)` or `if_false(*operands)`. Only the branch that is taken runs."""
    holds = _as_predicate(predicate, "the predicate")
    wanted = [y.type for y in if_true.results]
    _require_types("the result if false", if_false.results, wanted, "the result if true")

    def results(branch: Subgraph, taken: Expr) -> list[Expr]:
        body = Subgraph((*branch.params, Var("taken", _PREDICATE)), branch.results)
        ys = scan(body, captures=(*operands, taken), length=1, gate=len(operands))
        return [reshape(y, y.shape[1:]) for y in ys]

    pairs = zip(results(if_true, holds), results(if_false, ~holds), strict=True)
    return Tuple(where(holds, *pair) for pair in pairs)


def _while_loop(
    condition: Closed, body: Closed, carry: Operands, captures: Operands = (), *, max_steps: Size
) -> Expr:
    """`carry = body(carry)` while `condition(carry)`. More than `max_steps` steps are an error."""
    given = [_plain(x) for x in (*carry, *captures)]
    for name, each in (("the condition", condition), ("the body", body)):
        _require_types(f"what {name} takes", each.params, given, "what it is given")
    _require_types("the next carry", body.results, given[: len(carry)], "the first carry")

    def goes_on(values: Iterable[Expr]) -> Expr:
        results = condition(values)
        return _as_predicate(results[0] if len(results) == 1 else Tuple(results), "the condition")

    following = goes_on([*body.results, *body.params[len(carry) :]])
    step = Subgraph((Var("going", _PREDICATE), *body.params), (following, *body.results))
    start = (goes_on([*carry, *captures]), *carry)
    going, *finals = scan(step, start, captures=captures, length=max_steps, gate=0)
    message = f"while_loop has not finished after max_steps={max_steps} steps"
    finished = equal(check_domain(going.astype("int64"), message), 0)
    return Tuple(where(finished, x, const(0, x.dtype)) for x in finals)


def _normal(tree: Tree) -> Tree:
    """`tree` with numbers and arrays as constants, and tuple values taken apart."""
    if isinstance(tree, tuple | list):
        return _like(tree, map(_normal, tree))
    if tree is None:
        return None
    value = as_expr(tree)
    return value if isinstance(value.type, TensorType) else _normal(tuple(fields(value)))


def _like(tree: Any, parts: Iterable[Tree]) -> Tree:
    return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)


def _leaves(tree: Tree) -> list[Expr]:
    if isinstance(tree, tuple | list):
        return [leaf for each in tree for leaf in _leaves(each)]
    return [] if tree is None else [tree]


def _refilled(tree: Tree, leaves: Iterator[Expr]) -> Tree:
    if isinstance(tree, tuple | list):
        return _like(tree, [_refilled(each, leaves) for each in tree])
    return None if tree is None else next(leaves)


def _variables(tree: Tree, name: str, type_of: Callable[[Expr], Type]) -> tuple[list[Var], Tree]:
    params = [Var(name, type_of(x)) for x in _leaves(tree)]
    return params, _refilled(tree, iter(params))


def _run(function: Any, made: set[Expr], *args: Tree) -> Tree:
    if not callable(function):
        raise InvalidTypeError(f"expected a function, not {function!r:.80}")
    with recording_calls(made):
        return _normal(function(*args))


def _trace_scan(
    body: Any, carry: Tree, xs: Tree = None, length: Dim | None = None, reverse: bool = False
) -> tuple[Tree, Tree]:
    carry, xs, made = _normal(carry), _normal(xs), set[Expr]()
    (carried, state), (slices, x) = (
        _variables(carry, "carry", _plain),
        _variables(xs, "x", _slice_type),
    )
    pair = _run(body, made, state, x)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidTypeError(
            "scan: the body must return a pair, (carry, y)", hint="either of them may be None"
        )
    following, y = map(_leaves, pair)
    _require_types("the next carry", following, [x.type for x in carried], "the first carry")
    (closed,), captures = close([*carried, *slices], [[*following, *y]], made)
    results = iter(scan(closed, _leaves(carry), _leaves(xs), length, reverse, captures))
    return _refilled(carry, results), _refilled(pair[1], results)


def _trace_cond(predicate: Any, if_true: Any, if_false: Any, *operands: Tree) -> Tree:
    operands, made = _normal(operands), set[Expr]()
    params, args = _variables(operands, "operand", _plain)
    trees = [_run(branch, made, *args) for branch in (if_true, if_false)]
    branches, captures = close(params, [_leaves(tree) for tree in trees], made)
    results = cond(as_expr(predicate), *branches, [*_leaves(operands), *captures])
    return _refilled(trees[0], iter(results))


def _trace_while_loop(condition: Any, body: Any, carry: Tree, *, max_steps: Dim) -> Tree:
    carry, made = _normal(carry), set[Expr]()
    params, state = _variables(carry, "carry", _plain)
    results = [_leaves(_run(function, made, state)) for function in (condition, body)]
    bodies, captures = close(params, results, made)
    return _refilled(
        carry, iter(while_loop(*bodies, _leaves(carry), captures, max_steps=max_steps))
    )


class _Tracing(HasBodies, Op):
    """An op that also takes Python functions in place of its bodies."""

    trace: Callable[..., Tree]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, Subgraph) for value in (*args, *kwargs.values())):
            return super().__call__(*args, **kwargs)
        return self.trace(*args, **kwargs)


class _TracingPrimitive(_Tracing, Primitive):
    pass


class _TracingComposite(_Tracing, Composite):
    pass


scan = _TracingPrimitive("scan", Scan)
cond = _TracingComposite("cond", _cond, widen=False)
while_loop = _TracingComposite("while_loop", _while_loop, widen=False)
scan.trace, cond.trace, while_loop.trace = _trace_scan, _trace_cond, _trace_while_loop
