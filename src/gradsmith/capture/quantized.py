"""A step that reads quantized copies of its frozen weights, and follows the originals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from gradsmith.capture.ports import TensorPort
from gradsmith.capture.routine import CapturedStep, routine_of
from gradsmith.capture.trace import StepTrace
from gradsmith.capture.variant import Variant
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidValueError
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.hosts import system
from gradsmith.ir import Expr, Graph, Var, rewrite
from gradsmith.ops.primitives.quantized import GROUP
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.training.quantize.choice import usual_formats
from gradsmith.training.quantize.encoder import Encoding, empty_parts, encode
from gradsmith.training.quantize.weights import in_parts

# PyTorch counts every write but one through `.data`, as PEFT's merging is. For those, this many
# runs of elements are compared at each call. Reading more would keep the original in memory.
_SAMPLED_RUNS = 4


def frozen_ports(step: CapturedStep, encoding: Encoding) -> dict[TensorPort, Encoding]:
    """The parameters to quantize, as `Quantize` chooses them."""
    ports = {
        port.var: port
        for port in step.ports[1]
        if isinstance(port.tensor, torch.nn.Parameter) and not port.tensor.requires_grad
    }
    if not (found := usual_formats(step.routine.roots, ports, encoding)):
        raise InvalidValueError(
            "the step has no frozen matrix to quantize",
            hint="freeze the base model with requires_grad_(False), or leave out quantize",
        )
    return {ports[var]: each for var, each in found.items()}


class _Source(NamedTuple):
    """What is known of a tensor's contents, without reading them all."""

    address: int
    version: int
    sample: bytes


class QuantizedCopy:
    """The codes and the scales of a weight, whose axes are taken in the order of its memory."""

    def __init__(self, port: TensorPort, encoding: Encoding) -> None:
        self._name, self._order, self.encoding = port.place.path, port.order, encoding
        starts = np.linspace(0, port.tensor.numel() - GROUP, _SAMPLED_RUNS, dtype=np.int64)
        self._sampled = (starts[:, None] + np.arange(GROUP)).ravel()
        self._source: _Source | None = None
        self._tensor: torch.Tensor | None = None  # held, so that no other gets its address

    def follow(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The addresses of the parts, which are made again if `tensor` has changed."""
        weight = view_of(tensor).transpose(self._order)
        version = 0 if tensor.is_inference() else tensor._version
        source = _Source(tensor.data_ptr(), version, weight.reshape(-1)[self._sampled].tobytes())
        if source != self._source:
            self.parts = encode(self._name, weight, self.encoding)
            self._source, self._tensor = source, tensor.detach()
            system.page_out(source.address, weight.nbytes)
        return tuple(part.ctypes.data for part in self.parts)


class Copies:
    """The copies of one jitted function, which its variants share."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._known: WeakValueDictionary[Any, QuantizedCopy] = WeakValueDictionary()

    def of(self, step: CapturedStep) -> dict[TensorPort, QuantizedCopy]:
        return {
            port: self._known.setdefault(
                (port.tensor.data_ptr(), port.var.type, port.order, encoding),
                QuantizedCopy(port, encoding),
            )
            for port, encoding in frozen_ports(step, self.encoding).items()
        }


def _over_parts(step: CapturedStep, chosen: Mapping[TensorPort, Encoding]) -> CapturedStep:
    """`step`, whose fixed ports end in each chosen one twice: for its codes and its scales."""
    (written, fixed, passed), routine = step.ports, step.routine
    kept = [port for port in fixed if port not in chosen]
    params: list[Var] = [port.var for port in (*written, *kept)]
    images: dict[Expr, Expr] = {}
    for port, encoding in chosen.items():
        shape = tuple(map(int, port.var.shape))
        parts, images[port.var] = in_parts(port.var, empty_parts(shape, encoding))
        params += parts
        kept += [port] * len(parts)
    params += routine.graph.params[len(written) + len(fixed) :]
    routine = routine.with_roots(rewrite(routine.roots, replace=images))
    routine = routine._replace(graph=Graph(tuple(params), routine.graph.result))
    return step._replace(routine=routine, ports=(written, kept, passed))


class QuantizedVariant(Variant):
    def __init__(
        self, trace: StepTrace, copies: Copies, options: CompileOptions, form: Any, memory: Memory
    ) -> None:
        step = routine_of(trace)
        found = copies.of(step)
        self._copies = list(found.values())
        step = _over_parts(step, {port: copy.encoding for port, copy in found.items()})
        super().__init__(trace, step, Program(step.routine, options), form, memory, list(found))

    def _placed(self, bound: Any, shapes: Any) -> Any:
        written, fixed, *rest, tensors = bound
        pairs = zip(self._copies, tensors, strict=True)
        parts = tuple(address for copy, tensor in pairs for address in copy.follow(tensor))
        return super()._placed((written, fixed[: -len(parts)] + parts, *rest, tensors), shapes)
