"""One of Dynamo's graphs as a pure function of its inputs, in our IR."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from gradsmith.capture.autograd import Autograd
from gradsmith.capture.control import ControlFlow
from gradsmith.capture.effects import Effects
from gradsmith.capture.methods import Methods
from gradsmith.capture.numbers import Number
from gradsmith.capture.patches import Patches
from gradsmith.capture.ports import Ports, TensorPort
from gradsmith.capture.python.places import Place
from gradsmith.capture.python.snapshot import HeapSnapshot
from gradsmith.capture.recording import Path
from gradsmith.capture.tensors import Traced
from gradsmith.dynamo.interpreter import GraphRecording, Interpreter, line_of
from gradsmith.dynamo.native import Laid
from gradsmith.dynamo.views import Size, ViewStep, ViewTracker
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.recurrence import whole_recurrent_layers
from gradsmith.frontends.torch.rule_sites import Rule, RuleSites
from gradsmith.ir import Expr, Shape, Tuple, postorder
from gradsmith.ir.dims import symbol
from gradsmith.ops import op

_LEAST_SYMBOLIC = 2  # PyTorch takes a symbolic size to be neither 0 nor 1


class GraphOutput(NamedTuple):
    """A tensor or number that the graph returns. `source` counts the inputs, then the results."""

    source: int
    steps: tuple[ViewStep, ...] = ()
    is_number: bool = False


class Write(NamedTuple):
    """An input that the graph changes. Autograd records the change if it `is_tracked`."""

    target: int
    source: int
    is_tracked: bool


class _Input(NamedTuple):
    position: int
    traced: Traced
    handle: MutableTensor  # these three as they were before the graph ran
    plain: MutableTensor
    value: Expr


class _SeparatePorts(Ports):
    """Inputs that share memory in one call need not in the next, so each has its own port."""

    def add(
        self, tensor: torch.Tensor, shape: Any, place: Place | None
    ) -> tuple[TensorPort, MutableTensor]:
        if place is None:
            self._recording.refuse("it uses a tensor that torch.compile does not know of")
        self._by_memory.clear()
        return super().add(tensor, shape, place)


def sizes_in(value: Any) -> Sequence[Any]:
    """The sizes that an input brings: a tensor's shape, or an integer itself."""
    return value.shape if isinstance(value, torch.Tensor) else (value,)


class GraphTrace:
    """`inputs` are the graph's arguments, and then the tensors that its module holds."""

    def __init__(
        self, module: fx.GraphModule, seed: Callable[[], int], refuted: Collection[Path]
    ) -> None:
        self._module = module
        self.recording = recording = GraphRecording(seed, refuted)
        lines = filter(None, map(line_of, module.graph.nodes))
        self.line = recording.line = next(lines, recording.line)
        self._snapshot = HeapSnapshot(lambda _: None, lambda _: None)
        self.tensors = ViewTracker(recording, _SeparatePorts(recording, self._snapshot), self)
        self._effects = Effects(self.tensors, self._snapshot)
        # For numbers.
        self.decide, self.shared = recording.decide, recording.shared
        self.size, self.text = recording.size, self._effects.text
        self.shapes: list[Shape] = []  # of each input, as `sizes_in` gives them
        self.ports: dict[int, TensorPort] = {}  # by position among the inputs, as is the next
        self.leaves: dict[int, int] = {}
        self.results: list[Laid] = []
        self.outputs: list[Any] = []  # each an GraphOutput, a Size or a constant
        self.writes: list[Write] = []
        self.grad_mode = torch.is_grad_enabled()  # as the graph leaves it
        self._inputs: list[_Input] = []
        self._symbols: dict[Any, Any] = {}  # ours, for those of Dynamo

    def run(self, inputs: Sequence[Any], is_symbolic: bool) -> None:
        tensors, nodes = self.tensors, self._module.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        if is_symbolic:
            self._name_sizes(examples, inputs)
        examples += inputs[len(nodes) :]
        names = [*(node.name for node in nodes), *["a constant"] * (len(inputs) - len(nodes))]
        args = [
            self._input(position, *each, is_held=position >= len(nodes))
            for position, each in enumerate(zip(inputs, examples, names, strict=True))
        ]
        autograd = Autograd(tensors, self._snapshot)
        with (
            torch.set_grad_enabled(self.grad_mode),
            Patches(tensors, autograd, self._snapshot, self._effects).installed(),
            whole_recurrent_layers(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            tensors,
            Methods(tensors, autograd, self._effects.text),
        ):
            interpreter = Interpreter(self._module, self.recording, ControlFlow(tensors, autograd))
            returned = interpreter.run(*args[: len(nodes)])
            self.grad_mode = torch.is_grad_enabled()
            autograd.rules.trace_all()
        if autograd.final_grads():
            self.recording.refuse("it sets the .grad of a tensor")
        self._note_writes()
        self._note_outputs(returned)
        self._write_in_rules(autograd.rules.sites)
        if set(tensors.leaves.marks([x.value for x in self.results])) - set(self.leaves.values()):
            self.recording.refuse("it returns what depends on a new tensor with requires_grad")
        for guard in tensors.shapes.guards:
            self.recording.sizes.assume(str(guard.expr))

    def _write_in_rules(self, sites: RuleSites) -> None:
        for site in sites.all:
            site.rule = site.rule and _tied_to_seeds(site.rule)
        roots = Tuple([Tuple(x.value for x in self.results), Tuple(self.recording.checks)])
        values, self.recording.checks[:] = (each.args for each in sites.resolve(roots).args)
        self.results = [x._replace(value=new) for x, new in zip(self.results, values, strict=True)]

    def _name_sizes(self, examples: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Make a symbol for each of Dynamo's."""
        shapes, sizes = self.tensors.shapes, self.recording.sizes
        for example, value in zip(examples, inputs, strict=False):
            for declared, size in zip(sizes_in(example), sizes_in(value), strict=True):
                if not isinstance(declared, torch.SymInt) or size < _LEAST_SYMBOLIC:
                    continue
                if (theirs := declared.node.expr).is_Symbol and theirs not in self._symbols:
                    name = f"size{len(self._symbols)}"
                    made = shapes.create_symbol(size, LocalSource(name), DimDynamic.DYNAMIC)
                    self._symbols[theirs] = shapes.create_symintnode(made, hint=size)
                    sizes.name(self._symbols[theirs], name, size)
                    sizes.require(f"{name} >= 2", symbol(name) - _LEAST_SYMBOLIC)

    def _size(self, declared: Any, size: int) -> Any:
        if isinstance(declared, torch.SymInt):
            expression = declared.node.expr
            if expression.free_symbols and expression.free_symbols <= self._symbols.keys():
                return sympy_interp(PythonReferenceAnalysis, self._symbols, expression)
        return size

    def _input(self, position: int, value: Any, example: Any, name: str, is_held: bool) -> Any:
        """What stands for an input while the graph runs."""
        tensors = self.tensors
        if not isinstance(value, torch.Tensor | int):
            self.recording.refuse(f"{name} is a {type(value).__name__}")
        shape = list(map(self._size, sizes_in(example), sizes_in(value)))
        self.shapes.append(tuple(map(self.recording.sizes.dim, shape)))
        if isinstance(value, int):
            return shape[0]
        tensor = value if is_held else value.detach()
        traced = tensors.external(tensor, shape, self._snapshot.root(tensor, name))
        if value.requires_grad and value.is_leaf:
            tensors.set_requires_grad(traced, True)
        elif value.requires_grad:  # unlike a leaf, it may be changed in place
            traced.leaf = tensors.leaves.add(traced)
            traced.plain = MutableTensor(tensors.leaves.marked(traced.plain.read(), traced.leaf))
        assert traced.port is not None
        self.ports[position] = traced.port
        if traced.leaf is not None:
            self.leaves[position] = traced.leaf
        plain = traced.plain
        self._inputs.append(_Input(position, traced, traced.handle, plain, plain.read()))
        return traced.fake

    def _result(self, value: Expr, like: torch.Tensor | None = None) -> int:
        """Have native code make `value`, with its axes in the order of those of `like`."""
        strides = [] if like is None else list(map(_hint, like.stride()))
        order = list(range(value.ndim))
        if strides and all(strides):
            order.sort(key=lambda axis: -strides[axis])
        self.results.append(Laid(value, tuple(order)))
        return len(self.shapes) + len(self.results) - 1

    def _require_true_strides(self, position: int) -> None:
        """A symbolic fake is dense, so it cannot tell whether ops on a sparser tensor copy it."""
        if (port := self.ports[position]).is_symbolic and not port.is_dense:
            self.recording.refuse(f"the strides of {port.place.path} must be fixed")

    def _note_writes(self) -> None:
        for position, traced, handle, plain, old in self._inputs:
            if traced.handle is not handle or traced.plain is not plain:
                path = self.ports[position].place.path
                self.recording.refuse(f"it sets the .data or the requires_grad of {path}")
            if (new := plain.read()) is not old:
                self._require_true_strides(position)
                is_tracked = any(map(self.tensors.leaves.reach, (old, new)))
                self.writes.append(Write(position, self._result(new, traced.fake), is_tracked))

    def _note_outputs(self, returned: Sequence[Any]) -> None:
        tensors = self.tensors
        sources = {each.traced: each.position for each in self._inputs}
        traced = [tensors.of(x) for x in returned if isinstance(x, torch.Tensor)]
        lineages = {each: tensors.lineage(each) for each in traced}
        sharers = Counter(lineage[0] for lineage in lineages.values())
        outputs: dict[Traced, GraphOutput] = {}
        for each, (base, *views) in lineages.items():
            if base.port is not None:
                self._require_true_strides(sources[base])
            elif sharers[base] == 1:
                base, views = each, []
            if views and not tensors.reshaped.isdisjoint([base, *views]):
                self.recording.refuse(
                    "it returns a view of a tensor whose shape it changes in place",
                    "use the form of that op without the underscore",
                )
            if base not in sources:
                sources[base] = self._result(base.read(), base.fake)
            outputs[each] = GraphOutput(sources[base], tuple(map(tensors.step_to, views)))
        self.outputs = [
            outputs[tensors.of(x)] if isinstance(x, torch.Tensor) else self._number(x)
            for x in returned
        ]

    def _number(self, x: Any) -> Any:
        if type(x) is Number:
            return GraphOutput(self._result(x.value), is_number=True)
        if isinstance(x, torch.SymFloat):
            return GraphOutput(self._result(self.size(x)), is_number=True)
        if isinstance(x, torch.SymInt):
            return Size(self.recording.sizes.dim(x))
        if not isinstance(x, torch.SymBool | int | float | None):
            self.recording.refuse(f"a {type(x).__name__} is alive at a graph break")
        return bool(x) if isinstance(x, torch.SymBool) else x


def _tied_to_seeds(rule: Rule) -> Rule:
    """A rule may ignore its seeds, and must still be pruned with a result that nobody uses."""
    edge = reduce(op.add, (op.sum(seed).astype("float32") for seed in rule.seeds))
    gradients = [
        x if x is None or not {*rule.seeds}.isdisjoint(postorder([x])) else op.grad.after(x, edge)
        for x in rule.gradients
    ]
    return rule._replace(gradients=gradients)


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)
