"""Running every rank's graph in one process, with NumPy standing in for MPI."""

from functools import reduce

import numpy as np

from gradsmith.distributed.sharding.exchanges import collectives_of
from gradsmith.ir import Tuple, Var, postorder
from gradsmith.ir.graph import flatten
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.interpreter import evaluate
from gradsmith.runtime.program import sizes_of

UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}


class SimulatedRank:
    def __init__(self, graph, arrays):
        self.root = expand(Tuple(flatten(graph.result)))
        self.known = dict(zip(graph.params, arrays, strict=True))
        self.sizes = sizes_of(graph.params, [array.shape for array in arrays])

    def value(self, root):
        for node in postorder([root], stop=self.known):
            fresh = node.with_args([self.stand_in(arg) for arg in node.args])
            pairs = zip(fresh.args, node.args, strict=True)
            given = {new: self.known[old] for new, old in pairs}
            self.known[node] = evaluate(fresh, given, self.sizes)
        return self.known[root]

    def stand_in(self, node):
        return Var("operand", node.type)


def run_in_lockstep(graphs, arguments):
    """Each rank's flat results, on a mesh of one axis."""
    ranks = [SimulatedRank(*pair) for pair in zip(graphs, arguments, strict=True)]
    for calls in zip(*(collectives_of([rank.root]) for rank in ranks), strict=True):
        assert len({(call.op, call.attrs.turn) for call in calls}) == 1
        parts = [rank.value(call.args[0]) for rank, call in zip(ranks, calls, strict=True)]
        if calls[0].op is op.all_gather:
            whole = np.concatenate(parts)
        else:
            whole = np.asarray(reduce(UFUNCS[calls[0].attrs.get("reduction", "add")], parts))
        for index, (rank, call) in enumerate(zip(ranks, calls, strict=True)):
            rank.known[call] = whole
            if call.op is not op.all_reduce:
                bounds = rank.value(call.args[1])
                own = whole[bounds[index] : bounds[index + 1]]
                if call.op is op.all_gather:
                    np.testing.assert_array_equal(own, parts[index])
                else:
                    rank.known[call] = own
    return [rank.value(rank.root) for rank in ranks]
