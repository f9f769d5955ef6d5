"""Taking checks out of loops, so that no thread and no rank has to stop in the middle of one.

Kernels are safe on any data. The loop carries the first bad value, which is checked after it.
"""

from gradsmith.ir import Call, Expr, TensorType, Var, const, located, rewrite
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.deferred import (
    harmless,
    once_checked,
    part_of,
    passes_check,
    unchecked,
)
from gradsmith.passes.loops.editing import Loop


def check_afterwards(loop: Loop) -> None:
    found: list[tuple[Call, Var, Expr]] = []

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Call) or kind_of(node) is not Kind.CHECK:
            return None
        (x,) = node.args
        culprit = Var("culprit", TensorType(x.shape, x.dtype))
        found.append((node, culprit, op.where(part_of(node, passes_check, culprit), x, culprit)))
        return part_of(node, unchecked, x)

    loop.rewrite_body(lambda body: rewrite(body, rule))
    edge: Expr | None = None
    for check, culprit, following in found:
        start = op.broadcast_to(const(harmless(culprit.dtype), culprit.dtype), culprit.shape)
        with located(check.origin):
            checked = check.with_args([loop.carry(culprit, start, following)])
        total = op.sum(checked.astype("int32"))
        edge = total if edge is None else edge + total
        if loop.gate is not None and loop.gate in loop.carries:
            # On bad values, the loop might never finish by itself.
            bad = op.sum((~part_of(check, passes_check, following)).astype("int32"))
            loop.carries[loop.gate].following &= op.equal(bad, 0)
    if edge is not None:
        loop.results = {n: once_checked(x, edge) for n, x in loop.results.items()}
