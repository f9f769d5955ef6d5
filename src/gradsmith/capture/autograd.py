"""`backward`, `autograd.grad` and `.grad`, as `grad` nodes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch

from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.rules import ProgramRules
from gradsmith.capture.sparse import SparseGradients
from gradsmith.capture.tensors import Tensors, Traced
from gradsmith.frontends.torch.converters.registry import as_tensor
from gradsmith.ir import Call, Expr, const, located, postorder
from gradsmith.ir.graph import field
from gradsmith.ops import op
from gradsmith.ops.gradient import vjp, watch
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.views import permute_dims, reshape
from gradsmith.ops.tensor.shapes import reshaped
from gradsmith.passes.autodiff.adjoints import influenced

_VIEWS = (watch, stop_gradient, permute_dims, reshape)  # between a port and its mark


def _listed(values: Any, count: int = 0) -> list[Any]:
    if values is None:
        return [None] * count
    return [values] if isinstance(values, torch.Tensor) else list(values)


def _is_view(node: Expr, source: Expr) -> bool:
    while node is not source and isinstance(node, Call) and node.op in _VIEWS:
        node = node.args[0]
    return node is source


class Autograd:
    def __init__(self, tensors: Tensors, snapshot: HeapSnapshot) -> None:
        self._tensors, self._snapshot, self._recording = tensors, snapshot, tensors.recording
        self.rules, self.sparse = ProgramRules(tensors, snapshot), SparseGradients(tensors)
        self._grads: dict[Traced, torch.Tensor | None] = {}
        self._assigned: set[Traced] = set()
        self._retained: list[Traced] = []
        self._cleared: set[Traced] = set()
        self._absent: set[Traced] = set()  # the guards see that each call starts without these
        self._looked_at: set[Traced] = set()  # before they were cleared
        self._consumed: dict[Traced, bool] = {}  # whether the function had cleared it first

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        return self._tensors.leaves.reach(self._tensors.of(tensor).handle.read())

    def is_leaf(self, tensor: torch.Tensor) -> bool:
        return self._tensors.of(tensor).marked is not None or not self.requires_grad(tensor)

    def set_requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if not self.is_leaf(tensor):
            if not requires_grad:
                raise RuntimeError("you can only change requires_grad flags of leaf variables.")
        elif requires_grad and not tensor.is_floating_point():
            raise RuntimeError("only Tensors of floating point dtype can require gradients")
        elif bool(requires_grad) != self.requires_grad(tensor):
            self._tensors.set_requires_grad(self._tensors.of(tensor), bool(requires_grad))
        return tensor

    def retain_grad(self, tensor: torch.Tensor) -> None:
        if not self.is_leaf(tensor):
            self._retained.append(self._tensors.of(tensor))

    def get_grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        traced = self._tensors.of(tensor)
        if traced not in self._grads:
            place = None if traced.port is None else self._snapshot.place_of(traced.tensor)
            with torch._C.DisableTorchFunction():
                found = None if place is None else self._snapshot.attribute(place, "grad").seen
            self._grads[traced] = found
            if place is not None and found is None:
                self._absent.add(traced)
        return self._grads[traced]

    def read_grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """`get_grad` for the function itself, which may see what the last call has left."""
        if (traced := self._tensors.of(tensor)) not in self._cleared:
            self._looked_at.add(traced)
        return self.get_grad(tensor)

    def set_grad(self, tensor: torch.Tensor, value: torch.Tensor | None = None) -> None:
        if value is not None and (value.shape != tensor.shape or value.dtype != tensor.dtype):
            raise RuntimeError("the gradient assigned is not of the tensor's shape and dtype")
        traced = self._tensors.of(tensor)
        self._grads[traced] = value
        self._assigned.add(traced)
        if value is None:
            self._cleared.add(traced)

    def clear(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note a `zero_grad`, which sets nothing where the gradient is None already."""
        self._cleared.update(map(self._tensors.of, tensors))

    def consume(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note an optimizer's step."""
        for traced in map(self._tensors.of, tensors):
            self._consumed.setdefault(
                traced, traced in self._cleared and traced not in self._looked_at
            )

    def final_grads(self) -> dict[Traced, torch.Tensor | None]:
        """What to leave in `.grad`. One that the next call would only discard is not stored."""
        kept = (each for each in self._grads if each in self._assigned and each.port is not None)
        left = {each: None if self._consumed.get(each) else self._grads[each] for each in kept}
        return {each: x for each, x in left.items() if x is not None or each not in self._absent}

    def backward(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        grad_variables: Any = None,
        inputs: Any = None,
    ) -> None:
        of, recording = self._tensors.of, self._recording
        outputs, seeds = self._roots(tensors, grad_tensors)
        with located(recording.origin("loss")):
            recording.checks += [op.check_finite(op.stop_gradient(y), "the loss") for y in outputs]
        if inputs is None:
            leaves = self._tensors.leaves
            wanted = [leaves.tensors[n] for n in sorted(self.rules.marks(outputs))]
            wanted = [each for each in wanted if each.marked is not None] + self._retained
        else:
            wanted = [of(each) for each in _listed(inputs)]
        for traced in wanted:
            self._require_own_gradient(traced)
        for traced, gradient in self._gradients(outputs, seeds, wanted, create_graph):
            self._accumulate(traced, gradient, create_graph)
            self.rules.accumulated(traced, create_graph)

    def _accumulate(self, traced: Traced, gradient: torch.Tensor, create_graph: bool) -> None:
        if (old := self.get_grad(traced.tensor)) is not None:
            rows = self.sparse.rows_of_sum(old, gradient)
            with torch.set_grad_enabled(create_graph):
                total = old + gradient if create_graph else old.add_(gradient)
            gradient = self.sparse.note(total, rows)
        if old is None or create_graph:
            self._grads[traced] = gradient
            self._assigned.add(traced)

    def grad(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        only_inputs: bool = True,
        allow_unused: bool | None = None,
        is_grads_batched: bool = False,
        materialize_grads: bool = False,
    ) -> tuple[torch.Tensor | None, ...]:
        if is_grads_batched:
            self._recording.refuse("it uses is_grads_batched", "use torch.func.jacrev")
        values, seeds = self._roots(outputs, grad_outputs)
        if not all(map(self.requires_grad, inputs := _listed(inputs))):
            raise RuntimeError("One of the differentiated Tensors does not require grad")
        wanted = list(map(self._tensors.of, inputs))
        found = list(
            map(dict(self._gradients(values, seeds, wanted, create_graph, True)).get, wanted)
        )
        if materialize_grads:
            pairs = zip(found, inputs, strict=True)
            return tuple(torch.zeros_like(x) if each is None else each for each, x in pairs)
        if not allow_unused and any(each is None for each in found):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        return tuple(found)

    def _roots(self, tensors: Any, given: Any) -> tuple[list[Expr], list[Expr]]:
        outputs, seeds = [], []
        tensors = _listed(tensors)
        for n, (y, dy) in enumerate(zip(tensors, _listed(given, len(tensors)), strict=True)):
            if not self.requires_grad(y):
                raise RuntimeError(
                    f"element {n} of tensors does not require grad and does not have a grad_fn"
                )
            if dy is None and y.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            if dy is not None and dy.shape != y.shape:
                raise RuntimeError(f"Mismatch in shape: {dy.shape} for an output of {y.shape}")
            outputs.append(value := self._tensors.of(y).read())
            seed = const(1, value.dtype) if dy is None else self._tensors.of(dy).read()
            seeds.append(reshaped(as_tensor(seed, value.dtype), value.shape))
        return outputs, seeds

    def _require_own_gradient(self, traced: Traced) -> None:
        if traced.port is None:
            return
        tensor, path = traced.tensor, traced.port.place.path
        with torch._C.DisableTorchFunction():
            if not tensor.is_leaf:
                self._recording.refuse(
                    f"the gradient of {path} would have to flow on, to what made it earlier",
                    "compute it inside the step, or detach() it",
                )

    def _gradients(
        self,
        outputs: list[Expr],
        seeds: list[Expr],
        wanted: Sequence[Traced],
        create_graph: bool,
        is_grad: bool = False,
    ) -> Iterator[tuple[Traced, torch.Tensor]]:
        """Those of `wanted` that have a gradient, with it, as a backward pass comes to them."""
        tensors, leaves, rules = self._tensors, self._tensors.leaves, self.rules
        marks, between = rules.marks(outputs), leaves.between(outputs)
        for number, nodes in marks.items():
            self._require_unchanged(leaves.tensors[number], nodes)
        groups = {
            each: self._inner(each, between)
            if each.marked is None
            else marks.get(each.leaf or 0, [])
            for each in wanted
        }
        if not (own := [node for group in groups.values() for node in group]):
            return
        sites, origin = rules.between(outputs, own, between), self._recording.origin("gradient")
        wrt = list(dict.fromkeys([*own, *(y for site in sites for y in site.results)]))
        with located(origin):
            node = vjp(outputs, wrt, seeds)
            parts = {x: field(node, position) for position, x in enumerate(wrt)}
            rows = self.sparse.rows_of_tables(outputs, own)

        def part(x: Expr) -> Expr:
            """`autograd.grad` gives it as it is before any hooks, unless the pass ends there."""
            if x not in rules.hooked or (is_grad and influenced(postorder([x]), own) & {*x.args}):
                return parts[x]
            return rules.hooked[x]

        def gradient(traced: Traced) -> torch.Tensor:
            with located(origin):
                total = reduce(operator.add, map(part, groups[traced]))
                made = tensors.made(total if create_graph else op.stop_gradient(total), traced.fake)
                if all(x in rows for x in groups[traced]):
                    self.sparse.note(made, reduce(operator.or_, (rows[x] for x in groups[traced])))
                return made

        reached: Iterable[int] = reversed(marks)
        if rules.sites.all:
            given = {site: [parts[y] for y in site.results] for site in sites}
            reached = rules.backward(outputs, given, create_graph)
        if create_graph:  # what the gradients depend on shows only once every rule has run
            reached = list(reached)
            leaves.differentiable(node, rules.sites.draft(node))
        pending = {each.leaf: each for each in groups if each.marked is not None and groups[each]}
        for number in reached:
            if (leaf := pending.pop(number, None)) is not None:
                yield leaf, rules.after_leaf_hooks(leaf, gradient(leaf), create_graph)
        yield from ((x, gradient(x)) for x in groups if x.marked is None and groups[x])

    def _require_unchanged(self, traced: Traced, marks: list[Expr]) -> None:
        """PyTorch's backward pass would raise, or mix the new values with the old activations."""
        port = traced.port
        if port is not None and not all(_is_view(each, port.storage.read()) for each in marks):
            self._recording.refuse(
                f"it changes {port.place.path} between the forward pass and the backward pass",
                "call backward() first, or run the forward pass again after the change",
            )

    def _inner(self, traced: Traced, between: set[Expr]) -> list[Expr]:
        """The node of a tensor that is not a leaf, if gradients pass through it."""
        value = traced.read()
        # A copy is the same node as its source, so the paths through the two look alike.
        if any(each is not traced and each.handle.read() is value for each in self._tensors):
            self._recording.refuse(
                "it wants the gradient of a tensor of which there is an exact copy or view",
                "multiply that tensor by 1.0 where it is made, and the copy too",
            )
        return [value] if value in between else []
