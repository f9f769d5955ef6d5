"""A trace that we recorded ourselves, with those parts of an `ExportedProgram` that we read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from gradsmith.frontends.torch.converters.views import squeezed_axes
from gradsmith.frontends.torch.modes import ModeWatch, is_in_train_mode
from gradsmith.frontends.torch.tensors import view_of


def size_of(formula: Any, symbols: Sequence[Any], axes: Sequence[tuple[torch.Tensor, int]]) -> Any:
    """The value of `formula`, each of whose `symbols` is the size of an axis of a tensor."""
    sizes = [tensor.shape[axis] for tensor, axis in axes]
    value = formula.subs(dict(zip(symbols, sizes, strict=True)))
    return int(value) if formula.is_integer else float(value)


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.squeeze:
            return super().run_node(node)
        # It drops just the axes that it drops once converted: no symbolic one.
        args: Any = node.args
        shape = args[0].meta["val"].shape
        axes = squeezed_axes(len(shape), *args[1:])
        return self.env[args[0]].squeeze([axis for axis in axes if str(shape[axis]) == "1"])


class _Interpreted(torch.nn.Module):
    """Stands for a `GraphModule`, whose Python source takes long to write and to compile."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()

    def forward(self, *args: torch.Tensor) -> Any:
        with torch.no_grad():
            return _Interpreter(self, graph=self.graph).run(*args, enable_io_processing=False)


class RecordedProgram:
    def __init__(self, modes: ModeWatch) -> None:
        self.modes = modes
        self.graph_module = _Interpreted()
        self.graph = self.graph_module.graph
        self.graph_signature = ExportGraphSignature([], [])
        self.state_dict: dict[str, torch.Tensor] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self._literals: list[torch.Tensor] = []

    def add_input(self, kind: InputKind, target: str | None, fake: torch.Tensor) -> fx.Node:
        """The next argument: the weight that is stored as `target`, or else an input."""
        specs = self.graph_signature.input_specs
        node = self.graph.placeholder(f"argument{len(specs)}")
        node.meta["val"] = fake
        persistent = target in self.state_dict if kind is InputKind.BUFFER else None
        specs.append(InputSpec(kind, TensorArgument(node.name), target, persistent))
        return node

    def add_constant(self, tensor: torch.Tensor, fake: torch.Tensor) -> fx.Node:
        """A tensor that the model has made of Python's numbers."""
        setattr(self.graph_module, name := f"literal{len(self._literals)}", tensor)
        self._literals.append(tensor)
        node = self.graph.create_node("get_attr", name)
        node.meta["val"] = fake
        return node

    def finish(self, outputs: list[fx.Node]) -> None:
        """Make `outputs` the results, and drop what neither they nor any write or check needs."""
        self.graph.output(outputs)
        for each in outputs:
            spec = OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(each.name), None)
            self.graph_signature.output_specs.append(spec)
        for node in reversed(self.graph.nodes):
            if not node.users and node.meta.get("val") is not None and not _has_effects(node):
                self.graph.erase_node(node)

    def is_same_in_either_mode(self, other: Any) -> bool:
        """Whether `other` has the very same ops, none of them dropout or the like at work."""
        return (
            isinstance(other, RecordedProgram)
            and not any(map(is_in_train_mode, self.graph.nodes))
            and self._spelled() == other._spelled()
        )

    def _spelled(self) -> list[Any]:
        nodes = [
            (node.name, node.target, str((node.args, node.kwargs))) for node in self.graph.nodes
        ]
        return [*nodes, *((x.shape, x.dtype, view_of(x).tobytes()) for x in self._literals)]


def _has_effects(node: fx.Node) -> bool:
    # Batch norm does not declare its writes.
    return node.meta.get("is_kept") or node.is_impure() or is_in_train_mode(node)
