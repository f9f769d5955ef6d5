"""The values of nodes in the call that is being traced, for Python to branch on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.ir import Array, Call, Dim, Expr, Graph, TensorType, Var, postorder
from gradsmith.ir.counts import defined_by, in_order_of_need
from gradsmith.ir.dims import Atom, counts_of, substitute
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ir.graph import rewrite
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.ops.gradient import vjp
from gradsmith.ops.interpreter import evaluate
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program

_MOST_INTERPRETED = 4_000_000  # elements: beyond this, compiling costs less than NumPy does


class ExampleValues:
    """`inputs` gives the value of each parameter on demand, and `sizes` that of each dimension.

    `tied` makes a value depend on the definitions of the counts that it uses.
    """

    def __init__(self, sizes: Mapping[Atom, Dim], tied: Callable[[Expr], Expr]) -> None:
        self.inputs: dict[Var, Callable[[], Array]] = {}
        self.complete: Callable[[Expr], Expr] = lambda root: root  # writes in gradient rules
        self._sizes, self._tied = sizes, tied
        self._counts: dict[Atom, Dim] = {}
        self._known: dict[Expr, Any] = {}

    def value_of(self, root: Expr) -> Array:
        known, root = self._known, self._tied(root)
        order = postorder([root], stop=known)
        if any(map(defined_by, order)):
            order = [node for node in in_order_of_need([root]) if node not in known]
        calls = [node for node in order if isinstance(node, Call)]
        types = (each for call in calls for each in tensor_types(call.type))
        elements = sum(int(substitute(at_bounds(each.size), self._sizes)) for each in types)
        if elements > _MOST_INTERPRETED or any(call.op is vjp for call in calls):
            known[root] = self._compiled(self.complete(root))
            return np.asarray(known[root])
        for node in order:
            if isinstance(node, Var):
                known[node] = self.inputs[node]()
            else:  # on variables of its own, so that only this node is expanded
                names = [Var("x", arg.type) for arg in node.args]
                values = {name: known[arg] for name, arg in zip(names, node.args, strict=True)}
                known[node] = evaluate(
                    node.with_args(names), values, {**self._sizes, **self._counts}
                )
                if defined_by(node):  # the positions that a mask selects
                    self._counts[counts_of(node.shape)[-1]] = len(known[node])
        return np.asarray(known[root])

    def _compiled(self, root: Expr) -> Any:
        params = [node for node in postorder([root]) if isinstance(node, Var)]
        arrays = [self.inputs[var]() for var in params]
        pairs = zip(params, arrays, strict=True)
        fixed = [Var(var.name_hint, TensorType(array.shape, var.dtype)) for var, array in pairs]
        result = rewrite(root, replace=dict(zip(params, fixed, strict=True)), sizes=self._sizes)
        return Program(Routine(Graph(tuple(fixed), result)))(Memory(), *arrays)
