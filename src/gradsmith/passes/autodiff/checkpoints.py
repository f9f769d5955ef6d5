"""Second copies of checkpointed regions, for the backward pass to read.

Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016).
"""

from collections.abc import Sequence

from gradsmith.ir import Expr, located
from gradsmith.ir.counts import defined_by
from gradsmith.ir.graph import is_call
from gradsmith.ops.gradient import watch
from gradsmith.ops.primitives.markers import end_checkpoint, recompute, start_checkpoint


def _regions(order: Sequence[Expr]) -> dict[Expr, Expr]:
    """For each node that is recomputed, in order, one node that stands for its whole region.

    A region runs from `start_checkpoint`s up to `end_checkpoint`s. Two that meet are one.
    """
    leaders: dict[Expr, Expr] = {}

    def leader(node: Expr) -> Expr:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in order:
        if is_call(node, start_checkpoint):
            leaders[node] = node
        elif not is_call(node, end_checkpoint):
            for arg in node.args:
                if arg in leaders:
                    leaders[leader(arg)] = leaders.setdefault(node, leader(arg))
    return {node: leader(node) for node in leaders}


def recomputed_copies(order: Sequence[Expr]) -> dict[Expr, Expr]:
    """A copy of each node of a postorder that lies between checkpoint markers.

    The copies start from `grad.recompute` of the region's inputs, so no pass merges them with the
    originals, which are then free to die early. Each region has a tag of its own.
    """
    taken = (node.attrs.tag for node in order if is_call(node, recompute))
    first_tag = max(taken, default=0) + 1
    tags: dict[Expr, int] = {}
    copies: dict[Expr, Expr] = {}
    for node, region in _regions(order).items():
        with located(node.origin):
            if is_call(node, start_checkpoint):
                tag = tags.setdefault(region, first_tag + len(tags))
                copies[node] = recompute(node.args[0], tag)
            # A gradient by a `watch` would miss the uses of a copy, and a count is found once.
            elif not is_call(node, watch) and defined_by(node) is None:
                copies[node] = node.with_args([copies.get(arg, arg) for arg in node.args])
    return copies
