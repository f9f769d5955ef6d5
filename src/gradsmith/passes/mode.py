"""Setting a graph's dropout, batch norm and the like to training or to inference."""

import itertools
from collections.abc import Callable

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Call, Expr, TensorType, Tuple, Var, const, postorder, rewrite
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.control import Scan, scan
from gradsmith.ops.definition import op_of
from gradsmith.ops.nn.dropout import random_bits, uniform
from gradsmith.ops.nn.modes import Mode, mode_rule_of
from gradsmith.ops.primitives.random import fold_in
from gradsmith.ops.primitives.views import iota


def set_mode(expr: Expr, training: bool, key: Expr | None = None) -> Expr:
    """`expr` with each op in its training or its inference form, inside composites too.

    `key`, an int64 scalar from `random.fold_in`, is needed if an op draws random numbers. Each
    such op gets its own key, numbered by its place in the graph, so a run can be repeated. In
    inference only `uniform` and `random_bits` draw, and without a key they stay as they are.
    """
    numbers = itertools.count()

    def new_key() -> Expr:
        if key is None:
            raise InvalidValueError("training with dropout needs a random key")
        return fold_in(key, const(next(numbers), "int64"))

    mode = Mode(training, new_key)
    unaffected: set[tuple[object, ...]] = set()  # layers repeat, and most hold nothing to set
    changes = 0

    def in_mode(node: Expr) -> Expr | None:
        nonlocal changes
        if not isinstance(node, Call):
            return None
        if node.op is scan:
            changed = _loop_in_mode(node, training, None if key is None else new_key)
            changes += changed is not None
            return changed
        if (rule := mode_rule_of(node)) is None:
            return inside(node) if isinstance(node.op, Composite) else None
        draws = node.op in (uniform, random_bits) and key is not None
        changed = rule(node, mode._replace(training=True) if draws else mode)
        changes += changed is not None
        return changed

    def inside(call: Call) -> Expr | None:
        """The body of a composite in the mode, if that makes a difference."""
        signature = call.op, call.arity, call.attrs, tuple(arg.type for arg in call.args)
        if signature in unaffected:
            return None
        before = changes
        body = rewrite(body_of(call), in_mode, replace={arg: arg for arg in call.args})
        if changes == before:
            unaffected.add(signature)
            return None
        if training and op_of(call).gradient_rule is not None:
            raise UnsupportedError(
                f"{call.op.name} holds dropout or the like, which its gradient rule cannot see",
                hint="move that out of it, or let its body supply the gradient",
            )
        return body

    return rewrite(expr, in_mode)


def _loop_in_mode(call: Call, training: bool, new_key: Callable[[], Expr] | None) -> Expr | None:
    """The scan with its body in the mode, and with a key for each step if that draws."""
    rules, key = Scan.of(call), Var("key", TensorType((), "int64"))
    (params, before), count = (rules.body.params, Tuple(rules.body.results)), len(rules.carry)
    after = set_mode(before, training, None if new_key is None else key)
    if after is before:
        return None
    carry, xs, results, gate = [*rules.carry], [*rules.xs], [*after.args], rules.gate
    if new_key is not None and key in postorder(results):
        params = (*params[:count], key, *params[count:])
        if gate is not None and gate < count:  # it may stop long before its length
            carry.append(new_key())
            results.insert(count, fold_in(key, const(-1, "int64")))
        else:
            xs.insert(0, fold_in(new_key(), iota(rules.length)))
            gate = None if gate is None else gate + 1
    body = Subgraph(params, results)
    outputs = list(scan(body, carry, xs, rules.length, rules.reverse, rules.captures, gate))
    return Tuple([*outputs[:count], *outputs[len(carry) :]])
