"""Finding attention that is spelled out: a product, a softmax and a product, with nothing else
reading what lies between. `attention.py` decides whether the tiled op can stand for it.

A *frame* lists a tensor's axes as (*leading, query, key). Along the way the leading axes may be
split and merged, but each matrix of scores keeps its row-major place among them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gradsmith.ir import Call, Expr, Shape, TupleItem
from gradsmith.ir.dims import product, provably_equal
from gradsmith.ir.types import same_shape
from gradsmith.ops import op
from gradsmith.ops.nn.spatial import relaid
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.tensor.shapes import permuted, reshaped
from gradsmith.passes.patterns.causal_mask import number_in

Frame: TypeAlias = tuple[int, ...]
Users: TypeAlias = Mapping[Expr, Sequence[Expr]]

_LONGEST = 32  # ops between the products; the bound keeps the search linear
_EDITS = (op.add, op.subtract, op.multiply, op.divide, op.where)


class Edit(NamedTuple):
    """An elementwise op on the scores, which are its argument `position`."""

    call: Call
    position: int
    frame: Frame

    def aligned(self, x: Expr) -> Expr:
        """An operand of the call as (*leading, query, key), with 1 where it broadcasts."""
        return permuted(reshaped(x, (1,) * (len(self.frame) - x.ndim) + x.shape), self.frame)

    @property
    def shape(self) -> Shape:
        return tuple(self.call.shape[axis] for axis in self.frame)


class Factor(NamedTuple):
    """An operand of a product: its subscripts, and those of (*leading, sequence, feature)."""

    x: Expr
    letters: str
    wanted: str

    def laid_out(self, product: Call) -> Expr:
        """`x` as (*leading, sequence, feature), stretched over the leading axes that it lacks."""
        missing = "".join(letter for letter in self.wanted if letter not in self.letters)
        x = reshaped(self.x, (1,) * len(missing) + self.x.shape)
        x, sizes = relaid(x, missing + self.letters, self.wanted), Contract.of(product).sizes()
        return op.broadcast_to(x, [sizes[letter] for letter in self.wanted]) if missing else x


class Spelled(NamedTuple):
    first: Call
    q: Factor
    k: Factor
    edits: list[Edit]
    softmax: Call
    zeroes_nan: bool  # whether weights that are NaN become 0
    dropout: Call | None
    second: Call
    v: Factor
    out_letters: str  # the subscripts in `second` of (*leading, query, feature)


def spelled_from(first: Call, users: Users) -> Spelled | None:
    """The attention whose scores start as the contraction `first`."""
    *terms, result = Contract.of(first).terms()
    feature: str = Contract.of(first).summed()
    own = [[c for c in result if c not in other] for other in reversed(terms)]
    if len(feature) != 1 or not all(own):
        return None
    for left, right in ((0, 1), (1, 0)):
        query, key = own[left][-1], own[right][-1]
        leading = "".join(letter for letter in result if letter not in (query, key))
        q = Factor(first.args[left], terms[left], leading + query + feature)
        k = Factor(first.args[right], terms[right], leading + key + feature)
        frame = tuple(map(result.index, leading + query + key))
        if (found := _follow(first, q, k, frame, users)) is not None:
            return found
    return None


def _follow(first: Call, q: Factor, k: Factor, frame: Frame, users: Users) -> Spelled | None:
    node: Expr = first
    edits: list[Edit] = []
    softmax, dropout, zeroes_nan = None, None, False
    for _ in range(_LONGEST):
        if softmax is None and (guard := _guarded_softmax(node, frame[-1], users)) is not None:
            (softmax, node), zeroes_nan = guard, True
        if len(users[node]) != 1 or (user := users[node][0]).args.count(node) != 1:
            return None
        if not isinstance(user, Call):
            return None
        position, in_order = user.args.index(node), list(frame) == sorted(frame)
        if user.op is op.permute_dims:
            frame = tuple(map(user.attrs.axes.index, frame))
        elif user.op is op.reshape and (regrouped := _regrouped(user, frame)) is not None:
            frame = regrouped
        elif user.op in (op.astype, op.broadcast_to) and user.type == node.type:
            pass
        elif softmax is None and user.op in _EDITS and same_shape(user.shape, node.shape):
            edits.append(Edit(user, position, frame))
        elif softmax is None and user.op is op.nn.softmax and user.attrs.axis == frame[-1]:
            softmax = user
        elif softmax is None:
            return None
        elif user.op is op.nn.keyed_dropout and dropout is None and in_order:
            # Its mask is drawn by row-major position, as the tiled op's is.
            match users[user]:
                case [TupleItem(index=0) as kept]:
                    dropout, user = user, kept
                case _:
                    return None
        elif user.op is op.contract and (values := _values(user, position, frame)) is not None:
            return Spelled(first, q, k, edits, softmax, zeroes_nan, dropout, user, *values)
        else:
            return None
        node = user
    return None


def _regrouped(reshape: Call, frame: Frame) -> Frame | None:
    """The frame after a reshape, if that only splits and merges the leading axes."""
    (x,), rank = reshape.args, reshape.ndim
    if frame[:-2] != tuple(range(x.ndim - 2)) or not same_shape(x.shape[-2:], reshape.shape[-2:]):
        return None
    if not provably_equal(product(x.shape[:-2]), product(reshape.shape[:-2])):
        return None
    return (*range(rank - 2), *(axis + rank - x.ndim for axis in frame[-2:]))


def _values(second: Call, position: int, frame: Frame) -> tuple[Factor, str] | None:
    """The other operand of `second` and its result's subscripts, if it sums over the keys."""
    terms = Contract.of(second).terms()
    weights, letters = terms[position], terms[1 - position]
    *leading, query, key = (weights[axis] for axis in frame)
    features = [letter for letter in letters if letter not in weights]
    if Contract.of(second).summed() != key or query in letters or len(features) != 1:
        return None
    v = Factor(second.args[1 - position], letters, "".join([*leading, key, *features]))
    return v, "".join([*leading, query, *features])


def _guarded_softmax(scores: Expr, axis: int, users: Users) -> tuple[Call, Expr] | None:
    """The softmax and the result of `where(isnan(p), 0, p)` for `p = softmax(scores)`.

    Exporters write that for PyTorch's attention, and the ONNX importer restates `p` as
    `where(hidden, nan, softmax(where(hidden, 0, scores)))` with `hidden = max(scores) == -inf`.
    """

    def read_by(node: Expr, *ops: object) -> list[Call]:
        calls = [user for user in users[node] if isinstance(user, Call)]
        return calls if len(calls) == len(users[node]) and ops == tuple(c.op for c in calls) else []

    def selects(call: Call, condition: Expr, number: float, otherwise: Expr) -> bool:
        if call.args[::2] != (condition, otherwise) or call.type != otherwise.type:
            return False
        fill = call.args[1]
        if math.isnan(number):
            return math.isnan(number_in(fill) or 0)
        return number_in(fill) == number

    try:
        peak, finite = read_by(scores, op.max, op.where)
        (hidden,), (softmax,) = read_by(peak, op.equal), read_by(finite, op.nn.softmax)
        (weights,) = read_by(softmax, op.where)
        is_nan, result = read_by(weights, op.isnan, op.where)
    except ValueError:  # some value has other readers
        return None
    fits = (
        (peak.attrs.axis, peak.ndim, softmax.attrs.axis) == ((axis,), scores.ndim, axis)
        and number_in(hidden.args[1]) == -math.inf
        and (len(users[hidden]), len(users[is_nan])) == (2, 1)
        and selects(finite, hidden, 0, scores)
        and selects(weights, hidden, math.nan, softmax)
        and selects(result, is_nan, 0, weights)
    )
    return (softmax, result) if fits else None
