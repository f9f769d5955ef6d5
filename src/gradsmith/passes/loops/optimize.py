"""All that is done to the scans of a simplified graph, in order."""

from gradsmith.ir import Expr, postorder
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import is_call
from gradsmith.ir.subgraph import in_bodies, nested_nodes
from gradsmith.ops.control import scan
from gradsmith.passes.loops.checks import check_afterwards
from gradsmith.passes.loops.editing import edit_loops
from gradsmith.passes.loops.motion import (
    absorb_operands,
    hoist_invariants,
    hoist_products,
    sink_products,
)
from gradsmith.passes.loops.residuals import merge_loops, share_residuals
from gradsmith.passes.loops.rows import separate_shared
from gradsmith.passes.simplify import simplify


def has_loops(root: Expr) -> bool:
    return any(is_call(node, scan) for node in postorder([root]))


@young_collections_only()
def optimize_loops(root: Expr, lean: bool = False) -> Expr:
    """`root` with scans that the back end can run. If `lean`, they stack no more than they must."""
    if not has_loops(root):
        return root
    root = merge_loops(in_bodies(root, lambda body: optimize_loops(body, lean)))
    if not lean:
        root = merge_loops(share_residuals(root))
    root = edit_loops(edit_loops(_pruned(root), absorb_operands), hoist_invariants)
    if not lean:
        # Sums first, so that no term of one is stacked.
        root = _pruned(edit_loops(edit_loops(root, sink_products), hoist_products))
    # Last, since the results of a loop with checks no longer show where they come from.
    root = edit_loops(edit_loops(root, check_afterwards), separate_shared)
    return simplify(_pruned(root))


def _pruned(root: Expr) -> Expr:
    """`root` without the results of loops that nothing reads, or only other such results do."""

    def size(x: Expr) -> int:
        return sum(1 + len(node.args) for node in nested_nodes(postorder([x])))

    while has_loops(root):
        before, root = size(root), edit_loops(root, lambda loop: loop.rewrite_body(_pruned))
        if size(root) >= before:
            break
    return root
