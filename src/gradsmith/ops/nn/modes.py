"""The trait of ops that compute one thing in training and another in inference."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gradsmith.ir import Call, Expr
from gradsmith.ops.definition import Op, op_of


class Mode(NamedTuple):
    training: bool
    new_key: Callable[[], Expr]  # a random key that no other op is given


# The form of a call in a mode, or None if the call is already that.
ModeRule: TypeAlias = Callable[[Call, Mode], Expr | None]
_rules: dict[Op, ModeRule] = {}


def mode_rule(op: Op) -> Callable[[ModeRule], ModeRule]:
    """Decorate `rule(call, mode)` to make `op` depend on the mode."""

    def register(rule: ModeRule) -> ModeRule:
        _rules[op] = rule
        return rule

    return register


def mode_rule_of(call: Call) -> ModeRule | None:
    return _rules.get(op_of(call))
