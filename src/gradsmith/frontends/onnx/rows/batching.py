"""Choosing a layout of the rows for every tensor of a graph, and building the batched graph.

A reshape may leave several axes that could hold the batch, and only later ops tell which is meant.
So a forward sweep finds every layout that each tensor can have, and a backward sweep picks one.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.onnx.rows.composites import batched_var, whole_rule
from gradsmith.frontends.onnx.rows.layouts import Layout, RowRule, applied, relaid, row_rules
from gradsmith.ir import Call, Dim, Expr, Poly, TensorType, Tuple, TupleItem, located, postorder
from gradsmith.ir.graph import on_images
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ops import op
from gradsmith.ops.composite import body_of
from gradsmith.ops.control import Scan
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.nn.modes import mode_rule_of

# Of the combinations of its operands' layouts, a composite or a loop tries only the first.
_MOST_TRIALS = 32


class CoupledRowsError(UnsupportedError):
    """The rows of a batch cannot be shown to be independent."""


def _shifted(layout: Layout, axes: int) -> Layout:
    return layout and layout._replace(axis=layout.axis + axes)


class Batching:
    """The nodes that `add` is given, where the variables in `given` have rows."""

    def __init__(self, batch: Poly, given: Mapping[Expr, Layout]) -> None:
        self._batch = batch
        self._given = given
        self._opened: dict[Expr, Expr] = {x: x for x in given}
        # Of each node that depends on the rows: the rules that lead to each layout it can have.
        self._rules: dict[Expr, dict[Layout, list[RowRule]]] = {
            x: {layout: []} for x, layout in given.items() if layout is not None
        }
        self._proofs: dict[Any, RowRule | None] = {}

    def layouts(self, node: Expr) -> list[Layout]:
        """The layouts that a result of `add` can have, the likeliest first."""
        return list(self._rules.get(node, [None]))

    def add(self, root: Expr) -> Expr:
        """`root`, with the composites opened that cannot be batched whole."""
        for node in postorder([root], stop=self._opened):
            image = on_images(node, self._opened)
            if image not in self._opened:
                with located(image.origin):
                    self._opened[image] = self._settled(image)
            image = self._opened[node] = self._opened[image]
            self._opened[image] = image
        return self._opened[root]

    def _settled(self, node: Expr) -> Expr:
        if isinstance(node, Tuple) or self._rules.keys().isdisjoint(node.args):
            return node
        found: dict[Layout, list[RowRule]] = {}
        for rule in self._candidates(node):
            found.setdefault(rule.result, []).append(rule)
        if found:
            self._rules[node] = found
            return node
        assert isinstance(node, Call)
        if kind_of(node) is Kind.COMPOSITE and mode_rule_of(node) is None:
            return self.add(body_of(node))
        raise CoupledRowsError(f"{node.op.name} acts across the rows")

    def _candidates(self, node: Expr) -> Iterator[RowRule]:
        options = [self.layouts(arg) for arg in node.args]
        if isinstance(node, TupleItem):
            yield from (RowRule([each], each and each[node.index]) for each in options[0])
            return
        assert isinstance(node, Call)
        shared = [each == [None] for each in options]
        if all(shared):
            yield RowRule([None] * len(shared), None, lambda _, args: node.with_args(args))
        elif kind_of(node) is Kind.COMPOSITE or node.op is op.scan:
            find = self._loop_rule if node.op is op.scan else self._proof
            trials = islice(product(*options), _MOST_TRIALS)
            yield from filter(None, (find(node, each) for each in trials))
        elif isinstance(node.type, TensorType):
            first = shared.index(False)
            for rows in filter(None, options[first]):
                for rule in row_rules(node, first, rows, shared):
                    wanted = zip(shared, rule.operands, options, strict=True)
                    if all(is_shared or want in have for is_shared, want, have in wanted):
                        yield rule

    def _proof(self, call: Call, operands: Sequence[Layout]) -> RowRule | None:
        key = call.op, call.arity, call.attrs, tuple(arg.type for arg in call.args), *operands
        if key not in self._proofs:
            self._proofs[key] = whole_rule(call, operands, self._batch)
        return self._proofs[key]

    def _loop_rule(self, call: Call, operands: Sequence[Layout]) -> RowRule | None:
        """A scan's body is batched in turn, again for as long as more of its carry gets rows."""
        scan = Scan.of(call)
        params, count = scan.body.params, len(scan.carry)
        scanned = range(count, count + len(scan.xs))
        if any(operands[n] is not None and operands[n].axis == 0 for n in scanned):
            return None
        given = [_shifted(each, -1) if n in scanned else each for n, each in enumerate(operands)]
        while True:
            inner = Batching(self._batch, dict(zip(params, given, strict=True)))
            try:
                results = [inner.add(each) for each in scan.body.results]
            except CoupledRowsError:
                return None
            found = [inner.layouts(each)[0] for each in results]
            carry = [old or new for old, new in zip(given[:count], found, strict=False)]
            if carry == given[:count]:
                break
            given[:count] = carry

        def build(batch: Dim, args: Sequence[Expr]) -> Expr:
            own = [batched_var(*pair, self._batch) for pair in zip(params, given, strict=True)]
            inputs: dict[Expr, Expr] = dict(zip(params, own, strict=True))
            body = Subgraph(own, inner.build(results, [*carry, *found[count:]], inputs))
            return call.op(**call.operands(args), **{**call.attrs, "body": body})

        stacked = (_shifted(each, 1) for each in found[count:])
        return RowRule([*carry, *operands[count:]], (*carry, *stacked), build)

    def build(
        self, roots: Sequence[Expr], wanted: Sequence[Layout], inputs: Mapping[Expr, Expr]
    ) -> list[Expr]:
        """Results of `add` in the `wanted` layouts, on batched `inputs`."""
        order = postorder(roots, stop=inputs)
        chosen, rules = dict(self._given), {}

        def ask(node: Expr, layout: Layout) -> None:
            # Each node is built once, for its last user. Another gets it moved, if need be.
            options = self.layouts(node)
            chosen.setdefault(node, layout if layout in options else options[0])

        def conflicts(node: Expr, rule: RowRule) -> int:
            pairs = zip(node.args, rule.operands, strict=True)
            return sum(chosen.get(arg, layout) != layout for arg, layout in pairs)

        for root, layout in zip(roots, wanted, strict=True):
            ask(root, layout)
        for node in (node for node in reversed(order) if node in self._rules):
            rules[node] = min(self._rules[node][chosen[node]], key=lambda r: conflicts(node, r))
            for arg, layout in zip(node.args, rules[node].operands, strict=True):
                ask(arg, layout)

        images = dict(inputs)

        def laid(node: Expr, layout: Layout) -> Expr:
            return relaid(images[node], node.shape, chosen.get(node), layout, self._batch)

        for node in order:
            with located(node.origin):
                if node not in rules:
                    images[node] = on_images(node, images)
                elif isinstance(node, TupleItem):
                    (source,) = node.args
                    images[node] = images[source][node.index]
                    chosen[node] = chosen[source] and chosen[source][node.index]
                else:
                    assert isinstance(node, Call)
                    args = list(map(laid, node.args, rules[node].operands))
                    images[node] = applied(node, rules[node], self._batch, args)
        return list(map(laid, roots, wanted))
