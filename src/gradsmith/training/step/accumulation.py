"""Accumulating calls into the gradient that one large batch would have.

With the loss written as `F(totals, parameters)`, that gradient is the sum over the totals of
`dF/d(total)` times the calls' summed gradients of their shares, plus `dF/d(parameters)`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Expr, TensorType, Tuple, Var, const, postorder, rewrite
from gradsmith.ir.dtypes import compute_dtype
from gradsmith.ir.graph import is_call
from gradsmith.ir.routine import Role, StateVar
from gradsmith.ops import op
from gradsmith.ops.custom_gradient import custom
from gradsmith.ops.gradient import grad
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.passes.autodiff.adjoints import influenced
from gradsmith.passes.autodiff.expand import reached
from gradsmith.passes.autodiff.linearity import is_linear
from gradsmith.passes.autodiff.reverse import gradients
from gradsmith.passes.loss_terms.decompose import SplitLoss
from gradsmith.training.step.routines import ACCUMULATED, COUNT, INTEGER, PENDING, SUMS


class Accumulation:
    """The sums that are kept between the calls of a step, by the names of their entries.

    `shares` are those of `split`, in training mode. `added` is what one call adds to
    the sums, and `learning` the parameters that have a gradient.
    """

    def __init__(self, split: SplitLoss, shares: Sequence[Expr], trainable: Sequence[Var]) -> None:
        own = dict(zip(split.shares, shares, strict=True))
        _require_linear_rules(shares, trainable)
        passes = {total: _gradients(x, trainable) for total, x in own.items() if not x.ndim}
        passes = {total: found for total, found in passes.items() if found}
        # These two are written out now, since they decide which totals are kept.
        penalized = reached(split.loss, trainable)
        self._penalties = dict(zip(penalized, gradients(split.loss, penalized), strict=True))
        self._factors = gradients(split.loss, list(passes))
        self._reached = [set(found) for found in passes.values()]
        learning = set(self._penalties).union(*self._reached)
        self.learning = [var for var in trainable if var in learning]

        needed = set(postorder([*self._factors, *self._penalties.values()]))
        kept = [total for total in own if total in needed]
        is_mean = len(kept) == len(passes) == 1 and kept[0] not in passes and not kept[0].ndim
        names = [COUNT] if is_mean else [f"{ACCUMULATED}total_{n}" for n in range(len(kept))]
        self._kept = dict(zip(kept, names, strict=True))

        self.added: dict[str, Expr] = {PENDING: const(1)}
        self.added |= {name: own[total] for total, name in self._kept.items()}
        for number, found in enumerate(passes.values()):
            self.added |= {_sum_of(var, number): each for var, each in found.items()}

    def entries(self) -> Iterator[StateVar]:
        """Every accumulating trainer has a count, and one sum for each parameter that learns."""
        yield StateVar(PENDING, INTEGER, Role.ACCUMULATOR)
        yield StateVar(
            COUNT, TensorType((), "float64"), Role.ACCUMULATOR, unused=COUNT not in self.added
        )
        for total, name in self._kept.items():
            if name != COUNT:
                yield StateVar(name, total.tensor_type, Role.ACCUMULATOR)
        for number, learning in enumerate([set(self.learning), *self._reached[1:]]):
            for var in filter(learning.__contains__, self.learning):
                type_ = TensorType(var.shape, compute_dtype(var.dtype))
                yield StateVar(_sum_of(var, number), type_, Role.ACCUMULATOR, like=var.name_hint)

    def gradients(self, sums: Mapping[str, Expr]) -> list[Expr]:
        """The gradient of each parameter that learns, over the calls that `sums` hold."""
        totals: dict[Expr, Expr] = {total: sums[name] for total, name in self._kept.items()}
        both = Tuple([Tuple(self._factors), Tuple(self._penalties.values())])
        factors, direct = (each.args for each in rewrite(both, replace=totals).args)
        penalties = dict(zip(self._penalties, direct, strict=True))
        found = []
        for var in self.learning:
            dtype = compute_dtype(var.dtype)
            parts = [
                sums[_sum_of(var, number)] * as_dtype_of(factor, dtype)
                for number, factor in enumerate(factors)
                if var in self._reached[number]
            ]
            parts += [as_dtype_of(penalties[var], dtype)] if var in penalties else []
            found.append(reduce(op.add, parts))
        return found


def _require_linear_rules(shares: Sequence[Expr], trainable: Sequence[Var]) -> None:
    """A call's backward pass is scaled only afterwards, which a rule that clips would notice."""
    order = postorder(shares)
    if calls := [node for node in order if is_call(node, custom)]:
        wanted = influenced(order, trainable)
        for call in calls:
            if not wanted.isdisjoint(call.operands()["inputs"]) and not is_linear(call):
                raise UnsupportedError(
                    f"the gradient rule of {call.attrs.name} is not linear, so accumulate cannot "
                    "give the gradient of one large batch",
                    where=str(call.origin),
                    hint="train without accumulate, or write the step with gs.jit",
                )


def _gradients(share: Expr, trainable: Sequence[Var]) -> dict[Var, Expr]:
    wrt = reached(share, trainable)
    return dict(zip(wrt, grad(share, wrt).args, strict=True)) if wrt else {}


def _sum_of(param: Var, number: int) -> str:
    return (f"{ACCUMULATED}gradient_{number}/" if number else SUMS) + param.name_hint
