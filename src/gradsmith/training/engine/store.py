"""Entries in native memory, read and written by name in their logical layout."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidValueError, ShapeError
from gradsmith.ir import Array, IRModule, TensorType
from gradsmith.ir.dtypes import compute_dtype, numpy_dtype
from gradsmith.ir.routine import Role, Routine, StateLayout, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.names import listed
from gradsmith.ops.strided import StridedView
from gradsmith.runtime.arrays import Result, as_argument
from gradsmith.runtime.mapped import MappingMemory, sources_of
from gradsmith.runtime.program import Program
from gradsmith.training.quantize.weights import Quantized
from gradsmith.training.step.routines import MASTER, WEIGHTS
from gradsmith.training.step.ties import UNTIE

_HASHED = 1 << 20  # elements at a time


class StateStore:
    """Memory for `entries`, laid out to suit `forward`. Weights are `unset` until written."""

    def __init__(self, entries: Sequence[StateVar], forward: Routine, base: CompileOptions) -> None:
        self.entries, self.options = {entry.name: entry for entry in entries}, base
        self.layout = self._plan(entries, forward)
        self.memory = MappingMemory(self.layout)
        self.rewritten: set[str] = set()  # the mapped weights that were given other values
        self._digests: dict[str, str] = {}  # of mapped weights
        self.lock = self.memory.lock
        self.unset = {entry.name for entry in self.having(WEIGHTS)}
        for entry in entries:
            if entry.start:
                self.fill(entry.name, entry.start)

    def _plan(self, entries: Sequence[StateVar], forward: Routine) -> StateLayout:
        return plan_state(entries, forward)

    @property
    def quantized(self) -> Mapping[str, Quantized]:
        """The weights that are kept as two entries each."""
        return {}

    def program(self, routine: Routine, **options: Any) -> Program:
        return Program(routine._replace(layout=self.layout), replace(self.options, **options))

    def take_weights(self, module: IRModule) -> None:
        """Copy the module's weights in, one at a time so that no conversion needs much memory."""
        views = {view.name: view for entry in self.entries.values() for view in entry.views}
        for name, weight in module.weights.items():
            if name not in views:
                self.write({name: weight.array})
            elif (base := module.weights.get(views[name].base)) is not None:
                whole = self.checked(views[name].base, base.array, views[name].base)
                if not views[name].agrees(self.checked_view(views[name], weight.array), whole):
                    raise InvalidValueError(
                        f"{name} is a view of {views[name].base}, but their values differ",
                        hint=UNTIE,
                    )

    def require_weights(self, names: Collection[str] | None = None) -> None:
        """Raise unless the weights `names`, by default all, have values."""
        wanted = self.entries if names is None else names
        if self.unset and (unset := [name for name in wanted if name in self.unset]):
            raise InvalidValueError(
                f"these weights are not set: {listed(unset)}",
                hint="use load_params and load_states, or the zero_init and xavier_uniform_init "
                "methods",
            )

    def having(self, roles: Collection[Role]) -> list[StateVar]:
        return [entry for entry in self.entries.values() if entry.role in roles]

    def scalar(self, name: str) -> Any:
        with self.lock:
            return self.memory.view(name).item()

    def read(self, name: str) -> Array:
        """A copy of an entry."""
        with self.lock:
            return self.memory.view(name).copy(order="C").view(Result)

    def lent(self, name: str) -> Array:
        """An entry for reading only, which a mapped one need not be copied for."""
        return self.memory.view(name) if self.entries[name].mapped else self.read(name)

    def is_in_file(self, name: str) -> bool:
        """Whether an entry came from files that are still as they were."""
        sources = sources_of(self.memory.view(name)) if self.entries[name].mapped else ()
        return bool(sources) and all(each.is_current() for each in sources)

    def digest(self, name: str) -> str:
        """The SHA-256 of an entry's shape and values. Half precision is hashed as float32."""
        if name in self._digests:
            return self._digests[name]
        array = self.lent(name)
        flat, dtype = array.reshape(-1), compute_dtype(array.dtype.name)
        digest = hashlib.sha256(f"{dtype}{list(array.shape)}".encode())
        for start in range(0, flat.size, _HASHED):
            digest.update(flat[start : start + _HASHED].astype(dtype, copy=False).data)
        if self.entries[name].mapped:
            self._digests[name] = digest.hexdigest()
        return digest.hexdigest()

    def fill(self, name: str, value: float) -> None:
        if self.entries[name].mapped:
            shape, dtype = self.entries[name].type.shape, self.entries[name].type.dtype
            return self.write({name: np.full(tuple(map(int, shape)), value, numpy_dtype(dtype))})
        with self.lock:
            self.memory.view(name)[...] = value
            if MASTER + name in self.entries:
                self.memory.view(MASTER + name)[...] = self.memory.view(name)
            self.unset.discard(name)

    def write(self, values: Mapping[str, Any]) -> None:
        """Set entries by name: all of them or, if one does not fit, none."""
        arrays = self._to_write(values)
        with self.lock:
            for name, array in arrays.items():
                if self.entries[name].mapped:
                    self._point(name, array)
                else:
                    self.memory.view(name)[...] = array
            self.unset -= arrays.keys()

    def _point(self, name: str, array: Array) -> None:
        """A mapped weight that is given the values that it has stays in its file."""
        if name not in self.unset:
            old, new = (x.reshape(-1).view(np.uint8) for x in (self.memory.view(name), array))
            if np.array_equal(old, new):
                return
            self.rewritten.add(name)
            self._digests.pop(name, None)
        self.memory.point(name, array)

    def _to_write(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """`values` checked, in order of name. A weight's master copy is set too, unless given."""
        arrays = {name: self.checked(name, values[name], name) for name in sorted(values)}
        masters = [name for name in arrays if MASTER + name in self.entries]
        return {MASTER + name: arrays[name].astype("float32") for name in masters} | arrays

    def checked(self, name: str, value: Any, label: str) -> Array:
        """`value`, which its user calls `label`, as an array of the type of the entry `name`."""
        return checked_as(value, self.entries[name].type, label)

    def checked_view(self, view: StridedView, value: Any) -> Array:
        type_ = TensorType(view.shape, self.entries[view.base].type.dtype)
        return checked_as(value, type_, view.name)


def checked_as(value: Any, type_: TensorType, label: str) -> Array:
    array = as_argument(value, type_, label)
    if array.shape != type_.shape:
        raise ShapeError(f"{label} must have the shape {type_.shape}, but has {array.shape}")
    return array
