"""The whole pass: the loss of one large batch, from what its parts give."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Expr, Tuple, Var, postorder, rewrite
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.gradient import vjp
from gradsmith.ops.nn.likelihood import mean_of
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.tensor.creation import scalar
from gradsmith.passes.autodiff.adjoints import influenced, with_rules_only
from gradsmith.passes.autodiff.expand import holds_gradient
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.loss_terms.dependence import Dependence
from gradsmith.passes.loss_terms.terms import WIDE, Reader, Sort, Term, Terms

# Each total with a gradient costs a backward pass and a copy of the gradients. This many are
# enough for a ratio of two sums, such as a Dice loss, beside a mean.
MOST_PASSES = 3


class SplitLoss(NamedTuple):
    """`loss` is written in parameters and in float64 totals, to which each part adds its share."""

    shares: Mapping[Var, Expr]
    loss: Expr
    dtype: str  # in which to report it

    def of(self, totals: Sequence[Expr]) -> Expr:
        """The loss, given a value for each total."""
        pairs = zip(self.shares, totals, strict=True)
        return rewrite(self.loss, replace={var: as_dtype_of(x, var.dtype) for var, x in pairs})


def decompose_loss(
    loss: Expr,
    arguments: Sequence[Var],
    params: Collection[Var],
    trainable: Collection[Var],
    training: bool,
) -> SplitLoss:
    """The scalar `loss` of a batch of `arguments`, for a batch that comes in parts.

    It is exact for any function of sums over the rows. What is no such function is averaged over
    the parts, weighted by their counted labels. So, in `training`, are means with different counts,
    which would each need a backward pass; the totals that have a gradient are then all scalars.
    """
    dependence = Dependence(arguments, params)
    _refuse_gradients_of_means(loss, Reader(dependence, training))
    reader = Reader(dependence, training)
    terms = reader.read(loss)
    if training:
        terms = _for_gradients(reader, terms, trainable)
    whole = reader.closed(terms)
    nodes = set(postorder([whole]))
    if averages := [var for var in reader.averages if var in nodes]:
        weight = _counted_labels(reader, trainable)
        shares: dict[Expr, Var] = {x: reader.total(reader.averages[x] * weight) for x in averages}
        count = reader.total(weight)
        whole = rewrite(whole, replace={x: mean_of(total, count) for x, total in shares.items()})
    used = set(postorder([whole]))
    totals = {var: share for var, share in reader.totals.items() if var in used}
    return SplitLoss(totals, whole, compute_dtype(loss.dtype))


def _refuse_gradients_of_means(loss: Expr, reader: Reader) -> None:
    """Each row of such a gradient is divided by the whole batch's count, which no part knows."""
    opened = expand(loss, keep=lambda call: not holds_gradient(call))
    for call in (node for node in postorder([opened]) if is_call(node, vjp)):
        outputs, wrt, seeds = call.operands().values()
        reader.dependence.add(call)
        terms = (term for x in (*outputs, *seeds) for term in reader.read(x))
        if not reader.dependence.with_rows.isdisjoint(wrt) and any(
            term.scale is not None or term.sort is Sort.CLOSED for term in terms
        ):
            raise UnsupportedError(
                "the gradient of a batch's mean by its rows changes with the batch's size, "
                "so accumulate and evaluate cannot give the loss of one large batch",
                hint="take the gradient of the sum over the rows",
                where=str(call.origin),
            )


def _with_gradients(values: Mapping[Var, Expr], trainable: Collection[Var]) -> list[Var]:
    """The keys of those `values` that have a gradient for some of `trainable`."""
    expanded = with_rules_only(Tuple(values.values()))
    reached = influenced(postorder([expanded]), trainable)
    return [var for var, value in zip(values, expanded.args, strict=True) if value in reached]


def _for_gradients(reader: Reader, terms: Terms, trainable: Collection[Var]) -> Terms:
    """`terms`, with the means averaged as one unless few backward passes give their gradient."""
    plain: Terms = []
    others: Terms = []
    for term in terms:
        is_plain = term.sort in (Sort.SUM, Sort.FIXED) and term.scale is None
        (plain if is_plain else others).append(term)
    if not others:
        return terms
    rest = reader.closed(others)
    values = reader.totals | reader.averages
    used = {x: values[x] for x in postorder([rest]) if isinstance(x, Var) and x in values}
    sums = _with_gradients(used, trainable)
    if len(sums) <= MOST_PASSES and not any(var.ndim for var in sums):
        is_linear = set(sums).isdisjoint(postorder(gradients(rest, sums)))
        if len(sums) <= 1 or (not is_linear and reader.averages.keys().isdisjoint(sums)):
            return terms
    return [*plain, Term(Sort.OPAQUE, rewrite(rest, replace=dict(used.items())))]


def _counted_labels(reader: Reader, trainable: Collection[Var]) -> Expr:
    """A part's weight: the labels that its cross entropies count, its masks, or its size."""
    found = [
        (x, is_of_labels)
        for divisor, is_of_labels in reader.divisors
        for x in postorder([divisor])
        if isinstance(x, Var) and x in reader.totals
    ]
    shares = {var: reader.totals[var] for var, _ in found}
    for var in _with_gradients(shares, trainable):
        del shares[var]
    labels = [shares[var] for var, is_of_labels in found if is_of_labels and var in shares]
    masks = [x for x in shares.values() if not is_call(x, op.dim_value)]
    masks = [x for x in masks if x.args]  # a fixed size is a constant
    counts = labels or masks or [*shares.values(), scalar(reader.dependence.rows, WIDE)][:1]
    sums: list[Expr] = [op.sum(op.abs(x)) for x in dict.fromkeys(counts)]
    return reduce(op.add, sums)
