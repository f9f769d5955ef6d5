"""Where the values that outlive a call lie: one layout for training, prediction and export."""

from collections.abc import Iterable

from gradsmith.errors import ShapeError
from gradsmith.ir import Call, postorder
from gradsmith.ir.graph import is_call, users_of
from gradsmith.ir.routine import Routine, StateLayout, StateVar
from gradsmith.lower.tensors import ALIGNMENT, strides_in_order
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.primitives.grouped import grouped_product

ADDRESS_BYTES = 8


def strides_of(slot: StateVar) -> tuple[int, ...]:
    """In elements, for each logical axis."""
    return tuple(map(int, strides_in_order(slot.type.shape, slot.order)))


def plan_state(state: Iterable[StateVar], forward: Routine) -> StateLayout:
    """Lay out `state`. A weight that the `forward` routine only reads permuted is stored so."""
    users = users_of(postorder([expand(forward.graph.result)]))
    orders: dict[str, tuple[int, ...]] = {}
    for var, name in forward.reads.items():
        wanted = {
            user.attrs.axes if isinstance(user, Call) and user.op is op.permute_dims else None
            for user in users.get(var, ())
        }
        # A grouped product reads either order, and its gradient is made in the weight's own.
        products = (each for user in users.get(var, ()) for each in users[user])
        is_grouped = any(is_call(each, grouped_product) for each in products)
        if len(wanted) == 1 and not is_grouped and (order := wanted.pop()) is not None:
            orders[name] = order
    placed: dict[str, StateVar] = {}
    ends = {False: 0, True: 0}
    for each in state:
        name, type_, like, frozen = each.name, each.type, each.like, each.frozen
        if not isinstance(size := type_.nbytes, int):
            raise ShapeError(f"{name} is kept between steps, so it cannot have the shape {type_}")
        order = orders.get(like or name, ())
        if len(order) != type_.ndim or each.mapped:
            order = tuple(range(type_.ndim))
        size = ADDRESS_BYTES if each.mapped else size
        align = ALIGNMENT if size >= ALIGNMENT else 8
        offset = -(-ends[frozen] // align) * align
        # Only what the code depends on, since a layout is part of the cache's key.
        placed[name] = StateVar(
            name, type_, each.role, like=like, mapped=each.mapped, offset=offset, order=order
        )
        ends[frozen] = offset + size
    return StateLayout(placed, ends[False], ends[True])
