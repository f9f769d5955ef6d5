"""A step that reads quantized copies of its frozen weights, and follows the originals."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from gradsmith.capture.binding import Bound
from gradsmith.capture.ports import TensorPort
from gradsmith.capture.routine import CapturedStep, routine_of
from gradsmith.capture.trace import StepTrace
from gradsmith.capture.variant import Variant, interface_of
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidValueError
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.hosts import system
from gradsmith.ir import Array, Expr, Graph, Var, rewrite
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.training.quantize.choice import usual_formats
from gradsmith.training.quantize.encoder import Encoding, empty_parts, encode
from gradsmith.training.quantize.weights import in_parts

_BLOCK = 256  # words on each side of a square that is summed both ways while it is in the cache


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


def _checksum(weight: Array) -> bytes:
    """It reads every element, since PyTorch does not count a write through `.data` or NumPy.

    A hash of them all would take as long as a step, so it hashes sums of rows and of columns.
    """
    data, square = weight.reshape(-1).view(np.uint8), 8 * _BLOCK * _BLOCK
    whole = data.size // square * square
    digest = hashlib.sha256(data[whole:].data)
    for block in data[:whole].view(np.uint64).reshape(-1, _BLOCK, _BLOCK):
        digest.update(block.sum(0).data)
        digest.update(block.sum(1).data)
    return digest.digest()


class QuantizedCopy:
    """The codes and the scales of a weight, whose axes are taken in the order of its memory."""

    def __init__(self, port: TensorPort, encoding: Encoding) -> None:
        self._name, self._order, self.encoding = port.place.path, port.order, encoding
        self._source: tuple[int, bytes | None] | None = None
        self._tensor: torch.Tensor | None = None  # held, so that no other gets its address
        self._is_mapped = False

    def follow(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The addresses of the parts, which are made again if `tensor` has changed."""
        weight = view_of(tensor).transpose(self._order)
        version = 0 if tensor.is_inference() else tensor._version
        span = tensor.data_ptr(), weight.nbytes
        if self._tensor is None or self._tensor.data_ptr() != span[0]:
            self._tensor, self._source = tensor.detach(), None
            self._is_mapped = system.is_private_mapping(*span)
        # Reading a weight that is still its file's would keep the original in memory.
        is_as_stored = self._is_mapped and not system.has_written_pages(*span)
        if (source := (version, None if is_as_stored else _checksum(weight))) != self._source:
            self.parts, self._source = encode(self._name, weight, self.encoding), source
            if is_as_stored:
                system.page_out(*span)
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
        interface = interface_of(trace, step, list(found))
        super().__init__(interface, Program(step.routine, options), form, memory)

    def _placed(self, bound: Any, shapes: Any) -> Any:
        bound = Bound(*bound)
        pairs = zip(self._copies, bound.held, strict=True)
        parts = tuple(address for copy, tensor in pairs for address in copy.follow(tensor))
        return super()._placed(bound._replace(fixed=bound.fixed[: -len(parts)] + parts), shapes)
