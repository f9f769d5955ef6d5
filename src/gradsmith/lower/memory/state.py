"""Where the values that outlive a call lie: one layout for training, prediction and export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradsmith.errors import ShapeError
from gradsmith.ir import Call, Graph, TensorType, Var, postorder
from gradsmith.ir.graph import users_of
from gradsmith.lower.tensors import ALIGNMENT, strides_in_order
from gradsmith.ops import op
from gradsmith.ops.composite import expand


class Slot(NamedTuple):
    """A named tensor of static shape. `like` names a slot whose order of axes it shares.

    An element is updated together with that of `like`, or not at all, unless the slot is `apart`.
    """

    name: str
    type: TensorType
    frozen: bool = False
    like: str | None = None
    apart: bool = False


class Placement(NamedTuple):
    type: TensorType
    frozen: bool
    offset: int  # in bytes, within the state or the frozen block
    order: tuple[int, ...]  # the logical axes, outermost in memory first
    owner: str  # slots of one owner are updated together

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, for each logical axis."""
        return tuple(map(int, strides_in_order(self.type.shape, self.order)))


@dataclass(frozen=True)
class StateLayout:
    slots: Mapping[str, Placement]
    state_bytes: int = 0
    frozen_bytes: int = 0


def plan_state(slots: Sequence[Slot], graph: Graph, reads: Mapping[Var, str]) -> StateLayout:
    """Lay out `slots`. A weight that the forward `graph` only reads permuted is stored so."""
    users = users_of(postorder([expand(graph.result)]))
    orders: dict[str, tuple[int, ...]] = {}
    for var, name in reads.items():
        wanted = {
            user.attrs.axes if isinstance(user, Call) and user.op is op.permute_dims else None
            for user in users.get(var, ())
        }
        if len(wanted) == 1 and (order := wanted.pop()) is not None:
            orders[name] = order
    placed: dict[str, Placement] = {}
    ends = {False: 0, True: 0}
    for name, type_, frozen, like, apart in slots:
        if not isinstance(size := type_.nbytes, int):
            raise ShapeError(f"{name} is kept between steps, so it cannot have the shape {type_}")
        order = orders.get(like or name, ())
        if len(order) != type_.ndim:
            order = tuple(range(type_.ndim))
        align = ALIGNMENT if size >= ALIGNMENT else 8
        offset = -(-ends[frozen] // align) * align
        placed[name] = Placement(type_, frozen, offset, order, name if apart else like or name)
        ends[frozen] = offset + size
    return StateLayout(placed, ends[False], ends[True])
