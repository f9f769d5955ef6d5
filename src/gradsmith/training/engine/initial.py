"""Starting values: for the weights that a module does not bring, and on request."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from gradsmith.ir import Array, Call, Expr, Tuple, Var, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import users_of
from gradsmith.ir.routine import Role, StateVar
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.training.engine.store import StateStore
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.routines import PARAMETERS, SEED

# What the normalizations call the operands whose neutral value is 1.
_SCALES = ("gamma", "moving_var")


def generator(seed: int, *stream: int) -> np.random.RandomState:
    """NumPy promises that this class's draws stay the same from one release to the next."""
    return np.random.RandomState(np.random.PCG64([seed, *stream]))


def _uniform_within(bound: float, shape: Sequence[int], rng: np.random.RandomState) -> Array:
    return np.asarray(rng.uniform(-bound, bound, shape))


def to_initialize(store: StateStore) -> list[StateVar]:
    """The parameters, except the frozen ones that have values."""
    entries = store.having(PARAMETERS)
    return [each for each in entries if each.role == Role.PARAMETER or each.name in store.unset]


def zero(store: StateStore, entries: Sequence[StateVar]) -> None:
    with store.lock:
        for entry in entries:
            store.fill(entry.name, 0)


def draw_xavier_uniform(store: StateStore, draw: int) -> None:
    """Draw the parameters `to_initialize`. Each number `draw` gives other values."""
    rng = generator(store.scalar(SEED), draw, 2)
    for entry in to_initialize(store):
        shape = [int(size) for size in entry.type.shape]
        bound = math.sqrt(6 / max(sum(shape), 1)) if is_float(entry.type.dtype) else 0
        store.write({entry.name: _uniform_within(bound, shape, rng)})


def starting_values(
    backbone: Backbone, names: Collection[str], seed: int
) -> Iterator[tuple[str, Array]]:
    """Ones for scales and variances, zeros for shifts and states, and Glorot's draws otherwise."""
    users = users_of(postorder([Tuple([*backbone.predictions, *backbone.new_states])]))
    rng, states = generator(seed), set(backbone.states)
    for var in (*backbone.params, *backbone.states):
        if var.name_hint not in names:
            continue
        shape = [int(size) for size in var.shape]
        uses = list(_uses(var, users))
        is_vector = sum(size > 1 for size in shape) <= 1
        if any(_is_scale(call, operand, is_vector and var not in states) for call, operand in uses):
            value = np.ones(shape, var.dtype)
        elif var in states or not is_float(var.dtype) or all(_is_shift(*use) for use in uses):
            value = np.zeros(shape, var.dtype)
        else:
            value = _uniform_within(math.sqrt(6 / max(_fans(shape, uses), 1)), shape, rng)
        yield var.name_hint, value


def _uses(var: Var, users: Mapping[Expr, Sequence[Expr]]) -> Iterator[tuple[Call, str]]:
    """Each call that combines `var` with something else, and the operand that it is there."""
    pending: list[Expr] = [var]
    while pending:
        value = pending.pop()
        for user in users.get(value, ()):
            if not isinstance(user, Call):
                continue
            if len(user.args) == 1 and kind_of(user) in (Kind.REINDEX, Kind.COMPOSITE):
                pending.append(user)
            else:
                yield from ((user, name) for name, arg in user.operands().items() if arg is value)
                if isinstance(user.arity[0], int):
                    yield user, user.op.operand_names[0]


def _is_scale(call: Call, operand: str, may_be_gain: bool) -> bool:
    if operand in _SCALES or (operand == "weight" and call.op.name.endswith("_norm")):
        return True
    return may_be_gain and call.op in (op.multiply, op.divide)


def _is_shift(call: Call, operand: str) -> bool:
    return operand in ("bias", "beta", "moving_mean") or call.op in (op.add, op.subtract)


def _fans(shape: Sequence[int], uses: Sequence[tuple[Call, str]]) -> int:
    """The number of values that an output reads plus the number that an input feeds."""
    layout = next((c.attrs["kernel_layout"] for c, _ in uses if "kernel_layout" in c.attrs), "")
    if len(layout) != len(shape) or not layout:
        return sum(shape[-2:])
    channels = [shape[layout.index(letter)] for letter in "OI"]
    return sum(channels) * math.prod(shape) // max(math.prod(channels), 1)
