"""The places in a trace where the program steers gradients, and their `grad.custom` nodes.

Python gives a rule only after the forward pass that it belongs to. A trace therefore builds its
graph without rules and notes them here, and `resolve` writes them in afterwards.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Expr, Origin, Tuple, Var, located, postorder
from gradsmith.ir.graph import differentiated_by, fields, on_images
from gradsmith.ir.origin import current_origin
from gradsmith.ops import op
from gradsmith.ops.custom_gradient import CustomGradient, custom, placeholder

# Rules inside rules, one level for each further derivative. Deeper ones have no gradient.
_MOST_NESTED = 4


class Rule(NamedTuple):
    """`gradients` of a site's inputs, in terms of `seeds`, the gradients of its results."""

    seeds: Sequence[Expr]
    gradients: Sequence[Expr | None]
    # The seeds of every site in the same backward pass, each with its site and its position.
    peers: dict[Expr, tuple[RuleSite, int]]


@dataclass(eq=False)
class RuleSite:
    """`node` is a `grad.custom` that has no rule yet or, for a hook, the value that is hooked."""

    name: str
    node: Expr
    results: Sequence[Expr]
    inputs: Sequence[Expr]
    origin: Origin
    rule: Rule | None = None

    @property
    def is_hook(self) -> bool:
        return self.results[0] is self.node

    @property
    def receivers(self) -> list[int]:
        """The positions of the inputs that get a gradient, as far as is known."""
        given = self.inputs if self.rule is None else self.rule.gradients
        return [position for position, each in enumerate(given) if each is not None]

    def refusal(self, reason: str, hint: str) -> UnsupportedError:
        where = str(self.origin) if self.origin.file else None
        return UnsupportedError(f"{self.name} {reason}", hint=hint, where=where)


class RuleSites:
    def __init__(self) -> None:
        self.all: list[RuleSite] = []
        self.by_node: dict[Expr, RuleSite] = {}
        self._unknown: dict[Expr, RuleSite] = {}

    def function(self, name: str, values: Sequence[Expr], inputs: Sequence[Expr]) -> RuleSite:
        """A site whose results equal `values`, and send their gradients to `inputs` alone."""
        node = custom(values, inputs, name=name)
        return self._add(RuleSite(name, node, fields(node), inputs, current_origin()))

    def hook(self, value: Expr) -> RuleSite:
        """The site that every gradient of the node `value` passes through."""
        known = self.by_node.get(value)
        return known or self._add(RuleSite("a hook", value, [value], [value], current_origin()))

    def _add(self, site: RuleSite) -> RuleSite:
        self.all.append(site)
        self.by_node[site.node] = site
        return site

    def unknown_seed(self, site: RuleSite, position: int) -> Var:
        """A seed for a backward pass that is yet to be built. Only rules may use it."""
        seed = Var("gradient", site.results[position].type)
        self._unknown[seed] = site
        return seed

    def resolve(self, root: Expr) -> Expr:
        """`root` with the rule of each site written in."""
        if not self.all:
            return root
        resolver = _Resolver(self, is_draft=False)
        resolved = resolver.visit(root)
        for seed in self._unknown.keys() & resolver.images.keys():
            raise self._unknown[seed].refusal(
                "keeps its gradient for use outside the backward pass",
                "have it only return gradients",
            )
        return resolved

    def draft(self, root: Expr) -> Expr:
        """`resolve`, while rules are still being traced. Those that are missing give zeros, and
        each `grad.custom` is named by its site's position, for `site_of`."""
        return _Resolver(self, is_draft=True).visit(root) if self.all else root

    def site_of(self, call: Call) -> RuleSite:
        return self.all[int(call.attrs.name)]


class _Channel(NamedTuple):
    """A result of an earlier site, whose gradient is a copy of seed `position` of `source`.

    It lets one rule read another's seed, as a module's hook reads the gradients of its outputs.
    """

    source: RuleSite
    position: int
    value: Expr


class _Resolver:
    """Inside a rule, a site's results and seeds are placeholders. What is built on those has the
    depth of that rule, and is forgotten when the rule is done."""

    def __init__(self, sites: RuleSites, is_draft: bool) -> None:
        self.images: dict[Expr, Expr] = {}
        self._sites = sites.by_node
        self._labels = {site: str(n) for n, site in enumerate(sites.all)} if is_draft else {}
        self._depths: dict[Expr, int] = {}
        self._open: list[RuleSite] = []
        self._built: list[list[Expr]] = [[]]  # at each depth
        self._channels: list[_Channel] = []

    def visit(self, root: Expr) -> Expr:
        for node in postorder([root], stop=self.images):
            if node in self.images:  # a rule has needed it meanwhile
                continue
            for site in self._open:
                if site.node in differentiated_by([node]):
                    raise site.refusal(
                        "uses a gradient from another backward pass through the same values",
                        "run the forward pass again for each backward pass",
                    )
            image = on_images(node, self.images)
            depth = max((self._depths[arg] for arg in node.args), default=0)
            if (own := self._sites.get(node)) is not None:
                with located(own.origin):
                    image, depth = self._with_rule(own, image), len(self._open)
            self._bind(node, image, depth)
        return self.images[root]

    def _bind(self, node: Expr, image: Expr, depth: int) -> None:
        self.images[node], self._depths[node] = image, depth
        self._built[depth].append(node)

    def _with_rule(self, site: RuleSite, image: Expr) -> Expr:
        values: Sequence[Expr] = [image]
        inputs = values
        if isinstance(image, Call) and not site.is_hook:
            values, inputs = CustomGradient.of(image).outputs, CustomGradient.of(image).inputs
        name, rule = self._labels.get(site, site.name), site.rule
        if rule is None and not self._labels:
            return image
        outputs = list(map(placeholder, values))
        if rule is None:
            zeros = list(map(op.zeros_like, inputs))
            call = custom(outputs, inputs, list(map(placeholder, outputs)), zeros, name)
        elif len(self._open) >= _MOST_NESTED:
            call = custom(outputs, inputs, name=name)
        else:
            call = self._applied(site, rule, outputs, inputs, name)
        return call[0] if site.is_hook else call

    def _applied(
        self, site: RuleSite, rule: Rule, outputs: list[Expr], inputs: Sequence[Expr], name: str
    ) -> Expr:
        given = [each for each in rule.gradients if each is not None]
        count, borrowed = len(outputs), self._borrowed(rule, given)
        outputs = [*outputs, *(placeholder(op.zeros(x.shape, x.dtype)) for x in borrowed)]
        seeds = list(map(placeholder, outputs))
        bound = dict(zip([*rule.seeds, *borrowed], seeds, strict=True))
        bound[site.node] = outputs[0] if site.is_hook else Tuple(outputs[:count])
        gradients = list(self._inside(site, bound, Tuple(given)).args)
        inputs = [inputs[position] for position in site.receivers]
        for channel in (each for each in self._channels if each.source is site):
            inputs.append(channel.value)
            gradients.append(seeds[channel.position])
        call = custom(outputs, inputs, seeds, gradients, name)
        for position, seed in enumerate(borrowed, count):
            if rule.peers[seed][0].node in self.images:
                raise site.refusal(
                    "uses the gradient of a value that does not come after its own",
                    "have it use only the gradients that it is given",
                )
            self._channels.append(_Channel(*rule.peers[seed], call[position]))
        return call

    def _borrowed(self, rule: Rule, gradients: Sequence[Expr]) -> list[Expr]:
        """The seeds of other sites that `rule` reads."""
        order = postorder(gradients, stop=ChainMap[Expr, Any](self.images, rule.peers))
        read = dict.fromkeys([*gradients, *(arg for node in order for arg in node.args)])
        return [x for x in read if x in rule.peers and x not in rule.seeds and x not in self.images]

    def _inside(self, site: RuleSite, bound: Mapping[Expr, Expr], root: Expr) -> Expr:
        channels = len(self._channels)
        self._open.append(site)
        self._built.append([])
        for node, image in bound.items():
            self._bind(node, image, len(self._open))
        image = self.visit(root)
        for node in self._built.pop():
            del self.images[node]
        self._open.pop()
        del self._channels[channels:]
        return image
