"""PyTorch's own definition of an op in terms of simpler ones, for ops that have no converter."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from gradsmith.frontends.torch.converters import converter_for
from gradsmith.frontends.torch.surrogates import TWINS


class Invocation(NamedTuple):
    """A call of an op on fake tensors. If `is_live`, `result` shares memory as it really would."""

    target: Any
    args: Any
    kwargs: Any
    result: Any
    is_live: bool = False

    @staticmethod
    def of(node: fx.Node) -> "Invocation":
        known: Invocation | None = node.meta.get("invocation")
        if known is not None:
            return known
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
        return Invocation(node.target, args, kwargs, node.meta.get("val"))


class Decomposition(NamedTuple):
    module: fx.GraphModule
    positions: list[int]  # of the module's arguments, among the node's flattened ones
    guards: list[str]  # what it assumes about sizes


@cache
def _rules() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    rules: Any = core_aten_decompositions()
    # The keys are enough to choose by, and looking up a value is slow.
    chosen = {op: rules[op] for op in list(rules.keys()) if converter_for(op) is None}
    return chosen | get_decompositions([torch.ops.aten.grid_sampler_2d])


def decompose(invocation: Invocation) -> Decomposition | None:
    """The call as a graph of other ops, if PyTorch has one."""
    if getattr(invocation.target, "namespace", None) == TWINS:  # its parts only give it a type
        return None
    leaves, structure = pytree.tree_flatten((invocation.args, invocation.kwargs))
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat)
    positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, symbolic)]
    mode: Any = detect_fake_mode([leaves, invocation.result])
    if mode is None or mode.shape_env is None:
        return None

    def call(*operands: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(positions, operands, strict=True))
        args, kwargs = pytree.tree_unflatten(given.values(), structure)
        return invocation.target(*args, **kwargs)

    # A view apiece, since the tracer tells its arguments apart by identity.
    operands = [x.detach() if torch.is_tensor(x) else x for x in (leaves[i] for i in positions)]
    shapes = mode.shape_env
    frozen, known, shapes.frozen = shapes.frozen, len(shapes.guards), False
    try:
        with mode, enable_python_dispatcher():
            module = make_fx(call, decomposition_table=_rules())(*operands)
    except Exception:  # whatever the cause, the op is then reported as missing
        return None
    finally:
        shapes.frozen = frozen
    if any(part.target is invocation.target for part in module.graph.nodes):
        return None
    for part in module.graph.nodes:  # it may serve many calls, so each part's is worked out once
        if isinstance(part.target, torch._ops.OpOverload):
            part.meta["invocation"] = Invocation.of(part)
    return Decomposition(module, positions, [str(guard.expr) for guard in shapes.guards[known:]])
