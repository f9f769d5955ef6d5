"""A variant: one trace, compiled, with the guards that say whether a call is like it."""

from __future__ import annotations

import ctypes
import struct
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from gradsmith.capture.binding import binding_of
from gradsmith.capture.ports import TensorPort
from gradsmith.capture.python.guard_code import GuardCode
from gradsmith.capture.python.templates import Template
from gradsmith.capture.recording import Path
from gradsmith.capture.routine import CapturedStep
from gradsmith.capture.trace import StepTrace
from gradsmith.errors import DecisionError, Error, ShapeError, SkippedUpdateError
from gradsmith.ir import Array, TensorType
from gradsmith.ir.dims import Atom, Dim, substitute
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.ir.graph import flatten
from gradsmith.lower.tensors import strides_in_order
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Frame, Program
from gradsmith.runtime.timings import KernelTime

_FORMATS = {"float64": "d", "int64": "q", "bool": "?7x"}  # each takes one 64-bit word
_KEPT_FRAMES = 64


def draw_seed() -> int:
    """A call's key for random numbers: one draw from PyTorch's generator."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return int(torch.empty((), dtype=torch.int64).random_())


class Interface(NamedTuple):
    """All that a variant needs of its trace, besides the routine. It can be pickled."""

    guards: GuardCode
    path: Path
    lines: list[str | None]  # of the decisions
    conditions: list[Dim]  # on sizes: each is at least zero
    result: Template
    effects: list[Template]
    orders: list[tuple[int, ...] | None]  # of each output's axes, or None for a number
    draws: bool
    scalars: list[str]  # their dtypes
    ports: list[int]  # how many there are in each group


def interface_of(
    trace: StepTrace, step: CapturedStep, held: Sequence[TensorPort] = ()
) -> Interface:
    recording, effects = trace.recording, trace.effects
    return Interface(
        binding_of(trace, step, held),
        recording.path,
        recording.lines,
        list(recording.sizes.conditions.values()),
        trace.result,
        [*effects.changes, *effects.calls],
        [output.order for output in effects.outputs],
        recording.seed in step.scalars,
        [var.dtype for var in step.scalars],
        [len(group) for group in step.ports],
    )


class Variant:
    """`bind(arguments)` gives what `run` takes or, if they do not fit, the reason as text."""

    def __init__(self, interface: Interface, program: Program, form: Any, memory: Memory) -> None:
        self.form, self.program, self._memory = form, program, memory
        self._path, self._lines = interface.path, interface.lines
        self._conditions, self._draws = interface.conditions, interface.draws
        self._result, self._effects = interface.result, interface.effects
        results = zip(flatten(program.routine.graph.result), interface.orders, strict=True)
        self._outputs = [(value.tensor_type, order) for value, order in results]
        self._scalars = _Words(interface.scalars)
        self._numbers = _Words([type_.dtype for type_, order in self._outputs if order is None])
        types = (var.tensor_type for var in program.arguments)
        self._types = [[next(types) for _ in range(count)] for count in interface.ports]
        self._guards = interface.guards.function()
        self._frames: dict[Any, _Call | None] = {}

    def is_among(self, refuted: Collection[Path]) -> bool:
        return any(self._path[: len(path)] == path for path in refuted)

    def refuted_by(self, error: DecisionError) -> dict[Path, str | None]:
        return {self._path[: error.number + 1]: self._lines[error.number]}

    def passes_guards(self, arguments: Any) -> bool:
        return type(self._guards(arguments)) is not str

    def bind(self, arguments: Any) -> Any:
        bound = self._guards(arguments)
        return bound if type(bound) is str else self._placed(bound, bound[3])

    def _placed(self, bound: Any, shapes: Any) -> Any:
        frame = self._frames.get(shapes)
        if frame is None or frame.native.is_stale():
            frame = self._frame(shapes)
            if frame is None:
                return "the sizes of its arguments"
        is_apart = frame.point_at(bound[0], bound[1], bound[2])
        return (frame, bound) if is_apart else "what shares memory"

    def _shapes(self, passed: Sequence[Any]) -> list[Any]:
        """The shapes of all the program's arguments."""
        written, fixed, _ = self._types
        return [*(t.shape for t in (*written, *fixed)), *passed, *[()] * self._scalars.count]

    def _failure(self, error: Error) -> Error:
        return error

    def _frame(self, shapes: Any) -> _Call | None:
        every = self._shapes(shapes)
        try:
            sizes = self.program.sizes(every)
            if any(substitute(margin, sizes) < 0 for margin in self._conditions):
                return None
        except ShapeError:
            return None
        native = self.program.frame(self._memory, every)
        if len(self._frames) >= _KEPT_FRAMES:
            self._frames.clear()
        frame = self._frames[shapes] = _Call(native, self._types, self._outputs)
        frame.attach(self._scalars, self._numbers)
        return frame

    def run(self, prepared: Any, seed: Callable[[], int]) -> Any:
        frame, (_, _, _, _, numbers, objects, changed, _, _) = prepared
        if self._draws:
            numbers += (seed(),)
        self._scalars.pack(*numbers)
        words, outputs = frame.native.words, []
        for word, shape, strides, dtype in frame.tensors:
            outputs.append(tensor := _empty_strided_cpu(shape, strides, dtype))
            words[word] = tensor.data_ptr()
        failure = frame.native.enter()
        if failure is not None and not isinstance(self._failure(failure), SkippedUpdateError):
            raise failure
        if changed:  # so that autograd refuses a backward pass that needed the old values
            torch._C._increment_version(changed)
        if self._numbers.count:
            for position, number in zip(frame.numbers, self._numbers.unpack(), strict=True):
                outputs.insert(position, number)
        leaves = (*objects, *reversed(outputs))
        for effect in self._effects:
            effect(leaves)
        if failure is not None:
            raise failure
        return self._result(leaves)

    def profile(self, prepared: Any, seed: Callable[[], int]) -> list[KernelTime]:
        """The time of each kernel, in a call that writes to copies and has no effects."""
        frame, numbers = prepared[0], prepared[1][4]
        self._scalars.pack(*numbers, *[seed()] * self._draws)
        native = frame.native
        addresses = native.words[native.first_argument : native.first_result]
        pairs = zip(self.program.arguments, addresses, strict=True)
        arrays = [_array_at(address, var.tensor_type, native.sizes) for var, address in pairs]
        return self.program.profile(self._memory, *arrays)


def _array_at(address: int, type_: TensorType, sizes: Mapping[Atom, Dim]) -> Array:
    shape = tuple(int(substitute(size, sizes)) for size in type_.shape)
    block = (ctypes.c_byte * int(substitute(type_.nbytes, sizes))).from_address(address)
    return np.ndarray(shape, numpy_dtype(type_.dtype), memoryview(block))


class _Words:
    """Numbers that cross to or from native code, each in a word of its own."""

    def __init__(self, dtypes: Sequence[str]) -> None:
        layout = struct.Struct("=" + "".join(_FORMATS[dtype] for dtype in dtypes))
        self.count, self._buffer = len(dtypes), np.zeros(len(dtypes), np.int64)
        self.addresses = [self._buffer.ctypes.data + 8 * n for n in range(self.count)]
        self.pack = partial(layout.pack_into, self._buffer.data, 0)
        self.unpack = partial(layout.unpack_from, self._buffer.data)


class _Call:
    """A native call at one set of sizes. Its ports are those written, fixed and passed."""

    def __init__(
        self, native: Frame, ports: Sequence[Sequence[Any]], outputs: Sequence[Any]
    ) -> None:
        self.native, sizes = native, native.sizes
        self._lengths = [[int(substitute(t.nbytes, sizes)) for t in group] for group in ports]
        starts = list(accumulate(map(len, ports), initial=native.first_argument))
        self._spans = [slice(*pair) for pair in pairwise(starts)]
        self._addresses: list[Any] = [None, None, None]
        self._starts: list[int] = []
        self._ends: list[int] = []
        self.numbers = [n for n, (_, order) in enumerate(outputs) if order is None]
        self.tensors = []
        for word, (type_, order) in enumerate(outputs, native.first_result):
            if order is not None:
                lying = [int(substitute(size, sizes)) for size in type_.shape]
                shape = tuple(lying[order.index(axis)] for axis in range(len(order)))
                strides = strides_in_order(tuple(max(size, 1) for size in shape), order)
                self.tensors.append((word, shape, strides, getattr(torch, type_.dtype)))

    def attach(self, scalars: _Words, numbers: _Words) -> None:
        words, start = self.native.words, self._spans[-1].stop
        words[start : start + scalars.count] = [*scalars.addresses]
        for position, address in zip(self.numbers, numbers.addresses, strict=True):
            words[self.native.first_result + position] = address

    def point_at(self, written: Any, fixed: Any, passed: Any) -> bool:
        """Take these addresses, unless something that is written overlaps anything else."""
        words, known = self.native.words, self._addresses
        if written != known[0] or fixed != known[1]:
            known[:] = None, None, None
            spans = sorted((a, a + n) for a, n in zip(written, self._lengths[0], strict=True) if n)
            self._starts, self._ends = [a for a, _ in spans], [b for _, b in spans]
            if any(a[1] > b[0] for a, b in pairwise(spans)) or self._overlap(fixed, 1):
                return False
            words[self._spans[0]], words[self._spans[1]] = known[:2] = written, fixed
        if passed != known[2]:
            if self._overlap(passed, 2):
                return False
            words[self._spans[2]] = known[2] = passed
        return True

    def _overlap(self, addresses: Any, group: int) -> bool:
        starts, ends = self._starts, self._ends
        for address, length in zip(addresses, self._lengths[group]):  # noqa: B905
            after = bisect_right(ends, address)
            if after < len(starts) and starts[after] < address + length:
                return True
        return False
