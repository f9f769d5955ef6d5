"""A scan taken apart, so that passes can add and drop operands and results without counting."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gradsmith.ir import Call, Dim, Expr, TensorType, Tuple, TupleItem, Var, located, postorder
from gradsmith.ir.graph import is_call, on_images, rewrite
from gradsmith.ir.subgraph import Subgraph
from gradsmith.ops.control import Scan, scan


@dataclass
class Carry:
    initial: Expr  # outside the loop
    following: Expr  # inside it
    final: Var  # stands for the value after the loop


class Loop:
    """`results` are the fields in use, written over variables that stand for the loop's outputs."""

    def __init__(self, call: Call, used: Iterable[int]) -> None:
        rules = Scan.of(call)
        params, values = iter(rules.body.params), iter(rules.body.results)
        self.call = call
        self.length: Dim = rules.length
        self.gate = None if rules.gate is None else rules.body.params[rules.gate]
        self.carries: dict[Var, Carry] = {}
        self.ys: dict[Var, Expr] = {}
        outputs = [self.carry(next(params), x, next(values)) for x in rules.carry]
        self.xs = {next(params): x for x in rules.xs}
        self.captures = {next(params): x for x in rules.captures}
        outputs += map(self.stacked, values)
        self.results: dict[int, Expr] = {index: outputs[index] for index in used}
        self._outside: dict[Expr, Expr] = {}

    @property
    def values(self) -> list[Expr]:
        """What a step gives."""
        return [*(each.following for each in self.carries.values()), *self.ys.values()]

    def carry(self, param: Var, initial: Expr, following: Expr) -> Var:
        """Carry `param` from step to step, and give its last value."""
        self.carries[param] = Carry(initial, following, Var("final", param.type))
        return self.carries[param].final

    def stacked(self, value: Expr) -> Var:
        """The body's `value` at every step."""
        output = Var("stacked", TensorType((self.length, *value.shape), value.dtype))
        self.ys[output] = value
        return output

    def sliced(self, operand: Expr) -> Var:
        """A step's slice of `operand`."""
        return _param_for(self.xs, operand, TensorType(operand.shape[1:], operand.dtype))

    def captured(self, operand: Expr) -> Var:
        return _param_for(self.captures, operand, TensorType(operand.shape, operand.dtype))

    def rewrite_body(self, transform: Callable[[Expr], Expr]) -> None:
        values = iter(transform(Tuple(self.values)).args)
        for each in self.carries.values():
            each.following = next(values)
        self.ys = dict(zip(self.ys, values, strict=True))

    def replace(self, images: Mapping[Expr, Expr]) -> None:
        """Use `images` in the body, in place of their keys."""
        if images:
            self.rewrite_body(lambda body: rewrite(body, replace=images))

    def compute_outside(self, output: Var, value: Expr) -> None:
        """Let `value`, which may be built on newer outputs, stand for an output."""
        self._outside[output] = value

    def finish(self, settled: set[Expr]) -> Expr:
        """The results, on a scan of only what they need. No output lies beneath `settled`."""
        results: Expr = Tuple(self.results.values())
        if self._outside:
            results = _replaced(results, self._outside, settled)
        wanted = set(postorder([results], stop=settled))
        ys = {output: value for output, value in self.ys.items() if output in wanted}
        pending = [param for param, each in self.carries.items() if each.final in wanted]
        live = self._needed([*pending, *ys.values(), *([] if self.gate is None else [self.gate])])
        carries = {param: each for param, each in self.carries.items() if param in live}
        xs, captures = ({p: x for p, x in d.items() if p in live} for d in (self.xs, self.captures))
        distinct = list(dict.fromkeys(ys.values()))
        outputs = iter(self.assembled(carries, xs, captures, distinct))
        images: dict[Expr, Expr] = {each.final: next(outputs) for each in carries.values()}
        stacks = dict(zip(distinct, outputs, strict=True))
        images |= {output: stacks[value] for output, value in ys.items()}
        found = dict(zip(self.results, _replaced(results, images, settled).args, strict=True))
        return Tuple(found.get(n, Var("unused", x.type)) for n, x in enumerate(self.call))

    def assembled(
        self,
        carries: Mapping[Var, Carry],
        xs: Mapping[Var, Expr],
        captures: Mapping[Var, Expr],
        ys: Sequence[Expr],
    ) -> Expr:
        """The scan of these parts."""
        params = [*carries, *xs, *captures]
        call: Expr = scan(
            Subgraph(params, [*(each.following for each in carries.values()), *ys]),
            [each.initial for each in carries.values()],
            list(xs.values()),
            self.length,
            self.call.attrs.reverse,
            list(captures.values()),
            None if self.gate is None else params.index(self.gate),
        )
        return call

    def _needed(self, roots: list[Expr]) -> set[Expr]:
        live: set[Expr] = set()
        following: dict[Expr, Expr] = {x: each.following for x, each in self.carries.items()}
        while roots:
            found = postorder(roots, stop=live)
            live.update(found)
            roots = [following[x] for x in found if x in following]
        return live


def _param_for(params: dict[Var, Expr], operand: Expr, type_: TensorType) -> Var:
    param = next((param for param, x in params.items() if x is operand), None)
    if param is None:
        params[param := Var(operand.origin.name or "value", type_)] = operand
    return param


def _replaced(root: Expr, replacements: Mapping[Expr, Expr], settled: set[Expr]) -> Expr:
    order = postorder([root], stop=settled)
    images = {arg: arg for node in order for arg in node.args}
    for node in order:
        images[node] = replacements[node] if node in replacements else on_images(node, images)
    return images[root]


def edit_loops(root: Expr, edit: Callable[[Loop], None]) -> Expr:
    """`root` after `edit` of each scan, which also loses what its results no longer need."""
    order, used = postorder([root]), defaultdict[Expr, set[int]](set)
    for node in order:
        for arg in (each for each in node.args if is_call(each, scan)):
            used[arg].update([node.index] if isinstance(node, TupleItem) else range(len([*arg])))
    images: dict[Expr, Expr] = {}
    settled: set[Expr] = set()
    for node in order:
        image = on_images(node, images)
        if is_call(node, scan):
            assert isinstance(image, Call)
            with located(node.origin):
                edit(loop := Loop(image, sorted(used[node])))
                image = loop.finish(settled)
            settled.update(postorder([image], stop=settled))
        settled.add(image)
        images[node] = image
    return images[root]
