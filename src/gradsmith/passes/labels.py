"""Labelling nodes with the op that the user wrote, which a profile groups its kernels by."""

from gradsmith.ir import Call, Expr, located, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops.gradient import vjp


def label_kinds(root: Expr) -> Expr:
    """A copy of `root` in which each call's origin names its op. Passes hand origins on."""
    images: dict[Expr, Expr] = {}
    for node in postorder([root]):
        kind = node.op.name if isinstance(node, Call) and node.op is not vjp else ""
        kind = node.origin.kind or kind.rpartition(".")[2]
        with located(node.origin._replace(kind=kind, backward=is_call(node, vjp))):
            images[node] = node.with_args([images[x] for x in node.args]) if node.args else node
    return images[root]
