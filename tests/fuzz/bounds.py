"""The interpreter's values, each with a bound on how far correct code may be from it.

The bound follows every element through the graph. It is zero where arithmetic is exact in any
order, which the generator's data makes common, and infinite where nothing can be said, as after
comparing two values that are within rounding of each other.
"""

import ml_dtypes
import numpy as np

from gradsmith.ir import Call, Constant, Var
from gradsmith.ir.counts import in_order_of_need
from gradsmith.ir.dtypes import compute_dtype, is_float, numpy_dtype
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.primitive import rules_of
from gradsmith.ops.primitives.counts import DefineCount, define_count
from gradsmith.ops.primitives.grouped import Grouped

GRID = 2.0**-10
FUNCTION_ULPS = 8  # ours and NumPy's together

# The most that a function's slope can be within `e` of `x`.
SLOPES = {
    **dict.fromkeys(["sin", "cos", "tanh"], lambda x, e: 1),
    "erf": lambda x, e: 1.13,
    **dict.fromkeys(["exp", "expm1"], lambda x, e: np.exp(x + e)),
    "log": lambda x, e: 1 / np.maximum(x - e, 0),
    "log1p": lambda x, e: 1 / np.maximum(1 + x - e, 0),
    "sqrt": lambda x, e: 0.5 / np.sqrt(np.maximum(x - e, 0)),
}
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}


def _spacing(dtype):
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)


def _on_grid(x):
    """Whether `x` is among the numbers whose sums float32 holds exactly."""
    return (np.abs(x) < GRID * 2**24) & (np.rint(x / GRID) * GRID == x)


def _unless(certain):
    return np.where(certain, 0.0, np.inf)


def _elementwise(call, y, xs, es):
    name, exact = call.op.name, sum(es) == 0
    (a, b), (ea, eb) = (xs * 2)[:2], (es * 2)[:2]
    if name == "where":
        return np.where(a != 0, es[1], es[2]) + _unless(ea == 0)
    if name in COMPARISONS:
        return _unless(exact | (np.abs(a - b) > ea + eb))
    if name == "grad.after":
        return ea
    if not (is_float(call.dtype) and is_float(call.args[0].dtype)):
        return _unless(exact)
    rounding = _spacing(call.dtype) * np.abs(y)
    if name in ("negative", "abs", "maximum", "minimum"):
        return np.maximum(ea, eb)
    if name in ("add", "subtract", "astype"):
        return np.where(exact, 0, sum(es) * (1 + _spacing(call.dtype)) + rounding)
    if name == "multiply":  # which may be fused into a sum, unrounded
        spread = np.abs(a) * eb + np.abs(b) * ea + ea * eb
        return np.where(exact & _on_grid(a * b), 0, spread + rounding)
    if name == "divide":
        spread = (ea + np.abs(y) * eb) / np.maximum(np.abs(b) - eb, 0)
        return np.where(exact, 0, spread + rounding)
    if name in SLOPES:
        own = FUNCTION_ULPS * _spacing(compute_dtype(call.dtype)) * np.abs(y) + rounding
        return np.where(exact, 0, SLOPES[name](a, ea) * ea) + own
    if name == "sign":
        return _unless(exact | (np.abs(a) > ea))
    if name == "power":
        return _unless(exact) + FUNCTION_ULPS * rounding
    return _unless(exact)


def _summed(call, y, apply, xs, es):
    """For an op that adds up its operands' elements, or their products, in any order."""
    if not is_float(call.dtype):
        return _unless(apply(*(np.ones_like(e) for e in es)) * any(e.any() for e in es) == 0)
    size = apply(*map(np.abs, xs))
    spread = apply(*(np.abs(x) + e for x, e in zip(xs, es, strict=True))) - size
    if call.op.kind is not Kind.CONTRACT:
        spread, xs_on_grid = apply(*es), xs
    else:
        xs_on_grid = [x * GRID**0.5 for x in xs]
    rounding = _spacing(call.dtype) * np.abs(y)
    inputs_exact = not any(e.any() for e in es) and all(_on_grid(x).all() for x in xs_on_grid)
    terms = apply(*map(np.ones_like, xs)) + 2
    reordering = terms * _spacing(compute_dtype(call.dtype)) * (size + spread)
    return np.where(inputs_exact & (size < GRID * 2**24), 0, spread + reordering + rounding)


def _bound(call, y, arrays, es, sizes):
    rules, name = rules_of(call, call.attrs.substitute(sizes)), call.op.name
    kind, reference = call.op.kind, rules.reference
    xs = [array.astype(np.float64) for array in arrays]
    if kind is Kind.ELEMENTWISE:
        return _elementwise(call, y, xs, es)
    if isinstance(rules, Grouped):
        return _summed(call, y, lambda a, b: reference(a, b, arrays[2]), xs[:2], es[:2])
    if kind is Kind.CHECK or call.op is define_count:
        return es[0]
    if kind is Kind.DECODE:
        return 0  # its operands are fresh, and its products exact
    if kind is Kind.REINDEX:
        rules.value = 0  # padding is exact
        return reference(*es) if es else 0
    if kind is Kind.GATHER:
        return reference(es[0], *arrays[1:])
    if kind is Kind.SCATTER:
        rules.reduction = "add"  # whose bound also holds for a maximum or a minimum

        def scatter(base, updates):
            return reference(base, *arrays[1:-1], updates)

        return _summed(call, y, scatter, [xs[0], xs[-1]], [es[0], es[-1]])
    if name in ("max", "min"):
        return es[0].max(rules.axis, keepdims=rules.keepdims)
    if name == "prod":
        units = (es[0] == 0) & np.isin(xs[0], (-1, 0, 1))
        return _unless(units.all(rules.axis, keepdims=rules.keepdims))
    return _summed(call, y, reference, xs, es)


def values_and_bounds(root, arguments, sizes):
    """For each field of the tuple `root`, its value and the bound on each element's error."""
    root, sizes = expand(root), dict(sizes)
    values, bounds = dict(arguments), {}
    for node in in_order_of_need(root.args):
        if isinstance(node, Constant):
            values[node] = node.data
        if not isinstance(node, Call):
            bounds[node] = np.zeros(values[node].shape)
            continue
        names = [Var("x", arg.type) for arg in node.args]
        given = {name: values[arg] for name, arg in zip(names, node.args, strict=True)}
        values[node] = evaluate(node.with_args(names), given, sizes)
        if node.op is define_count:
            sizes[DefineCount.of(node).count] = int(values[node])
        arrays, es = ([table[arg] for arg in node.args] for table in (values, bounds))
        with np.errstate(all="ignore"):
            y = values[node].astype(np.float64)
            bound = np.broadcast_to(_bound(node, y, arrays, es, sizes), y.shape)
            if is_float(node.dtype) and node.op.kind is not Kind.REINDEX:
                # Denormals are flushed, and a value near the largest may or may not overflow.
                limits = ml_dtypes.finfo(numpy_dtype(node.dtype))
                tiny = 2 * float(limits.tiny)
                bound = bound + tiny * ((bound > 0) | ((y != 0) & (np.abs(y) < tiny)))
                bound = np.where(np.abs(y) + bound < float(limits.max), bound, np.inf)
            bounds[node] = np.where(np.isnan(bound), np.inf, bound)
    return [(values[field], bounds[field]) for field in root.args]
