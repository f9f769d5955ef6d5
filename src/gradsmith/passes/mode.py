"""Setting a graph's dropout, batch norm and the like to training or to inference."""

import itertools
from collections.abc import Hashable

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Call, Expr, const, rewrite
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.nn.modes import Mode, mode_rule_of
from gradsmith.ops.primitives.random import fold_in


def set_mode(expr: Expr, training: bool, key: Expr | None = None) -> Expr:
    """`expr` with each op in its training or its inference form, inside composites too.

    `key`, an int64 scalar from `random.fold_in`, is needed if an op draws random numbers. Each
    such op gets its own key, numbered by its place in the graph, so a run can be repeated.
    """
    numbers = itertools.count()

    def new_key() -> Expr:
        if key is None:
            raise InvalidValueError("training with dropout needs a random key")
        return fold_in(key, const(next(numbers), "int64"))

    mode = Mode(training, new_key)
    unaffected: set[Hashable] = set()  # layers repeat, and most hold nothing to set

    def in_mode(node: Expr) -> Expr | None:
        if not isinstance(node, Call):
            return None
        if (rule := mode_rule_of(node)) is not None:
            return rule(node, mode)
        if not isinstance(node.op, Composite):
            return None
        signature = node.op, node.arity, node.attrs, tuple(arg.type for arg in node.args)
        if signature in unaffected:
            return None
        body = body_of(node)
        changed = rewrite(body, in_mode, replace={arg: arg for arg in node.args})
        if changed is body:
            unaffected.add(signature)
            return None
        if training and node.op.gradient_rule is not None:
            raise UnsupportedError(
                f"{node.op.name} has dropout inside, whose mask its own gradient rule cannot see",
                hint="move the dropout out of it, or let its body supply the gradient",
            )
        return changed

    return rewrite(expr, in_mode)
