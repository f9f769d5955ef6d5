"""A trace as two native calls, which autograd sees as one node."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from gradsmith.dynamo.interpreter import refusal
from gradsmith.dynamo.native import Laid, NativeCall, Order, Sizes
from gradsmith.dynamo.partition import partition, pruned
from gradsmith.dynamo.trace import GraphTrace
from gradsmith.ir import Expr, Graph, TensorType, Tuple, Var, postorder
from gradsmith.ir.graph import field
from gradsmith.ir.routine import Routine
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import permuted
from gradsmith.runtime.memory import Memory


class NativeFunction:
    """It takes the inputs at `positions`, and then a key if it `draws`, and gives the results."""

    def __init__(self, trace: GraphTrace, memory: Memory) -> None:
        self._memory, self._line, self._count = memory, trace.line, len(trace.results)
        recording, leaves = trace.recording, trace.tensors.leaves
        self.positions = list(trace.ports)
        orders: dict[Var, Order] = {port.var: port.order for port in trace.ports.values()}
        values = [each.value for each in trace.results]
        self.draws = recording.seed in postorder([*values, *recording.checks])
        if self.draws and recording.seed is not None:
            orders[recording.seed] = ()
        # For each result that has a gradient, the leaves that it reaches.
        reach = {n: set(leaves.marks([x])) for n, x in enumerate(values) if leaves.reach(x)}
        reached = set().union(*reach.values())
        wanted = {n: p for n, p in enumerate(self.positions) if trace.leaves.get(p) in reached}
        self._reach = {
            result: {n for n, p in wanted.items() if trace.leaves[p] in found}
            for result, found in reach.items()
        }
        self._seeds = {n: Var("seed", trace.results[n].in_memory().type) for n in reach}
        gradients = _gradients(trace, self._seeds, list(wanted.values()))
        sizes = Var("sizes", TensorType((0, *(s.dim for s in recording.sizes.example)), "uint8"))
        seeds = list(self._seeds.values())
        results = Tuple(each.in_memory() for each in (*trace.results, *gradients))
        joint = Routine(Graph((sizes, *orders, *seeds), results), checks=tuple(recording.checks))
        lost = [trace.ports[write.target].var for write in trace.writes]
        forward, self._backward, kept = partition(joint, self._count, seeds, lost)

        saved = [tuple(range(x.ndim)) for x in forward.graph.result.args[self._count :]]
        made = [each.order for each in trace.results]
        self._forward = NativeCall(forward, list(orders.values()), [*made, *saved], memory)
        numbers = {var: n for n, var in enumerate(orders)}
        self._kept = [numbers[var] for var in kept]
        self._saved_orders = [*(orders[var] for var in kept), *saved]
        self._result_orders = made
        self._gradient_orders = {n: x.order for n, x in zip(wanted, gradients, strict=True)}
        self._backward_calls: dict[tuple[int, ...], tuple[NativeCall, list[int]]] = {}

    def __call__(self, sizes: Sizes, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self._seeds:
            return self._forward(sizes, tensors)
        with torch.enable_grad():
            results: Sequence[torch.Tensor] = Gradsmith.apply(self, sizes, *tensors)  # type: ignore[no-untyped-call]
        return results

    def forward(self, ctx: Any, sizes: Sizes, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        made = self._forward(sizes, tensors)
        results, saved = made[: self._count], made[self._count :]
        ctx.function, ctx.sizes = self, sizes
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensors[n] for n in self._kept), *saved)
        ctx.mark_non_differentiable(*(x for n, x in enumerate(results) if n not in self._seeds))
        return tuple(results)

    def backward(self, ctx: Any, seeds: Sequence[Any]) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise refusal(
                "a backward pass with create_graph=True",
                "put the whole step under @gs.jit, which takes gradients of gradients",
                self._line,
            )
        gradients = {}
        if present := tuple(n for n in self._seeds if seeds[n] is not None):
            if present not in self._backward_calls:
                self._backward_calls[present] = self._backward_call(present)
            call, targets = self._backward_calls[present]
            found = call(ctx.sizes, [*ctx.saved_tensors, *(seeds[n] for n in present)])
            gradients = dict(zip(targets, found, strict=True))
        return [gradients.get(n) for n in range(len(self.positions) + self.draws)]

    def _backward_call(self, present: Sequence[int]) -> tuple[NativeCall, list[int]]:
        """The backward pass from the `present` results alone, and the inputs that it reaches."""
        reached = set().union(*(self._reach[n] for n in present))
        params, result = self._backward.graph
        gradients = dict(zip(self._gradient_orders, result.args, strict=True))
        targets = [n for n in gradients if n in reached]
        routine = pruned(
            self._backward._replace(graph=Graph(params, Tuple(gradients[n] for n in targets))),
            absent=[seed for n, seed in self._seeds.items() if n not in present],
            present=[self._seeds[n] for n in present],
        )
        inputs = [*self._saved_orders, *(self._result_orders[n] for n in present)]
        outputs = [self._gradient_orders[n] for n in targets]
        return NativeCall(routine, inputs, outputs, self._memory), targets


class Gradsmith(torch.autograd.Function):
    """Users see its name in a `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, function: NativeFunction, sizes: Sizes, *tensors: torch.Tensor) -> Any:
        return function.forward(ctx, sizes, tensors)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *seeds: Any) -> Any:
        return None, None, *ctx.function.backward(ctx, seeds)


def _gradients(trace: GraphTrace, seeds: dict[int, Var], positions: Sequence[int]) -> list[Laid]:
    """The gradients of the inputs at `positions`, each laid out as its input is."""
    if not seeds:
        return []
    outputs = [trace.results[n].value for n in seeds]
    weights = [permuted(x, list(inverse(trace.results[n].order))) for n, x in seeds.items()]
    marks = trace.tensors.leaves.marks(outputs)
    wrt = [mark for group in marks.values() for mark in group]
    node = vjp(outputs, wrt, weights)
    parts: dict[Expr, Expr] = {mark: field(node, n) for n, mark in enumerate(wrt)}
    totals = {leaf: reduce(operator.add, (parts[x] for x in own)) for leaf, own in marks.items()}
    return [Laid(totals[trace.leaves[p]], trace.ports[p].order) for p in positions]
