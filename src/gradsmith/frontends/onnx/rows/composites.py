"""Proving that a composite, called on batched operands, keeps their rows apart.

It can then stay whole, with its own gradient and its kernel.
"""

from collections.abc import Sequence

from gradsmith.errors import Error
from gradsmith.frontends.onnx.rows.layouts import Layout, RowAxis, RowRule, row_rules
from gradsmith.ir import Call, Expr, Poly, Tuple, Var, postorder
from gradsmith.ir.dims import Atom, Dim, symbols_of
from gradsmith.ir.nodes import resize
from gradsmith.ir.types import TensorType, substitute_type
from gradsmith.ops import op
from gradsmith.ops.composite import expand


class _Coupled(Exception):
    """A row's result may depend on other rows, on their number, or on its place among them."""


def batched_var(x: Expr, layout: Layout, batch: Poly) -> Var:
    shape = x.shape if layout is None else layout.batched(x.shape, batch)
    return Var("operand", TensorType(shape, x.dtype))


def whole_rule(call: Call, operands: Sequence[Layout], batch: Poly) -> RowRule | None:
    """The rule of a composite for these layouts of its operands, if it has one."""
    if call.op is op.nn.by_mode:  # its body shows only one of the two
        first = next(each for each in operands if each is not None)
        return RowRule([first, first], first) if set(operands) <= {first, None} else None
    args = [batched_var(*pair, batch) for pair in zip(call.args, operands, strict=True)]
    layouts: dict[Expr, Layout] = dict(zip(args, operands, strict=True))
    try:
        body = expand(call.with_args(args))
        for node in postorder([body], stop=layouts):
            layouts[node] = _layout(node, [layouts[arg] for arg in node.args], batch)
        is_same_op = substitute_type(body.type, dict.fromkeys(symbols_of([batch]), 1)) == call.type
    except (Error, _Coupled):
        return None
    return RowRule(operands, layouts[body]) if is_same_op else None


def _layout(node: Expr, operands: list[Layout], batch: Poly) -> Layout:
    if isinstance(node, Tuple):
        return tuple(operands)
    if not node.args and not isinstance(node, Call):
        return None
    if not isinstance(node, Call) or not isinstance(node.type, TensorType):
        raise _Coupled
    (symbol,) = symbols_of([batch])
    one: dict[Atom, Dim] = {symbol: 1}
    if any(
        value != node.attrs.substitute(one)[n] for n, value in node.attrs.items() if n != "shape"
    ):
        raise _Coupled
    shared = [each is None for each in operands]
    if all(shared) and symbol not in symbols_of(node.shape):
        return None
    row = resize(node, [Var("row", substitute_type(arg.type, one)) for arg in node.args], one)
    assert isinstance(row, Call)
    if not all(shared):
        first = shared.index(False)
        rules = row_rules(row, first, operands[first], shared)
        found = [r.result for r in rules if r.build is None and list(r.operands) == operands]
    else:  # copies of one tensor
        found = [*map(RowAxis, range(node.ndim))] if node.op is op.broadcast_to else []
    for layout in found:
        if layout.batched(row.shape, batch) == node.shape:
            return layout
    raise _Coupled
