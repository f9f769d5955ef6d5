"""Recognising attention that a model spells out, so that its scores need never exist.

The tiled op is FlashAttention (Dao et al., 2022).

    dropout(softmax(mask(q @ k.T * scale + bias))) @ v  ->  nn.attention_forward(q, k, v, ...)

While the products and v are finite, values and gradients stay the same up to rounding, and dropout
draws the same mask. The edges:

- A row of nothing but -inf still gives NaN, although the tiled op gives 0. If the model then
  discards that row, its gradients are finite where the plain ones are NaN.
- `where` with a number of -1e7 or less becomes a bias at the op's floor, which replaces the score
  whatever the key holds. A causal one is taken as -inf, assuming that no score comes near it.
- Such a number beside an added bias is left alone if q or k needs a gradient: the bias may sink the
  visible scores as low, and then hidden keys have weight but must get no gradient.
- Under a mask over keys alone, a hidden NaN stays out of q's gradient, unlike the plain one's.

Also left alone: scores or weights with another use, half precision, a bias that needs a gradient
(which is as large as the scores), and sizes that the tiled kernels are slow at.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsmith.ir import Call, Dim, Expr, Shape, const, located, postorder
from gradsmith.ir.dims import product, provably_nonnegative
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import differentiated_by, is_call, substituted, users_of
from gradsmith.ir.types import same_shape
from gradsmith.ops import op
from gradsmith.ops.definition import op_of
from gradsmith.ops.nn.spatial import relaid
from gradsmith.ops.primitive import rules_of
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.tensor.shapes import permuted, required, reshaped
from gradsmith.passes.autodiff.adjoints import influenced, with_rules_only
from gradsmith.passes.patterns.attention_match import Edit, Spelled, spelled_from
from gradsmith.passes.patterns.causal_mask import causal_mask_of, number_in

HIDING = -1e7  # a score this low has no weight beside an ordinary one
_ABSORBING = -1e30  # adding an ordinary score to this leaves it as it is

# A symbolic size is taken to be within these.
_LEAST_TASKS = 4  # the kernels have one task for each batch and head, where products have many
_LEAST_LENGTH = 16  # fewer queries do not repay packing the keys, and fewer keys fill no tile
_MOST_FEATURES = 256  # all of a head's keys are read for every few queries, unblocked

_MOST_PARTS = 3  # how deep a mask's `and`, `or` and `not` are taken apart


class _Term(NamedTuple):
    """A bias `x` that is added, or with a `fill`, a mask `x` that says where that replaces a score.

    `x` broadcasts to `shape`, which is (*leading, queries, keys).
    """

    x: Expr
    shape: Shape
    fill: float | None = None


class _Scores(NamedTuple):
    """`q . k * scale`, and then each of `terms` in turn."""

    q: Expr
    scale: float
    terms: list[_Term]
    folded: list[Expr]  # the operands that became plain numbers


@young_collections_only()
def recognise_attention(root: Expr) -> Expr:
    """`root` with spelled-out attention as the tiled op. Its `grad` nodes say what is trained.

    Run it after `set_mode`, which gives dropout its keys, and before `recognise_cross_entropy`,
    which expands dropout.
    """

    def may_hold_softmax(node: Expr) -> bool:
        return isinstance(node, Call) and (node.op is op.nn.softmax or not op_of(node).builtin)

    if not any(map(may_hold_softmax, postorder([root]))):
        return root
    expanded = with_rules_only(root, [op.nn.keyed_dropout])
    order = postorder([expanded])
    users, trained = users_of(order), influenced(order, differentiated_by(order))
    answers: dict[Expr, Expr] = {}
    for node in order:
        if not is_call(node, op.contract) or node in answers:
            continue
        found = spelled_from(node, users) if node.dtype in ("float32", "float64") else None
        if found is not None and found.second not in answers:
            with located(found.softmax.origin):
                if (answer := _tiled(found, trained)) is not None:
                    answers[found.second] = answer
    return substituted(order, answers) if answers else root


def _tiled(found: Spelled, trained: set[Expr]) -> Expr | None:
    """The second product of `found` by the tiled op, if that is the same and no slower."""
    q, k = found.q.laid_out(found.first), found.k.laid_out(found.first)
    v = found.v.laid_out(found.second)
    scores = _read_edits(q, found.edits, trained) if _suits_kernels(q, v) else None
    if scores is None or not _fills_are_exact(scores.terms, found.softmax in trained):
        return None
    q, scale, terms, folded = scores
    leading = _common_leading(terms, max(q.shape[:-2], v.shape[:-2], key=len))
    if leading is None:
        return None
    diagonal, terms, causal = _without_causal(terms)
    out_shape = (*v.shape[:-2], q.shape[-2], v.shape[-1])
    q, k, v = (reshaped(x, (*leading, *x.shape[-2:])) for x in (q, k, v))
    k, bias = _masked(k, terms)
    floor = max((term.fill for term in terms if term.fill is not None), default=None)
    q = _with_requirements(q, [*folded, *causal], found.softmax)

    dropout = found.dropout
    key, rate = (None, 0.0) if dropout is None else (dropout.args[1], dropout.attrs.rate)
    q, k, v = (relaid(_in_heads(x, leading), "bhid", "bihd") for x in (q, k, v))
    bias = None if bias is None else _in_heads(bias, leading)
    out, stats = op.nn.attention_forward(q, k, v, bias, key, scale, diagonal, rate, floor)
    inverse = op.slice(stats, (0, 0, 0, 1), (*stats.shape[:3], 1), [1] * 4)
    inverse = relaid(inverse, "bhid", "bihd")
    if found.zeroes_nan:
        out = op.where(op.isnan(inverse), 0, out)
    elif _may_hide_a_row(terms, diagonal):
        out = op.where(op.equal(inverse, 0), math.nan, out)
    out = reshaped(relaid(out, "bihd", "bhid"), out_shape)
    return relaid(out, found.out_letters, Contract.of(found.second).terms()[2])


def _suits_kernels(q: Expr, v: Expr) -> bool:
    margins = (
        product(q.shape[:-2]) - _LEAST_TASKS,
        *(x.shape[-2] - _LEAST_LENGTH for x in (q, v)),
        *(_MOST_FEATURES - x.shape[-1] for x in (q, v)),
    )
    return not any(provably_nonnegative(-margin - 1) for margin in margins)


def _read_edits(q: Expr, edits: Iterable[Edit], trained: set[Expr]) -> _Scores | None:
    scale, terms, folded = 1.0, list[_Term](), list[Expr]()
    for edit in edits:
        call, position = edit.call, edit.position
        other = call.args[3 - position if call.op is op.where else 1 - position]
        number = None if other in trained else number_in(other)
        if call.op is op.where:
            if number is None:
                return None
            parts = _hiding_parts(call.args[0], position == 1, _MOST_PARTS)
            terms += [_Term(edit.aligned(part), edit.shape, number) for part in parts]
            folded.append(other)
        elif position == 1 and call.op in (op.subtract, op.divide):
            return None
        elif call.op in (op.add, op.subtract):
            if other in trained:
                return None
            terms.append(_Term(edit.aligned(other if call.op is op.add else -other), edit.shape))
        elif number is not None and 0 < number < math.inf:
            factor = number if call.op is op.multiply else 1 / number
            scale, terms = scale * factor, [_scaled(term, factor, q.dtype) for term in terms]
            folded.append(other)
        elif not terms and (by_row := edit.aligned(other)).shape[-1] == 1:
            # A factor that is the same for all keys, such as a learned temperature, moves to q.
            q = call.with_args([reshaped(q, (*edit.shape[:-1], q.shape[-1])), by_row])
        else:
            return None
    return _Scores(q, scale, terms, folded)


def _hiding_parts(mask: Expr, negated: bool, depth: int) -> Iterator[Expr]:
    """Masks whose union is `mask`, or its negation. Apart they are smaller, and may be causal."""
    if depth and isinstance(mask, Call):
        union = op.logical_and if negated else op.logical_or
        if mask.op in (union, op.logical_not, op.broadcast_to):
            for arg in mask.args:
                yield from _hiding_parts(arg, negated != (mask.op is op.logical_not), depth - 1)
            return
    yield op.logical_not(mask) if negated else mask


def _scaled(term: _Term, factor: float, dtype: str) -> _Term:
    if term.fill is None:
        return term._replace(x=term.x * factor)
    return term._replace(fill=float(const(term.fill * factor, dtype).data))


def _finite_fills(terms: Iterable[_Term]) -> list[float]:
    return [term.fill for term in terms if term.fill is not None and term.fill != -math.inf]


def _fills_are_exact(terms: Sequence[_Term], needs_gradient: bool) -> bool:
    """Whether a bias as low as the fills can be told from the rest, and taken for the score."""
    if all(term.fill is not None for term in terms):
        return all(fill <= HIDING for fill in _finite_fills(terms))
    return all(fill <= _ABSORBING and not needs_gradient for fill in _finite_fills(terms))


def _common_leading(terms: Iterable[_Term], default: Shape) -> Shape | None:
    """Leading axes that every term broadcasts to, so that their sum is no larger than need be."""
    shapes = [term.shape[:-2] for term in terms if product(term.x.shape[:-2]) != 1] or [default]
    return shapes[0] if all(same_shape(shape, shapes[0]) for shape in shapes) else None


def _without_causal(terms: list[_Term]) -> tuple[Dim | None, list[_Term], list[Expr]]:
    """The diagonal of a term that the op's causal form can replace, the others, and its tensor."""
    for term in terms:
        mask = causal_mask_of(term.x, term.shape)
        if mask is None or mask.diagonal is None or mask.lower or not mask.upper:
            continue
        others = [each for each in terms if each is not term]
        level = float(mask.upper) if term.fill is None else term.fill
        # A finite level leaves a key some weight in a row whose other keys are all as low.
        sees_a_key = not others and provably_nonnegative(mask.diagonal)
        if (level == -math.inf and not _finite_fills(others)) or (level <= HIDING and sees_a_key):
            return mask.diagonal, others, [term.x]
    return None, terms, []


def _masked(k: Expr, terms: Iterable[_Term]) -> tuple[Expr, Expr | None]:
    """`k` and one bias that have the effect of `terms`."""
    bias = None
    for x, _, fill in terms:
        if product(x.shape[:-2]) == 1:
            x = reshaped(x, (1,) * (k.ndim - 2) + x.shape[-2:])
        if fill is None:
            bias = x if bias is None else bias + x
            continue
        bias = op.where(x, const(fill, k.dtype), 0 if bias is None else bias)
        if x.shape[-2] == 1:  # padding may hold anything, and q's gradient has 0 times it
            k = op.where(permuted(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]), 0, k)
    return k, bias


def _may_hide_a_row(terms: Iterable[_Term], diagonal: Dim | None) -> bool:
    """Whether all of a row's scores can be -inf."""
    starts_late = diagonal is not None and not provably_nonnegative(diagonal)
    return starts_late or any(term.fill in (None, -math.inf) for term in terms)


def _with_requirements(x: Expr, dropped: Sequence[Expr], softmax: Call) -> Expr:
    """`x`, refusing the sizes that `dropped` and `softmax` refuse, such as one beyond a mask's."""
    for node in [*postorder(dropped), op.max(softmax.args[0], softmax.attrs.axis)]:
        for each in rules_of(node).requirements() if isinstance(node, Call) else ():
            x = required(x, each.margin, each.message, *each.values)
    return x


def _in_heads(x: Expr, leading: Shape) -> Expr:
    """`x`, whose first axes broadcast to `leading`, with those as (batch, heads)."""
    if len(leading) < 2:
        return reshaped(x, (product(x.shape[:-2]), 1, *x.shape[-2:]))
    if product(x.shape[:-3]) != 1 and x.shape[:-3] != leading[:-1]:
        x = op.broadcast_to(x, (*leading[:-1], *x.shape[-3:]))
    return reshaped(x, (product(x.shape[:-3]), *x.shape[-3:]))
