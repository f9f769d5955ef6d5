"""A jitted step as a C library, and the library's state back in PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from gradsmith.capture.arrays import TracedArray
from gradsmith.capture.numbers import Number
from gradsmith.capture.optimizers import is_hyperparameter
from gradsmith.capture.ports import TensorPort, in_memory
from gradsmith.capture.python.places import MISSING, Access, Place, PlaceKind, store
from gradsmith.capture.python.snapshot import Change, writable
from gradsmith.capture.python.templates import Template, constant, template_of
from gradsmith.capture.quantized import Copies, QuantizedCopy
from gradsmith.capture.routine import routine_of
from gradsmith.capture.trace import StepTrace
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.export.library import library_files
from gradsmith.export.model import Model
from gradsmith.export.state_file import digest
from gradsmith.files import PathLike
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.ir import Array, Expr, Graph, TensorType, Tuple, Var, const, rewrite
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.ops import op
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.shapes import permuted, reshaped
from gradsmith.runtime.memory import Memory
from gradsmith.target import Target
from gradsmith.training.files.checkpoint import read_device_state
from gradsmith.training.quantize.weights import in_parts

_SEED = "random seed"  # no path of Python's has a space there


def _refuse(reason: str, hint: str) -> NoReturn:
    raise UnsupportedError(f"gs.jit cannot export this step: {reason}", hint=hint)


class ExportTrace(StepTrace):
    """It also notes what the step returns, and what it leaves in Python for its next call."""

    returned: list[Expr]
    carried: list[tuple[Place, Any]]  # each with its new value: a node, or a plain value

    def _finish(self, result: Any, changes: list[Change]) -> None:
        super()._finish(result, changes)
        self.returned, self.carried = [], []
        template_of(result, self._note_returned)
        for holder, key, value in changes:
            children = (each for each in holder.children.values() if each.access is not Access.KEY)
            place = next((each for each in children if each.entry == key), None)
            if key is None or key not in holder.entries:
                self.carried.append((holder, MISSING))
            elif place is not None:
                self.carried.append((place, self._node(value)))
        for traced, gradient in self.autograd.final_grads().items():
            owner = self.snapshot.place_of(traced.tensor)
            if owner is not None and "grad" in owner.children:
                self.carried.append((owner.children["grad"], self._node(gradient)))

    def _node(self, value: Any) -> Any:
        value = value.tensor if type(value) is TracedArray else value
        if type(value) is Number:
            return value.value
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self.recording.size(value)
        return self.tensors.of(value).read() if isinstance(value, torch.Tensor) else value

    def _note_returned(self, value: Any) -> Template | None:
        if isinstance(node := self._node(value), Expr):
            self.returned.append(node)
        return constant(None) if node is not value or self.snapshot.place_of(value) else None


class _Slot(NamedTuple):
    declared: StateVar
    var: Var
    value: Array  # the memory of a tensor, or a number
    place: Place | None


class ExportedStep:
    """The traced step with its tensors and numbers as state, each in its logical shape."""

    def __init__(self, trace: ExportTrace, seed: int, copies: Copies | None) -> None:
        if any(isinstance(place.value, LRScheduler) for place in trace.effects.places):
            _refuse("it steps a scheduler", "step it outside, and set the rate on the device")
        self._trace, step = trace, routine_of(trace)
        self._slots: dict[Var, _Slot] = {}  # by the trace's parameter
        self._inputs: list[Var] = []
        self._images: dict[Expr, Expr] = {}
        self._writes: dict[Var, Expr] = {}
        written, fixed, passed = step.ports
        self._carry({port.place: port for port in (*written, *fixed, *passed)}, step.numbers)
        quantized = copies.of(step) if copies else {}
        for port in (*written, *fixed, *passed):
            if port in quantized and port.var not in self._writes:
                self._add_quantized(port, quantized[port])
                continue
            name = step.routine.reads.get(port.var)
            self._add_tensor(port, step.routine.layout.slots[name] if name else None)
        for place in step.numbers:
            var = trace.numbers[place]
            if place.is_input:
                self._inputs.append(var)
            else:
                role = Role.UNGUARDED if var in self._writes else Role.HYPERPARAMETER
                self._add(var, StateVar(place.path, var.tensor_type, role), place.value, place)
        if (key := trace.recording.seed) is not None and key in step.scalars:
            self._add(key, StateVar(_SEED, key.tensor_type, Role.RANDOM), seed, None)
            self._writes[key] = key + 1

    def _carry(self, ports: Mapping[Place, TensorPort], numbers: list[Place]) -> None:
        """Turn what one call leaves for the next into writes of the state."""
        trace = self._trace
        for place, new in trace.carried:
            var: Var | None = None
            if place in numbers and trace.numbers[place] not in trace.recording.fixed:
                var = trace.numbers[place]
                new = const(new, var.dtype) if type(new) is type(place.value) else new
            elif place in ports and isinstance(new, Expr) and new.ndim == place.value.ndim:
                var, new = ports[place].var, in_memory(new, ports[place].order)
            elif self._is_harmless(place, new):
                continue
            if var is None or not isinstance(new, Expr) or new.type != var.type:
                _refuse(
                    f"it changes {place.path}, so its next call would be another step",
                    "call it until its state is set up, and keep what changes in tensors",
                )
            self._writes[var] = op.stop_gradient(new)

    def _is_harmless(self, place: Place, new: Any) -> bool:
        if isinstance(new, Expr):  # in place of a value that the step does not use
            is_fixed = self._trace.numbers.get(place) in self._trace.recording.fixed
            return place.kind in (PlaceKind.TENSOR, PlaceKind.NUMBER) and not is_fixed
        return place.kind is PlaceKind.PLAIN and bool(new == place.value)

    def _add_tensor(self, port: TensorPort, state: StateVar | None) -> None:
        place, back = port.place, list(inverse(port.order))
        type_ = TensorType(tuple(port.var.shape[axis] for axis in back), port.var.dtype)
        if place.is_input and not isinstance(port.tensor, torch.nn.Parameter):
            if state is not None or port.var in self._writes:
                _refuse(f"it changes its argument {place.path}", "clone() it first")
            self._inputs.append(var := Var(place.path, type_))
        else:
            if state is not None:
                self._writes.setdefault(port.var, port.storage.read())
            role = Role.UNGUARDED if port.var in self._writes else Role.FROZEN
            declared = (state or StateVar(place.path, type_, role))._replace(type=type_)
            var = self._add(port.var, declared, view_of(port.tensor), place)
        self._images[port.var] = reshaped(in_memory(var, port.order), port.var.shape)
        if port.var in self._writes:
            self._writes[port.var] = permuted(self._writes[port.var], back)

    def _add_quantized(self, port: TensorPort, copy: QuantizedCopy) -> None:
        copy.follow(port.tensor)
        parts, whole = in_parts(port.var, copy.parts)
        for part, array in zip(parts, copy.parts, strict=True):
            self._add(part, StateVar(part.name_hint, part.tensor_type, Role.FROZEN), array, None)
        self._images[port.var] = rewrite(whole, replace={x: self._images[x] for x in parts})

    def _add(self, param: Var, declared: StateVar, value: Any, place: Place | None) -> Var:
        taken, name = {slot.declared.name for slot in self._slots.values()}, declared.name
        while name in taken:
            name += "'"
        self._images[param] = var = Var(name, declared.type)
        self._slots[param] = _Slot(declared._replace(name=name), var, np.asarray(value), place)
        return var

    def _routine(self) -> Routine:
        slots, recording = self._slots, self._trace.recording
        values = [*self._trace.returned, *self._writes.values()]
        for text, margin in recording.sizes.conditions.items() if values else ():
            values[0] = op.require(values[0], margin, text)
        params = (*self._inputs, *(slot.var for slot in slots.values()))
        reads = {slot.var: slot.declared.name for slot in slots.values()}
        # Weights lie as they do in PyTorch, for which the step was traced.
        forward = Routine(Graph(params, Tuple(self._images[param] for param in slots)), reads)
        count = len(self._trace.returned)
        routine = Routine(
            Graph(params, values[0] if count == 1 else Tuple(values[:count])),
            reads,
            {slots[x].declared.name: y for x, y in zip(self._writes, values[count:], strict=True)},
            plan_state((slot.declared for slot in slots.values()), forward),
            tuple(recording.checks),
        )
        return routine.with_roots(rewrite(routine.roots, replace=self._images))

    def files(
        self, options: CompileOptions, target: Target, name: str, max_dims: Any
    ) -> dict[str, bytes | bytearray]:
        routine = self._routine()
        memory = Memory(routine.layout)
        for slot in self._slots.values():
            memory.view(slot.declared.name)[...] = slot.value
        places = {slot.declared.name: slot.place for slot in self._slots.values()}
        rates = [x for x, at in places.items() if at and is_hyperparameter(at) and at.entry == "lr"]
        model = Model(
            train=routine,
            memory=memory,
            optimizer="gs.jit",
            weights=dict.fromkeys(places, ()),
            lr=rates[0] if len(rates) == 1 and places[rates[0]] in self._trace.numbers else None,
        )
        return library_files(model, replace(options, target=target), name, max_dims)

    def load(self, path: PathLike) -> None:
        """Give the tensors and counters that the step changes the values in a state file."""
        if (state := read_device_state(path)) is None:
            raise InvalidValueError(f"{path} is not the state of an exported library")
        slots = {slot.declared.name: slot for slot in self._slots.values()}
        frozen = [(name, slot.value) for name, slot in slots.items() if slot.declared.frozen]
        ours = {
            name: slot.declared.type for name, slot in slots.items() if not slot.declared.frozen
        }
        theirs = {name: TensorType(x.shape, x.dtype.name) for name, x in state.arrays.items()}
        if differing := [x for x in ours | theirs if ours.get(x) != theirs.get(x)]:
            raise InvalidValueError(f"{path} is another step's: they differ in {differing[0]}")
        if state.frozen_digest != digest(frozen):
            raise InvalidValueError(f"{path} was trained with other frozen tensors than these")
        for declared, _, value, place in (self._slots[param] for param in self._writes):
            saved = state.arrays[declared.name]
            if place is not None and place.kind is PlaceKind.TENSOR:
                value[...] = saved
                torch._C._increment_version([place.value])
            elif place is not None and place.holder is not None:
                store(*writable(place.holder), place.entry, saved.item())
