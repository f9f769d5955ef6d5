"""Ops that carry backward rules and `autograd.grad` through torch.export, and their conversion."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.converters.registry import aligned
from gradsmith.frontends.torch.rule_sites import Rule, RuleSite, RuleSites
from gradsmith.ir import Constant, Expr, Origin, located
from gradsmith.ir.graph import fields
from gradsmith.ir.origin import current_origin
from gradsmith.ops.gradient import vjp
from gradsmith.ops.primitives.markers import stop_gradient

NAMESPACE = "gradsmith"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(schema: str, fake: Callable[..., Any], kernel: Callable[..., Any] | None = None) -> Any:
    """`kernel` runs when a trace is compared with its model, and is by default `fake`."""
    name = _library.define(schema)  # type: ignore[no-untyped-call]
    _library.impl(name, kernel or fake, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    target = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(target, fake, lib=_library)
    return target if target._schema.returns else fx.node.has_side_effect(target)


def _require_grad(x: torch.Tensor) -> None:
    x.requires_grad_()


def _gradients(outputs: Any, inputs: Any, seeds: Any, _: bool) -> Any:
    return torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, materialize_grads=True)


# `site` numbers the sites of one trace, and `line` is the user's.
leaf = _define("leaf(Tensor x) -> ()", lambda x: None, _require_grad)
hook = _define("hook(Tensor x, int site, str line) -> ()", lambda *_: None)
function = _define(
    "function(Tensor[] values, Tensor[] inputs, str name, int site, str line) -> Tensor[]",
    lambda values, *_: [x.clone() for x in values],
)
seed = _define(
    "seed(Tensor like, int site, int position) -> Tensor", lambda x, *_: torch.zeros_like(x)
)
rule = _define("rule(Tensor[] seeds, Tensor?[] gradients, int site) -> ()", lambda *_: None)
grad = _define(
    "grad(Tensor[] outputs, Tensor[] inputs, Tensor[] seeds, bool create_graph) -> Tensor[]",
    lambda outputs, inputs, *_: [torch.zeros_like(x) for x in inputs],
    _gradients,
)


def has_rules(graph: fx.Graph) -> bool:
    return any(node.target is rule for node in graph.nodes)


class AutogradConverter:
    """Each op above has the method of its name. The graph is complete once `sites` resolve it."""

    def __init__(self) -> None:
        self.sites = RuleSites()
        self._numbered: dict[int, RuleSite] = {}
        self._seeds: dict[Expr, tuple[RuleSite, int]] = {}

    def leaf(self, x: MutableTensor) -> None:
        if x.is_used or x.is_copy or isinstance(x.read(), Constant):
            x.set_apart()

    def hook(self, x: MutableTensor, site: int, line: str) -> None:
        with located(_at(line)):
            if x.own_node() in self.sites.by_node:
                raise UnsupportedError("it hooks one value by way of two tensors")
            self._numbered[site] = self.sites.hook(x.read())

    def function(
        self,
        values: Sequence[MutableTensor],
        inputs: Sequence[MutableTensor],
        name: str,
        site: int,
        line: str,
    ) -> list[MutableTensor]:
        with located(_at(line)):
            made = self.sites.function(name, [x.use() for x in values], [x.use() for x in inputs])
        self._numbered[site] = made
        return list(map(MutableTensor, made.results))

    def seed(self, like: MutableTensor, site: int, position: int) -> MutableTensor:
        made = self.sites.unknown_seed(self._numbered[site], position)
        self._seeds[made] = self._numbered[site], position
        return MutableTensor(made)

    def rule(self, seeds: Any, gradients: Sequence[MutableTensor | None], site: int) -> None:
        own = self._numbered[site]
        pairs = zip(gradients, own.inputs, strict=True)
        found = [None if dx is None else aligned(dx.read(), x.shape) for dx, x in pairs]
        given = [x for x, (owner, _) in self._seeds.items() if owner is own]
        own.rule = Rule(given, found, self._seeds)

    def grad(
        self,
        outputs: Sequence[MutableTensor],
        inputs: Sequence[MutableTensor],
        seeds: Sequence[MutableTensor],
        create_graph: bool,
    ) -> list[MutableTensor]:
        wrt, values = [x.own_node() for x in inputs], [y.use() for y in outputs]
        weights = [aligned(dy.use(), y.shape) for dy, y in zip(seeds, values, strict=True)]
        found = fields(vjp(values, wrt, weights))
        return [MutableTensor(x if create_graph else stop_gradient(x)) for x in found]


def _at(line: str) -> Origin:
    file, _, number = (line or ":0").rpartition(":")
    return current_origin()._replace(file=file, line=int(number))
