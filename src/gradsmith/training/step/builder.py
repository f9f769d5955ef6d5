"""Building a step's graphs from a backbone, a loss and an optimizer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gradsmith.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gradsmith.ir import Expr, Graph, TensorType, Tuple, Var, const, located
from gradsmith.ir.dtypes import HALVES, compute_dtype
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.names import listed
from gradsmith.ops import op
from gradsmith.ops.branches import provided
from gradsmith.ops.gradient import grad
from gradsmith.ops.nn.common import widened
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.guards import check_gradients
from gradsmith.passes.autodiff.expand import reached
from gradsmith.passes.autodiff.lookups import lookups_of, rows_looked_up
from gradsmith.passes.mode import set_mode
from gradsmith.passes.precision import check_precision
from gradsmith.training.optimizer.base import Optimizer
from gradsmith.training.optimizer.plan import UpdatePlan
from gradsmith.training.settings import as_count, as_hyperparameter
from gradsmith.training.step.accumulation import Accumulation
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.inference import (
    evaluate_routine,
    infer_routine,
    predict_routine,
    with_noise_entries,
)
from gradsmith.training.step.masters import master_entry, new_states, precise, running_statistics
from gradsmith.training.step.objective import IN_LOSS, Objective
from gradsmith.training.step.routines import (
    CALLS,
    HYPER,
    INTEGER,
    MASTER,
    OPTIMIZER,
    PENDING,
    SEED,
    SUMS,
    Step,
)

_REAL = TensorType((), "float64")
_CLIP_NORM = HYPER + "clip_norm"


@dataclass(frozen=True)
class StepOptions:
    clip_norm: float | None = None
    accumulate: int = 1
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.clip_norm is not None:
            as_hyperparameter("clip_norm", self.clip_norm)
        as_count("accumulate", self.accumulate)
        as_count("seed", self.seed, least=0)
        check_precision(self.precision)


def plan_optimizer(backbone: Backbone, optimizer: Optimizer) -> UpdatePlan:
    if not isinstance(optimizer, Optimizer):
        raise InvalidTypeError(
            f"expected an optimizer, not {optimizer!r:.80}",
            hint="make one from gs.optimizer, as in gs.optimizer.Adam(1e-3)",
        )
    if not backbone.trainable:
        raise InvalidValueError("the backbone has no parameter to train")
    return UpdatePlan(optimizer, backbone.trainable, backbone.other_names)


@young_collections_only()
def build_step(
    backbone: Backbone, objective: Objective, plan: UpdatePlan, options: StepOptions
) -> Step:
    builder = _Builder(backbone, objective, plan, options)
    predict, train = predict_routine(backbone), builder.train()
    reporting = builder.reporting(train)
    return Step(
        plan.name,
        with_noise_entries(builder.entries, predict),
        train,
        predict,
        partial(infer_routine, backbone),
        partial(evaluate_routine, backbone, objective),
        builder.flush() if options.accumulate > 1 else None,
        options.precision,
        reporting,
    )


def weight_entries(backbone: Backbone) -> list[StateVar]:
    roles = dict.fromkeys(backbone.params, Role.FROZEN)
    roles |= dict.fromkeys(backbone.trainable, Role.PARAMETER)
    roles |= dict.fromkeys(backbone.states, Role.STATE)
    return [
        StateVar(
            var.name_hint,
            var.tensor_type,
            role,
            aliases=backbone.aliases[var.name_hint],
            views=backbone.views_of(var.name_hint),
            copy_of=backbone.copies.get(var.name_hint),
            is_mask=var.name_hint in backbone.masks,
        )
        for var, role in roles.items()
    ]


class _Builder:
    """The routines that change the state."""

    def __init__(
        self, backbone: Backbone, objective: Objective, plan: UpdatePlan, options: StepOptions
    ) -> None:
        self.backbone, self.objective, self.options = backbone, objective, options
        self.vars = {var.name_hint: var for var in (*backbone.params, *backbone.states)}
        self.conditions: list[Expr] = []  # in training mode, as are the next
        self.predictions: list[Expr] = []
        self.applied: Sequence[Expr] = ()  # the gradients that the last `_update` was given
        split = None
        with located(IN_LOSS):
            if options.accumulate > 1:
                split = objective.decomposed(backbone, training=True)
            terms = [*split.shares.values()] if split else [objective.value(backbone.predictions)]
        shares, self.states = self._forward(terms)
        with located(IN_LOSS):
            # A finished loss leaves each gradient one consumer, its update, to be fused with.
            self.loss = as_dtype_of(split.of(shares), split.dtype) if split else shares[0]
            trainable = backbone.trainable
            self.accumulation = sums = Accumulation(split, shares, trainable) if split else None
            # The parameters that learn. Other trainable ones have no gradient, and are left alone.
            self.learning = sums.learning if sums else reached(self.loss, trainable)
        self.plan = plan.sparing(set(backbone.trainable).difference(self.learning))
        self.entries = tuple(self._entries())
        names = Counter(name for entry in self.entries for name in (entry.name, *entry.aliases))
        if clashes := [name for name, count in names.items() if count > 1]:
            raise InvalidValueError(f"a trainer keeps these names for itself: {listed(clashes)}")
        self.vars = {entry.name: self._var(entry.name, entry.type) for entry in self.entries}

    def _var(self, name: str, type_: TensorType) -> Var:
        """An entry's variable. The forward pass needs some before all entries are known."""
        return self.vars.setdefault(name, Var(name, type_))

    def _entries(self) -> Iterator[StateVar]:
        backbone, options = self.backbone, self.options
        for entry in weight_entries(backbone):
            yield entry._replace(spared=self._spared(entry.name))
        halves = [var for var in self.learning if var.dtype in HALVES]
        yield from map(master_entry, (*halves, *running_statistics(backbone)))
        yield from (kept._replace(name=OPTIMIZER + kept.name) for kept in self.plan.state)
        for name, value in self.plan.settings.items():
            yield StateVar(HYPER + name, _REAL, Role.HYPERPARAMETER, value)
        if options.clip_norm is not None:
            yield StateVar(_CLIP_NORM, _REAL, Role.HYPERPARAMETER, float(options.clip_norm))
        yield StateVar(SEED, INTEGER, Role.RANDOM, int(options.seed))
        yield StateVar(CALLS, INTEGER, Role.RANDOM)
        if self.accumulation is not None:
            yield from self.accumulation.entries()

    def _spared(self, name: str) -> tuple[str, ...]:
        if name not in self.plan.spared:
            return ()
        sums = [SUMS + name] if self.options.accumulate > 1 else []
        return (*(OPTIMIZER + slot for slot in self.plan.spared[name]), *sums)

    def _forward(self, terms: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The loss's `terms` and the new states, in training mode, which decides what learns."""
        backbone = self.backbone
        masters = {var: self._var(*master_entry(var)[:2]) for var in running_statistics(backbone)}
        key = op.random.fold_in(self._var(SEED, INTEGER), self._var(CALLS, INTEGER))
        conditions = self.objective.conditions(backbone)
        groups = terms, new_states(backbone, masters), conditions, backbone.predictions
        in_mode = set_mode(Tuple(map(Tuple, groups)), True, key).args
        shares, states, self.conditions, self.predictions = (list(group.args) for group in in_mode)
        return shares, states

    def train(self) -> Routine:
        backbone, loss = self.backbone, provided(self.conditions, self.loss)
        if self.accumulation is None:
            with located(IN_LOSS):
                gradients = grad(self.loss, self.learning).args
            writes = self._update(gradients)
        else:
            writes = self._accumulate(self.accumulation)
        writes |= self._stored(backbone.states, self.states)
        writes[CALLS] = self.vars[CALLS] + 1
        if self.objective.rows != 1:
            loss = op.require(loss, self.objective.rows - 1, "cannot train on an empty batch")
        arguments = (*backbone.inputs, *self.objective.targets)
        return self._routine(arguments, op.check_finite(loss, "the loss"), writes)

    def reporting(self, train: Routine) -> Routine:
        """`train`, which was built last, with all the results in RETURNS."""
        (params, loss), (first, *others) = train.graph, self.predictions
        norm = op.sqrt(reduce(op.add, _squares(self.applied))) if self.applied else const(0.0)
        predictions = Tuple(self.predictions) if others else first
        results = Tuple([loss, predictions, as_dtype_of(norm, compute_dtype(loss.dtype))])
        return train._replace(graph=Graph(params, results))

    def flush(self) -> Routine:
        assert self.accumulation is not None
        writes = self._update(self.accumulation.gradients(self.vars))
        for entry in self.entries:
            if entry.role == Role.ACCUMULATOR:
                writes[entry.name] = op.zeros(entry.type.shape, entry.type.dtype)
        return self._routine((), self.vars[PENDING], writes)

    def _routine(self, arguments: Sequence[Var], result: Expr, writes: dict[str, Expr]) -> Routine:
        reads = {var: name for name, var in self.vars.items()}
        changed = {name: new for name, new in writes.items() if new is not self.vars[name]}
        return Routine(Graph((*arguments, *reads), result), reads, changed)

    def _accumulate(self, accumulation: Accumulation) -> dict[str, Expr]:
        """Add this call to the sums and, if it is the last of its group, spend and clear them."""
        sums = {
            name: self.vars[name] + as_dtype_of(term, self.vars[name].dtype)
            for name, term in accumulation.added.items()
        }
        is_last = sums[PENDING] >= int(self.options.accumulate)
        stepped = self._update(accumulation.gradients(sums))
        writes = {name: op.where(is_last, new, self.vars[name]) for name, new in stepped.items()}
        return writes | {name: op.where(is_last, 0, total) for name, total in sums.items()}

    def _update(self, gradients: Sequence[Expr]) -> dict[str, Expr]:
        self.applied = gradients
        if self.options.clip_norm is not None and gradients:
            names = [param.name_hint for param in self.learning]
            gradients = _clipped(gradients, names, self.vars[_CLIP_NORM])
        state = [self.vars[OPTIMIZER + kept.name] for kept in self.plan.state]
        settings = {name: self.vars[HYPER + name] for name in self.plan.settings}
        params = [self._precise(var) for var in self.learning]
        new_params, new_state = self.plan.apply(
            params, gradients, state, settings, self._lazy_rows()
        )
        return self._stored((*self.learning, *state), (*new_params, *new_state))

    def _lazy_rows(self) -> dict[str, Expr]:
        """The rows of each table that a lazy optimizer changes."""
        if not self.plan.lazy:
            return {}
        found = lookups_of([self.loss], set(self.learning))
        tables = [var for var in self.learning if var in found]
        if tables and self.accumulation is not None:
            raise UnsupportedError(
                f"{self.plan.name} cannot accumulate the gradient of the table {tables[0]}",
                hint="train on the whole batch at once, or use Adagrad",
            )
        return {var.name_hint: rows_looked_up(found[var]) for var in tables}

    def _precise(self, weight: Var) -> Expr:
        master = self.vars.get(MASTER + weight.name_hint)
        return weight if master is None else precise(weight, master)

    def _stored(self, variables: Sequence[Var], values: Sequence[Expr]) -> dict[str, Expr]:
        """The writes of new values: whole to a master copy, and rounded to its weight."""
        writes = {}
        for var, value in zip(variables, values, strict=True):
            writes[var.name_hint] = as_dtype_of(value, var.dtype)
            if MASTER + var.name_hint in self.vars:
                writes[MASTER + var.name_hint] = value
        return writes


def _squares(gradients: Sequence[Expr]) -> list[Expr]:
    return [as_dtype_of(op.sum(g * g), "float64") for g in map(widened, gradients)]


def _clipped(gradients: Sequence[Expr], names: Sequence[str], limit: Expr) -> list[Expr]:
    """`gradients`, scaled together to a joint norm within `limit`, as PyTorch does it."""
    wide = [widened(gradient) for gradient in gradients]
    squares = _squares(wide)
    culprit: Expr = const(0, "int64")
    for number, square in reversed(list(enumerate(squares, 1))):
        culprit = op.where(square < float("inf"), culprit, number)
    norm = op.sqrt(reduce(op.add, squares)) + check_gradients(culprit, names).astype("float64")
    factor = op.minimum(limit / (norm + 1e-6), 1)
    factors = {dtype: as_dtype_of(factor, dtype) for dtype in {g.dtype for g in wide}}
    return [g * factors[g.dtype] for g in wide]
