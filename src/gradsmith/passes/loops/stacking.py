"""Running a primitive for all the steps of a loop at once, on operands that are stacked."""

from collections.abc import Sequence

from gradsmith.ir import Call, Dim, Expr
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.ops.primitives.contraction import LETTERS, Contract
from gradsmith.ops.primitives.markers import Identity
from gradsmith.ops.primitives.reductions import Reduction
from gradsmith.ops.tensor.ordering import after
from gradsmith.ops.tensor.shapes import reshaped

_VIEWS = (op.permute_dims, op.reshape, op.broadcast_to, op.windows)


def cost_of(node: Expr) -> int | None:
    """The additions that an element takes, if it is computed by itself."""
    if not isinstance(node, Call) or not isinstance(node.op, Primitive):
        return None
    return node.op.rules.cost if node.op.kind in (Kind.ELEMENTWISE, Kind.REINDEX) else None


def is_free_view(node: Expr) -> bool:
    """Whether `node` shows all of its operand, which is then the better thing to store."""
    widens = is_call(node, op.astype) and node.args[0].dtype in HALVES and node.dtype == "float32"
    return widens or (isinstance(node, Call) and node.op in _VIEWS)


def is_aligned(call: Call) -> bool:
    """Whether each element comes from the same place in operands that are broadcast."""
    is_identity = isinstance(call.op, Primitive) and issubclass(call.op.rules, Identity)
    return is_identity or kind_of(call) is Kind.ELEMENTWISE or call.op is op.broadcast_to


def can_stack(node: Expr, varies: Sequence[bool]) -> bool:
    """Whether `stack_call` takes `node`, where these of its operands vary from step to step."""
    if not isinstance(node, Call) or not isinstance(node.op, Primitive) or node.op is after:
        return False
    if node.op is op.gather:
        return not varies[0]
    if is_aligned(node):
        return kind_of(node) is Kind.ELEMENTWISE or len(node.args) == 1
    others = (*_VIEWS, op.slice, op.unslice, op.concat, op.contract)
    return node.op in others or isinstance(rules_of(node), Reduction)


def _of_rank(x: Expr, ndim: int) -> Expr:
    """A stacked `x`, ready to broadcast against steps of `ndim` axes."""
    return reshaped(x, (x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]))


def stacked_subscripts(call: Call, varies: Sequence[bool], summed: bool) -> str:
    *terms, result = Contract.of(call).terms()
    step = next(letter for letter in LETTERS if letter not in call.attrs.subscripts)
    first, second = (step * on + term for on, term in zip(varies, terms, strict=True))
    return f"{first},{second}->{step * (not summed)}{result}"


def stack_call(call: Call, args: Sequence[Expr], varies: Sequence[bool], length: Dim) -> Expr:
    """The stacked results of `call`. Each of `args` that `varies` is stacked."""
    pairs, attrs = list(zip(args, varies, strict=True)), call.attrs
    if call.op is op.broadcast_to:
        return op.broadcast_to(_of_rank(args[0], call.ndim), (length, *call.shape))
    if is_aligned(call):
        return call.with_args([_of_rank(x, call.ndim) if on else x for x, on in pairs])
    if call.op is op.contract:
        return op.contract(args[0], args[1], stacked_subscripts(call, varies, summed=False))
    if call.op is op.gather:
        ndim = max(index.ndim for index in call.args[1:])
        return op.gather(args[0], [_of_rank(x, ndim) if on else x for x, on in pairs[1:]])
    if call.op is op.concat:
        parts = [x if on else op.broadcast_to(x, (length, *x.shape)) for x, on in pairs]
        return op.concat(parts, attrs.axis + 1)
    changed = dict(attrs.items())
    for name, first in (("shape", length), ("starts", 0), ("steps", 1)):
        if name in attrs:
            changed[name] = (first, *attrs[name])
    if call.op is op.permute_dims:
        changed["axes"] = (0, *(axis + 1 for axis in attrs.axes))
    else:
        changed |= {k: tuple(axis + 1 for axis in attrs[k]) for k in ("axis", "axes") if k in attrs}
    return call.op(args[0], **changed)
