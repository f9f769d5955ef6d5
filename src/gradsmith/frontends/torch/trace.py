"""An exported program as a function of a backbone's inputs and weights."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import MissingOps
from gradsmith.frontends.torch.aliasing import MutableTensor, has_gradient
from gradsmith.frontends.torch.converters.views import squeezed_axes
from gradsmith.frontends.torch.failures import FROM_DATA
from gradsmith.frontends.torch.recorded import RecordedProgram
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.frontends.torch.tensors import dtype_of, require_real
from gradsmith.frontends.torch.walk import Walk
from gradsmith.frontends.torch.weights import TorchWeights
from gradsmith.ir import Expr, Origin, TensorType, Tuple, Var, located
from gradsmith.ops.branches import provided

_SIZE_IN_SOURCE = re.compile(r"L((?:\[[^\]]*\])+)\.size\(\)\[(\d+)\]")
_RESULTS = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)


class Converted(NamedTuple):
    outputs: list[Expr]
    updates: dict[Var, Expr]
    condition: Expr | None  # checks the model's assertions, and the branches that its trace took

    @property
    def checked_outputs(self) -> list[Expr]:
        return [
            provided([self.condition] if self.condition is not None else [], x)
            for x in self.outputs
        ]


class Trace:
    """`program`, whose weights and layers have `prefix` before the user's names for them."""

    def __init__(
        self,
        program: ExportedProgram | RecordedProgram,
        prefix: str = "",
        in_eval_mode: bool = False,
    ) -> None:
        self.in_eval_mode = in_eval_mode
        self.program, self.prefix, self.sizes = program, prefix, TraceSizes()
        nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
        self._parameters = list(zip(program.graph_signature.input_specs, nodes, strict=True))
        self.inputs: dict[str, Any] = {
            node.name: node.meta["val"]
            for spec, node in self._parameters
            if spec.kind is InputKind.USER_INPUT and torch.is_tensor(node.meta.get("val"))
        }

    def stored(self, target: Any) -> Any:
        """The parameter, buffer or constant that the program calls `target`."""
        return self.program.state_dict.get(target, self.program.constants.get(target))

    def state_dict(self) -> dict[str, torch.Tensor]:
        named = self.program.state_dict.items()
        return {name.removeprefix(self.prefix): tensor for name, tensor in named}

    def bind_sizes(self, names: Sequence[Mapping[int, str]]) -> list[TensorType]:
        """Name the symbolic axes of each input, and return the inputs' types."""
        for fake, axes in zip(self.inputs.values(), names, strict=True):
            for axis, name in axes.items():
                size = fake.shape[axis]
                if isinstance(size, torch.SymInt):
                    self.sizes.name(size, name, size.node.hint or 2)
        self._read_conditions()
        types = []
        for name, fake in self.inputs.items():
            with located(Origin(name)):
                types.append(TensorType(map(self.sizes.dim, fake.shape), dtype_of(fake.dtype)))
        return types

    def _read_conditions(self) -> None:
        def size(match: re.Match[str]) -> str:
            name = "_".join(re.findall(r"\w+", match[1])).lower()
            return (
                f"({self.inputs[name].shape[int(match[2])]})" if name in self.inputs else match[0]
            )

        mode: Any = detect_fake_mode(list(self.inputs.values()))
        guards = mode.shape_env.guards if mode and mode.shape_env else []
        conditions = [str(mode.shape_env.replace(guard.expr)) for guard in guards]
        # A program from a file has lost its guards, but for their text.
        if not self.prefix and isinstance(self.program, ExportedProgram):
            conditions += [_SIZE_IN_SOURCE.sub(size, text) for text in self.program._guards_code]
            for name, bounds in self.program.range_constraints.items():
                # PyTorch runs a program at sizes 0 and 1 when the least size is 2.
                conditions += [f"{name} >= {bounds.lower}"] if bounds.lower > 2 else []
                conditions += [f"{name} <= {bounds.upper}"] if bounds.upper < 2**62 else []
        # Equalities come first, since they simplify the rest.
        for condition in sorted(conditions, key=lambda text: " | " in text or " or " in text):
            if not FROM_DATA.search(condition):  # the graph asserts these where they arise
                self.sizes.assume(condition, firm=False)

    def convert(
        self, inputs: Sequence[Var], weights: TorchWeights, training: bool = True
    ) -> Converted:
        """The program over `inputs` and `weights`. Without `training`, dropout and batch norm are
        written as they run for inference."""
        given = dict(zip(self.inputs, inputs, strict=True))
        tensors: dict[Expr, MutableTensor] = {}
        sources: dict[str, Expr] = {}
        args: list[Any] = []
        for spec, node in self._parameters:
            if spec.kind is InputKind.USER_INPUT:
                args.append(
                    MutableTensor(given[node.name]) if node.name in given else node.meta["val"]
                )
                continue
            if not torch.is_tensor(self.stored(spec.target)):
                raise UnsupportedError(f"the program takes {node.name}, which is not a tensor")
            name = str(spec.target).removeprefix(self.prefix)
            with located(Origin(name)):
                var = weights.vars.get(name)
                sources[name] = (
                    weights.constant(name, self.stored(spec.target)) if var is None else var
                )
            args.append(tensors.setdefault(sources[name], MutableTensor(sources[name])))

        self.sizes.restart()
        missing = MissingOps()
        trains = partial(has_gradient, weights.trainable)
        walk = Walk(self.sizes, trains, missing, self.prefix, training, self.in_eval_mode)
        results = walk.run(self.program.graph_module, args)
        missing.check()
        for name, var in given.items():
            if tuple(map(self.sizes.dim, self.inputs[name].shape)) != var.shape:
                raise UnsupportedError(f"an op of the model works at only one size of {var}")

        for returned in self.program.graph.output_node().all_input_nodes:
            require_real(returned.meta.get("val"))
        outputs = []
        for output, result in zip(self.program.graph_signature.output_specs, results, strict=True):
            if output.kind in _RESULTS and result is not None:
                if not isinstance(result, MutableTensor):
                    raise UnsupportedError(f"the program returns {result}, which is not a tensor")
                outputs.append(result.read())
            elif output.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                tensors[sources[str(output.target)]].write(result.read(), trains)

        updates: dict[Var, Expr] = {}
        for name, source in sources.items():
            if tensors[source].read() is source:
                continue
            if source in weights.trainable:
                raise UnsupportedError(f"the model's forward changes its parameter {name}")
            if isinstance(source, Var):
                updates[source] = tensors[source].read()
            elif self._is_buffer(name):  # not persistent, and so taken for a constant until now
                weights.add(name, self.stored(self.prefix + name))
                return self.convert(inputs, weights, training)
            elif not self.prefix:  # of a model, `capture` has shown that no later call reads it
                raise UnsupportedError(
                    f"the model's forward changes the tensor {name}", hint="register it as a buffer"
                )
        tied = self.sizes.counts.tied
        tests = [test.with_args([tied(test.args[0])]) for test in walk.conditions[-1:]]
        parts = Tuple(map(Tuple, (map(tied, outputs), map(tied, updates.values()), tests)))
        ruled, states, last = (each.args for each in walk.autograd.sites.resolve(parts).args)
        return Converted([*ruled], dict(zip(updates, states, strict=True)), next(iter(last), None))

    def _is_buffer(self, name: str) -> bool:
        return self.prefix + name in self.program.graph_signature.buffers

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        """The program's results in PyTorch, whatever its conditions say. No buffer changes."""
        given = iter(inputs)
        args = []
        for spec, _ in self._parameters:
            value = next(given) if spec.kind is InputKind.USER_INPUT else self.stored(spec.target)
            args.append(value if spec.kind is InputKind.PARAMETER else value.clone())
        _pin_squeezes(self.program.graph_module)
        return self.program.graph_module(*args)


def _pin_squeezes(root: torch.nn.Module) -> None:
    """Make each squeeze drop just the axes that it drops once converted: no symbolic one."""
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in module.graph.nodes:
            if str(node.target).startswith("aten.squeeze"):
                shape = node.args[0].meta["val"].shape
                axes = squeezed_axes(len(shape), *node.args[1:])
                node.target = torch.ops.aten.squeeze.dims
                node.args = (node.args[0], [axis for axis in axes if str(shape[axis]) == "1"])
        module.recompile()
