"""Float32 master copies, in which small changes to half-precision weights add up."""

from collections.abc import Mapping

from gradsmith.ir import Expr, TensorType, TupleItem, Var
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.graph import is_call
from gradsmith.ir.routine import Role, StateVar
from gradsmith.ops import op
from gradsmith.training.step.backbone import Backbone
from gradsmith.training.step.routines import MASTER

_STATISTICS = {1: "moving_mean", 2: "moving_var"}  # by their place among batch norm's results


def master_entry(weight: Var) -> StateVar:
    name = weight.name_hint
    return StateVar(MASTER + name, TensorType(weight.shape, "float32"), Role.OPTIMIZER, like=name)


def precise(weight: Expr, master: Expr) -> Expr:
    """`master` where it rounds to `weight`. Elsewhere the weight has been set, as a device may."""
    is_current = op.equal(op.astype(master, weight.dtype), weight)
    return op.where(is_current, master, op.astype(weight, "float32"))


def running_statistics(backbone: Backbone) -> dict[Var, TupleItem]:
    """The half-precision states that a batch norm updates, with their new values."""
    pairs = zip(backbone.states, backbone.new_states, strict=True)
    return {
        state: new
        for state, new in pairs
        if state.dtype in HALVES and isinstance(new, TupleItem) and _updates(new, state)
    }


def _updates(new: TupleItem, state: Var) -> bool:
    call, name = new.args[0], _STATISTICS.get(new.index, "")
    return is_call(call, op.nn.batch_norm) and call.operands().get(name) is state


def new_states(backbone: Backbone, masters: Mapping[Var, Expr]) -> list[Expr]:
    """The backbone's new states, in float32 for the `running_statistics`."""
    states = dict(zip(backbone.states, backbone.new_states, strict=True))
    for state, new in running_statistics(backbone).items():
        call = new.args[0]
        args = [precise(state, masters[state]) if arg is state else arg for arg in call.args]
        states[state] = call.with_args(args)[new.index]
    return list(states.values())
