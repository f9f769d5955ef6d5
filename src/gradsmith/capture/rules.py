"""The program's own backward rules and hooks. As in eager mode, they run when `backward` does."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradsmith.capture.equivalence import ValueNumbers
from gradsmith.capture.leaves import number_of
from gradsmith.capture.python.bytecode import Author
from gradsmith.capture.python.observer import unobserved
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.tensors import Tensors, Traced
from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.converters.registry import aligned
from gradsmith.frontends.torch.functions import Backward, FunctionTracer, Hooks, after_hooks
from gradsmith.frontends.torch.rule_sites import Rule, RuleSite, RuleSites
from gradsmith.ir import Array, Expr, Tuple, located, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops.custom_gradient import CustomGradient, custom
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.passes.autodiff.adjoints import holds_floats, influenced
from gradsmith.passes.autodiff.expand import with_backward_passes

ON_GRADIENT, ON_ACCUMULATION = "_backward_hooks", "_post_accumulate_grad_hooks"
_METHODS = ("forward", "setup_context", "backward", "vjp", "boxed_grads_call")
_ONE_PASS_EACH = "run the forward pass again for each backward pass"


class _Source(NamedTuple):
    """The Python behind a site, and fakes like its results."""

    backward: Backward | None
    results: Sequence[Tensor]


class ProgramRules(FunctionTracer):
    """`as_program` gives a block in which code is traced as the step's own is."""

    def __init__(self, tensors: Tensors, snapshot: HeapSnapshot) -> None:
        self.sites = RuleSites()
        self.as_program: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.hooked: dict[Expr, Expr] = {}  # the gradient that the hooks of a node have last given
        self._tensors, self._snapshot, self._recording = tensors, snapshot, tensors.recording
        self._sources: dict[RuleSite, _Source] = {}
        self._hooks: dict[tuple[Any, str], OrderedDict[int, Any]] = {}  # by leaf or by site
        self._nested: set[RuleSite] = set()  # made by rules, so they lie inside gradients
        self._differentiable: set[RuleSite] = set()
        self._passed: set[Expr] = set()
        self._late: set[RuleSite] = set()  # hooks that an earlier backward pass went without
        self._depth, self._numbers = 0, ValueNumbers()
        self._recording.evaluator.complete = self.sites.draft

    def tracks(self, x: Tensor) -> bool:
        with unobserved():
            return self._tensors.leaves.reach(self._tensors.of(x).read())

    def refuse(self, reason: str, hint: str) -> NoReturn:
        self._recording.refuse(reason, hint)

    def apply(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        with unobserved():
            self._snapshot.root(kind, kind.__name__)
            self._snapshot.load(_METHODS, Author.TORCH)
        return super().apply(kind, *args, **kwargs)

    def join(
        self, name: str, values: Sequence[Tensor], inputs: Sequence[Tensor], rule: Backward | None
    ) -> list[Tensor]:
        tensors = self._tensors
        with unobserved(), located(self._recording.origin(name)):
            operands = ([tensors.of(x).handle.use() for x in each] for each in (values, inputs))
            site, fakes = self.sites.function(name, *operands), [tensors.of(x).fake for x in values]
            self._note(site, _Source(rule, fakes))
            return list(map(tensors.made, site.results, fakes))

    def _note(self, site: RuleSite, source: _Source) -> None:
        self._sources[site] = source
        self._nested.update([site] if self._depth else [])

    def register(self, table: str, tensor: Tensor, hook: Any) -> RemovableHandle:
        """`register_hook` or `register_post_accumulate_grad_hook`, by the `table` that it fills."""
        traced = self._tensors.of(tensor)
        if not self.tracks(tensor):
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        if traced.marked is None and table == ON_ACCUMULATION:
            raise RuntimeError(
                "post accumulate grad hooks cannot be registered on non-leaf tensors"
            )
        owner = traced if traced.marked is not None else self._hook_site(traced)
        hooks = self._hooks.setdefault((owner, table), OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def _hook_site(self, traced: Traced) -> RuleSite:
        try:
            with located(self._recording.origin("hook")):
                site = self.sites.hook(traced.handle.own_node())
        except UnsupportedError as error:
            self.refuse(error.message, error.hint or "")
        if site not in self._sources:
            hooks = self._hooks[site, ON_GRADIENT] = OrderedDict()
            self._note(site, _Source(lambda seeds: [after_hooks(hooks, *seeds)], [traced.fake]))
            self._late.update([site] if site.node in self._passed else [])
        return site

    def require_hooks_removed(self) -> None:
        """Those on a tensor from outside would pile up from call to call."""
        for (owner, _), hooks in self._hooks.items():
            if hooks and isinstance(owner, Traced) and owner.port is not None:
                self.refuse(
                    f"it leaves a new hook on {owner.port.place.path} at every call",
                    "register the hook outside the step, or remove() it before returning",
                )

    def after_leaf_hooks(self, leaf: Traced, gradient: Tensor, create_graph: bool) -> Tensor:
        if not (hooks := self._hooks_of(leaf, ON_GRADIENT)):
            return gradient
        with self._running(create_graph):
            return after_hooks(hooks, gradient)

    def accumulated(self, leaf: Traced, create_graph: bool) -> None:
        for hook in self._hooks_of(leaf, ON_ACCUMULATION).values():
            with self._running(create_graph):
                hook(leaf.tensor)

    def _hooks_of(self, leaf: Traced, table: str) -> Hooks:
        found: Hooks = {}
        place = leaf.port and self._snapshot.place_of(leaf.tensor)
        with torch._C.DisableTorchFunction():
            # A tensor with no hook at all has a cheaper guard.
            if place and (leaf.tensor._backward_hooks or leaf.tensor._post_accumulate_grad_hooks):
                found = self._snapshot.attribute(place, table).seen or {}
        return {**found, **self._hooks.get((leaf, table), {})}

    @contextmanager
    def _running(self, create_graph: bool) -> Iterator[None]:
        self._depth += 1
        try:
            with torch.set_grad_enabled(create_graph), self.as_program():
                yield
        finally:
            self._depth -= 1

    # A backward pass

    def marks(self, outputs: list[Expr]) -> dict[int, list[Expr]]:
        """`Leaves.marks`, with those that only the rule of an earlier backward pass has read."""
        leaves = self._tensors.leaves
        found = leaves.marks(outputs)
        if not self._differentiable:
            return found
        nodes = leaves.between(outputs)
        sites = [x for x in self.sites.all if x in self._differentiable and x.node in nodes]
        formulas = [x for site in sites if site.rule for x in site.rule.gradients if x is not None]
        return leaves.marks(outputs, formulas)

    def between(self, outputs: list[Expr], wrt: Sequence[Expr], nodes: set[Expr]) -> list[RuleSite]:
        """The sites on the ways from `outputs` back to `wrt`, which pass through `nodes`."""
        self._passed |= nodes
        if not self.sites.all:
            return []
        wanted = influenced(postorder(outputs), wrt) & nodes
        return [site for site in self.sites.all if site.node in wanted]

    def backward(
        self, outputs: list[Expr], seeds: Mapping[RuleSite, Sequence[Expr]], create_graph: bool
    ) -> Iterator[int]:
        """Run the rules that gradients reach, given the true `seeds` of those `between`. It yields
        the numbers of the leaves as it comes to them, since a rule may cut some off."""
        root = self.sites.draft(Tuple(outputs))
        if any(is_call(node, vjp) for node in postorder([root])):
            root = with_backward_passes(root)
        receivers = {site: site.receivers for site in self.sites.all}  # as the draft has them
        peers: dict[Expr, tuple[RuleSite, int]] = {}
        reached, done = {root}, set[RuleSite]()
        for node in reversed(postorder([root])):
            if node not in reached or is_call(node, stop_gradient) or not holds_floats(node.type):
                continue
            if number := number_of(node):
                yield number
            elif not is_call(node, custom):
                reached.update(node.args)
            elif (site := self.sites.site_of(node)) in seeds or site in self._nested:
                if site not in done:
                    self._run(site, seeds.get(site), peers, create_graph, outputs)
                    done.add(site)
                inputs = zip(receivers[site], CustomGradient.of(node).inputs, strict=False)
                reached.update(x for position, x in inputs if position in site.receivers)

    def trace_all(self) -> None:
        """Run every rule, for a backward pass that will be built later."""
        peers: dict[Expr, tuple[RuleSite, int]] = {}
        for site in self.sites.all[::-1]:
            self._run(site, None, peers, False, [])

    def _run(
        self,
        site: RuleSite,
        given: Sequence[Expr] | None,
        peers: dict[Expr, tuple[RuleSite, int]],
        create_graph: bool,
        outputs: list[Expr],
    ) -> None:
        tensors, (backward, fakes) = self._tensors, self._sources[site]
        if backward is None:
            raise RuntimeError(f"{site.name} cannot be differentiated")
        if site in self._late:
            self.refuse("it hooks a tensor between two backward passes through it", _ONE_PASS_EACH)
        if given is None:
            given = [self._unknown_seed(site, n, outputs) for n in range(len(fakes))]
        seeds = [x if create_graph else stop_gradient(x) for x in given]
        peers.update({x: (site, position) for position, x in enumerate(seeds)})
        arguments = list(map(tensors.made, seeds, fakes))
        with self._running(create_graph):
            found = backward(arguments)
        pairs = zip(found, site.inputs, strict=True)
        values = [
            None if dx is None else aligned(tensors.of(dx).read(), x.shape) for dx, x in pairs
        ]
        rule = Rule(seeds, values, peers)
        if site.is_hook and values[0] is not None:
            self.hooked[site.node] = values[0]
        if site.rule is not None and not self._numbers.are_same(site.rule, rule):
            reason = f"{site.name} acts differently in two backward passes through the same values"
            self.refuse(reason, _ONE_PASS_EACH)
        if site not in self._differentiable:
            site.rule = rule
            self._differentiable.update([site] if create_graph else [])

    def _unknown_seed(self, site: RuleSite, position: int, outputs: list[Expr]) -> Expr:
        seed = self.sites.unknown_seed(site, position)
        self._tensors.leaves.assume_like(seed, outputs)
        self._recording.evaluator.inputs[seed] = partial(self._unknowable, site)
        return seed

    def _unknowable(self, site: RuleSite) -> Array:
        self.refuse(f"{site.name} branches on the values of a gradient", "choose with torch.where")
