"""Finding the logits behind a model's final softmax or sigmoid.

permute_dims(softmax(x, -1), (0, 2, 1))  ->  permute_dims(x, (0, 2, 1)), for classes on axis 1
"""

from gradsmith.ir import Call, Expr, Tuple, TupleItem
from gradsmith.ir.dims import product
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import field, is_call
from gradsmith.ops import op
from gradsmith.ops.composite import Composite, body_of
from gradsmith.ops.definition import op_of
from gradsmith.ops.nn.modes import mode_rule_of
from gradsmith.ops.primitive import Primitive, rules_of
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.ops.primitives.markers import Identity

_VIEWS = (op.permute_dims, op.reshape, op.broadcast_to, op.slice, op.gather, op.concat)
_DEEPEST = 100  # ops between the activation and the result; it bounds the recursion


def before_softmax(y: Expr, axis: int) -> Expr:
    """The `x` for which `y` is `softmax(x, axis)`, or `y` itself if it does not end that way."""
    found = _logits(y, axis, _DEEPEST)
    return y if found is None else found


def before_sigmoid(y: Expr) -> Expr:
    """The `x` for which `y` is `sigmoid(x)`, or `y` itself if it does not end that way."""
    found = _logits(y, None, _DEEPEST)
    return y if found is None else found


def _logits(y: Expr, axis: int | None, depth: int) -> Expr | None:
    """What is behind a softmax along `axis` or, if that is None, behind a sigmoid."""
    if not depth or not is_float(y.dtype):
        return None
    if (body := _body(y)) is not None:
        return _logits(body, axis, depth - 1)
    if not isinstance(y, Call):
        return None
    if (x := _of_sigmoid(y) if axis is None else _of_softmax(y, axis)) is not None:
        return x
    if y.op is op.nn.by_mode:  # often only inference ends in the activation
        found = [_logits(arg, axis, depth - 1) for arg in y.args]
        args = [old if new is None else new for old, new in zip(y.args, found, strict=True)]
        return None if all(x is None for x in found) else y.with_args(args)
    if y.op in _VIEWS:
        if axis is not None and (axis := _source_axis(y, axis)) is None:
            return None
    elif not isinstance(y.op, Primitive) or not (
        y.op is op.astype or isinstance(rules_of(y), Identity)
    ):
        return None
    args = list(y.args)
    for at in range(len(args) if y.op is op.concat else 1):
        if (x := _logits(args[at], axis, depth - 1)) is None:
            return None
        args[at] = x
    return y.with_args(args)


def _body(y: Expr) -> Expr | None:
    """What `y` stands for, if it is a composite whose body is as good, or a field of one."""
    if isinstance(y, TupleItem):
        whole = y.args[0] if isinstance(y.args[0], Tuple) else _body(y.args[0])
        return None if whole is None else field(whole, y.index)
    if isinstance(y, Call) and isinstance(y.op, Composite):
        has_rules = op_of(y).gradient_rule or mode_rule_of(y)
        return None if has_rules and y.op is not op.take else body_of(y)
    return None


def _of_softmax(y: Call, axis: int) -> Expr | None:
    match y:
        case Call(op.nn.softmax, [x]) if y.attrs.axis == axis:
            return x
        case Call(op.divide, [Call(op.exp, [x]) as exps, Call(op.sum, [summed]) as total]):
            is_total = summed is exps and total.attrs.axis == (axis,) and total.attrs.keepdims
            return x if is_total else None
    return None


def _of_sigmoid(y: Call) -> Expr | None:
    match y:
        case Call(op.sigmoid, [x]):
            return x
        case Call(op.divide, [top, Call(op.add, [a, b])]) if is_constant(top, 1):
            for one, power in ((a, b), (b, a)):
                if is_constant(one, 1) and is_call(power, op.exp) and power.type == y.type:
                    return -power.args[0]
    return None


def _source_axis(view: Call, axis: int) -> int | None:
    """The axis of a view's operand that becomes its `axis`, if that keeps every class."""
    source, size = view.args[0].shape, view.shape[axis]
    if view.op is op.permute_dims:
        return int(view.attrs.axes[axis])
    if view.op is op.reshape:
        inner = product(view.shape[axis + 1 :])
        fits = (a for a, n in enumerate(source) if n == size and product(source[a + 1 :]) == inner)
        return next(fits, None)
    at = axis + len(source) - view.ndim
    indexed = len(view.args) - 1 if view.op is op.gather else 0
    is_whole = at >= indexed and source[at] == size
    return at if is_whole else None
