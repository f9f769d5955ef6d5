"""Whether a program's own gradient rule is linear, as every true derivative is."""

from collections.abc import Collection

from gradsmith.ir import Call, Expr, TensorType, Tuple, Var, postorder, rewrite
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.custom_gradient import CustomGradient
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.passes.autodiff.expand import expand_gradients
from gradsmith.passes.simplify import simplify


def is_linear(call: Call) -> bool:
    """Whether the rule of the `grad.custom` is provably linear in its seeds."""
    rule = CustomGradient.of(call)
    # Variables keep the search inside the rule, and keep the placeholders apart.
    names = {x: Var("x", x.type) for x in (*rule.outputs, *rule.inputs, *rule.seeds)}
    root = simplify(expand(expand_gradients(rewrite(Tuple(rule.gradients), replace=names))))
    linear: set[Expr] = {names[seed] for seed in rule.seeds}
    for node in postorder(root.args):
        if not linear.isdisjoint(node.args):
            if not _keeps_linear(node, linear):
                return False
            linear.add(node)
    return all(x in linear or _is_zero(x) for x in root.args)


def _is_zero(x: Expr) -> bool:
    while isinstance(x, Call) and x.op in (op.broadcast_to, op.reshape, op.permute_dims):
        x = x.args[0]
    return is_constant(x, 0)


def _keeps_linear(node: Expr, linear: Collection[Expr]) -> bool:
    if not isinstance(node, Call) or not isinstance(node.type, TensorType):
        return False
    kind, given = kind_of(node), [x in linear for x in node.args]
    if not is_float(node.dtype):
        return False
    if node.op is op.multiply or kind is Kind.CONTRACT:
        return sum(given) == 1
    if node.op is op.divide:
        return not given[1]
    if node.op in (op.unslice, op.scatter):
        is_additive = (
            node.attrs.get("value", 0) == 0 and node.attrs.get("reduction", "add") == "add"
        )
    else:
        sums = (op.add, op.subtract, op.negative, op.where, op.astype, op.sum)
        is_additive = node.op in sums or kind in (Kind.REINDEX, Kind.GATHER, Kind.SCAN)
    return is_additive and all(x in linear or _is_zero(x) for x in node.args if is_float(x.dtype))
