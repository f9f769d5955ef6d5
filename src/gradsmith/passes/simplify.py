"""Sharing equal work and dropping needless work, on a graph of primitives."""

from typing import Any

from gradsmith.ir import Call, Constant, Expr, Tuple, TupleItem, located, postorder
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import is_call, users_of
from gradsmith.ir.subgraph import map_bodies
from gradsmith.ops import op
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.interpreter import evaluate
from gradsmith.ops.primitive import Primitive, Rules, rules_of
from gradsmith.ops.primitives.arithmetic import is_constant
from gradsmith.ops.primitives.grouped import TRANSPOSED, grouped_outer
from gradsmith.ops.primitives.views import unstretched


@young_collections_only()
def simplify(root: Expr) -> Expr:
    """Merge equal nodes, fold scalar constants, and apply each op's own simplifications."""
    return _absorb_scatters(Simplifier().visit(root))


class Simplifier:
    """Equal expressions that one simplifier visits come back as one node."""

    def __init__(self) -> None:
        self.images: dict[Expr, Expr] = {}
        self.by_value: dict[Any, Expr] = {}

    def visit(self, root: Expr) -> Expr:
        images = self.images
        for node in postorder([root], stop=images):
            args = tuple(map(images.__getitem__, node.args))
            key = identity_of(node, args)
            image = self.by_value.get(key)
            if image is None:
                with located(node.origin):
                    same = args == node.args and not isinstance(node, TupleItem)
                    image = map_bodies(node if same else node.with_args(args), simplify)
                    simpler = _simpler(image)
                if simpler is not None:
                    image = self.visit(simpler)
                self.by_value[key] = images[image] = image
            images[node] = image
        return images[root]


def identity_of(node: Expr, args: tuple[Expr, ...]) -> Any:
    if isinstance(node, Call):
        return node.op, args, node.arity, node.attrs
    if isinstance(node, Constant):
        return node.type, node.data.tobytes()
    if isinstance(node, TupleItem):
        return args, node.index
    return args if isinstance(node, Tuple) else node


def _simpler(node: Expr) -> Expr | None:
    if not isinstance(node, Call) or not isinstance(node.op, Primitive):
        return None
    has_rule = node.op.rules.simplified is not Rules.simplified
    if has_rule and (own := rules_of(node).simplified()) is not None:
        return own
    if node.op.kind is Kind.ELEMENTWISE:
        if all(isinstance(arg, Constant) and arg.data.size == 1 for arg in node.args):
            return Constant(evaluate(node))
        # Compute before stretching: once for each distinct element.
        narrow = tuple(map(unstretched, node.args))
        if narrow != node.args:
            return op.broadcast_to(node.with_args(narrow), node.shape)
    elif node.op is op.permute_dims and is_call(node.args[0], grouped_outer):
        if node.attrs.axes == TRANSPOSED:  # a gradient that lies as its weight does fuses with it
            x1, x2, ends = node.args[0].args
            with located(node.args[0].origin):  # for a profile, it is still that product
                return grouped_outer(x2, x1, ends)
    elif node.op in (op.reshape, op.permute_dims, op.slice):
        source = unstretched(node.args[0])
        if source is not node.args[0] and source.tensor_type.size == 1:
            return op.broadcast_to(op.reshape(source, ()), node.shape)
    return None


def _is_sparse(node: Expr) -> bool:
    """Whether `node` adds some updates into zeros."""
    return (
        isinstance(node, Call)
        and kind_of(node) is Kind.SCATTER
        and node.attrs.reduction == "add"
        and is_constant(unstretched(node.args[0]), 0)
    )


def _absorb_scatters(root: Expr) -> Expr:
    """`a + scatter(0, i, u)` becomes `scatter(a, i, u)`, which touches only the rows `i`.

    So do `a - scatter(0, i, u)` and a scalar multiple of the scatter: plain SGD on an embedding.
    """
    order = postorder([root])
    if not any(map(_is_sparse, order)):
        return root
    users = users_of(order)
    images: dict[Expr, Expr] = {}
    for node in order:
        args = tuple(map(images.__getitem__, node.args))
        if args == node.args and not any(kind_of(arg) is Kind.SCATTER for arg in args):
            images[node] = node
            continue
        with located(node.origin):
            image = node if args == node.args else node.with_args(args)
            for side, (old, new) in enumerate(zip(node.args, args, strict=True)):
                if len(args) == 2 and len(users[old]) == 1 and _is_sparse(new):
                    absorbed = _absorbed(image, new, args[1 - side], side)
                    if absorbed is not None:
                        image = absorbed
                        break
        images[node] = image
    return images[root]


def _absorbed(node: Expr, sparse: Expr, other: Expr, side: int) -> Expr | None:
    if not isinstance(node, Call) or other is sparse or node.type != sparse.type:
        return None
    if sparse.dtype in HALVES:  # scaled one by one, small updates would round to zero
        return None
    zeros, *indices, updates = sparse.args
    if node.op is op.multiply and other.ndim == 0:
        return sparse.with_args([zeros, *indices, updates * other])
    if other.type == sparse.type and (node.op is op.add or (node.op is op.subtract and side == 1)):
        return sparse.with_args([other, *indices, updates if node.op is op.add else -updates])
    return None
