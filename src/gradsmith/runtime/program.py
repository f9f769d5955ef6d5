"""A compiled graph, called from Python in one native call."""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradsmith.codegen.abi import COLLECTIVE_SLOTS, host_table
from gradsmith.codegen.objects import emit_assembly
from gradsmith.driver.binary import Binary, build
from gradsmith.driver.pipeline import CompileOptions, lower, module_text, run_passes
from gradsmith.driver.plan_search import PlanSearch
from gradsmith.errors import (
    Error,
    InvalidTypeError,
    OutOfMemoryError,
    ShapeError,
    SkippedUpdateError,
    UnsupportedError,
)
from gradsmith.hosts import system
from gradsmith.ir import Array, Function, Shape, TensorType, Type, Var
from gradsmith.ir.counts import counts_in
from gradsmith.ir.dims import Atom, Dim, substitute
from gradsmith.ir.dtypes import itemsize, numpy_dtype
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.ir.unify import Match, solve_dims
from gradsmith.loops.printer import to_text
from gradsmith.lower.sizes import SizeHints
from gradsmith.passes.counts import pad_results
from gradsmith.runtime.arrays import Result, address_of, as_argument
from gradsmith.runtime.loader import load
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.platform.locks import Lock
from gradsmith.runtime.platform.resources import available_bytes
from gradsmith.runtime.probes import dots_are_right
from gradsmith.runtime.threads.pool import current_pool
from gradsmith.runtime.timings import KernelTime, Mark, kernel_times
from gradsmith.target import Target, host_target, runs_here

_STAGED_BYTES = 8192  # up to here, copying an array costs less than asking for its address
_KEPT_FRAMES = 8
_SMALL_ARENA = 64 << 20  # bytes that are taken without asking how many are available
_ROOM_BITS = 3  # that are kept of that answer, which leaves some slack and lets plans be cached
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)
_SIZE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class _Loaded:
    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        self.library = load(binary.code, ("entry", "scratch_size"))
        self.entry = _ENTRY(self.library["entry"])
        self.scratch_size = _SIZE(self.library["scratch_size"])


def _has_bad_dots(target: Target) -> bool:
    return target.dots_bfloat16 and runs_here(target) and not dots_are_right(target)


def as_arguments(params: Sequence[Var], args: Sequence[Any]) -> list[Array]:
    if len(args) != len(params):
        names = ", ".join(param.name_hint for param in params)
        raise InvalidTypeError(f"expected {len(params)} arguments ({names}), but got {len(args)}")
    pairs = zip(args, params, strict=True)
    return [as_argument(value, var.tensor_type, var.name_hint) for value, var in pairs]


def sizes_of(params: Sequence[Var], shapes: Sequence[Shape]) -> dict[Atom, Dim]:
    pairs = zip(params, shapes, strict=True)
    return solve_dims([Match(var.name_hint, var.shape, tuple(shape)) for var, shape in pairs])


class Program:
    """`routine` as native code, compiled on first use. Its state lies in a `Memory`.

    `exchanges` are the host table's entries for collectives, which only a sharded routine needs.
    """

    def __init__(
        self, routine: Routine, options: CompileOptions | None = None, exchanges: Sequence[int] = ()
    ) -> None:
        self.given, self.options = routine, options or CompileOptions(host_target())
        # A rank's part has parameters of its own.
        self.routine = run_passes(routine, self.options, "shard") if self.options.shard else routine
        self._frame_type = Frame
        if counts_in(self.routine.graph.result.type):
            self.routine, self._frame_type = pad_results(self.routine), _TrimmingFrame
        self.arguments, self.exchanges = self.routine.arguments, exchanges
        self._search = PlanSearch(self.routine, self.options)
        self._hints: SizeHints | None = None  # from the first call
        self._dropped = self.options.dropped  # more, where the last frame was short of memory
        self._loaded: dict[CompileOptions, _Loaded] = {}
        self._compiling = Lock()
        self._frames: dict[Any, Frame] = {}
        self._last: Frame | None = None

    def __call__(self, memory: Memory, *args: Any) -> Any:
        with memory.lock:
            frame = self._last
            if frame is not None and frame.memory is memory and frame.accept(args):
                return frame.run()
            return self.prepare(memory, args).run()

    def prepare(self, memory: Memory, args: Sequence[Any]) -> Frame:
        """All of a call that can fail in Python. Hold `memory.lock` until it has `run`."""
        arrays = as_arguments(self.arguments, args)
        shapes = [array.shape for array in arrays]
        key = (memory, *shapes)
        frame = self._frames.pop(key, None)
        if frame is None or not frame.accept(arrays):
            frame = self.frame(memory, shapes)
            while not frame.accept(arrays):  # the threads were changed just now
                frame = self.frame(memory, shapes)
        self._frames[key] = self._last = frame
        for stale in list(self._frames)[:-_KEPT_FRAMES]:
            self._frames.pop(stale, None)
        return frame

    def frame(self, memory: Memory, shapes: Sequence[tuple[int, ...]]) -> Frame:
        """A new frame for arguments of `shapes`."""
        if self._hints is None:
            self._hints = SizeHints.of(self.sizes(shapes))
        self._dropped = self.options.dropped
        # Ranks must agree on a plan, and each would find another amount of memory.
        if self.options.memory_limit is None and self.options.shard is None:
            self._recompute_if_short(memory, shapes)
        self._last = self._frame_type(self, self._load(shapes), memory, shapes)
        return self._last

    def _recompute_if_short(self, memory: Memory, shapes: Sequence[Shape]) -> None:
        """Recomputing changes at most the order of sums, which beats failing for lack of memory."""
        needed, held = self.scratch_bytes(*shapes), memory.scratch.nbytes
        if needed <= max(held, _SMALL_ARENA):
            return
        # Mapped weights count as available, and so does state that no call has touched yet.
        mapped = sum(int(x.type.nbytes) for x in memory.layout.slots.values() if x.mapped)
        room = max(available_bytes() - mapped + (held or -memory.state.nbytes), held)
        if needed > room:
            unit = 1 << max(room.bit_length() - _ROOM_BITS, 0)
            sizes, workers = self.sizes(shapes), current_pool().workers
            with self._compiling:
                self._dropped = self._search.dropped_within(sizes, workers, room // unit * unit)

    def _options_for(self, sizes: Mapping[Atom, Dim], workers: int) -> CompileOptions:
        if self.options.memory_limit is not None:  # what is recomputed must not hang on a hint
            return self._search.fitting(sizes, workers)
        hints = SizeHints.of(sizes) if self._hints is None else self._hints
        return replace(self.options, hints=hints, dropped=self._dropped)

    def _load(self, shapes: Sequence[Shape], profiled: bool = False) -> _Loaded:
        with self._compiling:
            key = self._options_for(self.sizes(shapes), current_pool().workers)
            key = replace(key, profiled=profiled)
            if key.precision == "bfloat16" and _has_bad_dots(key.target):
                key = replace(key, target=replace(key.target, dots_bfloat16=False))
            if key not in self._loaded:
                if not runs_here(key.target):
                    triple, cpu = key.target.triple, key.target.cpu
                    raise UnsupportedError(
                        f"this machine cannot run code for {triple} ({cpu})",
                        hint="use the target native here, and export_library for other machines",
                    )
                binary = build(self.routine, key)
                if not self.exchanges and any(k.name in COLLECTIVE_SLOTS for k in binary.kernels):
                    raise UnsupportedError("collectives run only in a trainer's parallel_config")
                self._loaded[key] = _Loaded(binary)
                system.trim_heap()  # the arena is mapped apart, so it cannot reuse what LLVM freed
            return self._loaded[key]

    def sizes(self, shapes: Sequence[Shape]) -> dict[Atom, Dim]:
        """The value of each dimension for arguments of `shapes`."""
        return sizes_of(self.arguments, shapes)

    def scratch_bytes(self, *shapes: Shape) -> int:
        """The size of the arena for arguments of `shapes`."""
        sizes = self.sizes(shapes)
        words = np.array([current_pool().workers, *map(sizes.get, self.routine.symbols)], np.int64)
        return int(self._load(shapes).scratch_size(words.ctypes.data))

    def profile(self, memory: Memory, *args: Any) -> list[KernelTime]:
        """The time of each kernel, in a call that changes nothing."""
        arrays, marks = as_arguments(self.arguments, args), list[Mark]()
        loaded = self._load([array.shape for array in arrays], profiled=True)

        def note(_: int) -> None:
            marks.append(Mark(time.perf_counter(), first_word.value))

        mark = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(note)
        with memory.lock:
            frame = Frame(self, loaded, memory.rehearsal(), [a.shape for a in arrays], mark)
            first_word = ctypes.c_int64.from_buffer(frame.memory.scratch.data)
            for _ in range(2):  # the first call faults the pages in
                marks.clear()
                frame.memory.state[:] = memory.state
                pairs = zip(self.arguments, arrays, strict=True)
                frame.accept([a.copy() if x in self.routine.reads else a for x, a in pairs])
                with suppress(SkippedUpdateError):  # every kernel has run, and on a copy
                    frame.run()
        return kernel_times(loaded.binary.kernels, marks, frame.sizes, frame.pool.workers)

    def dumps(self) -> dict[str, str]:
        """The graph after each pass, then the loop IR, the LLVM IR and the assembly.

        Under a limit on memory the code depends on the sizes, and these are the last call's.
        """
        options, last = self.options, self._last
        if last is not None or not self.routine.symbols:
            workers = (last.pool if last else current_pool()).workers
            with self._compiling:
                options = self._options_for(last.sizes if last else {}, workers)
        texts: dict[str, str] = {}

        def observe(name: str, routine: Routine) -> None:
            shown = (*routine.values.args, *routine.checks)
            texts[name] = Function(routine.graph.params, shown).script()

        observe("input", self.given)
        lowered = lower(self.given, options, observe)
        llvm = str(module_text(lowered, options.target))
        assembly = emit_assembly(llvm, options.target)
        return texts | {"loops": to_text(lowered.entry), "llvm": llvm, "assembly": assembly}


class Frame:
    """Everything about a call that depends only on the arguments' shapes, worked out once."""

    def __init__(
        self,
        program: Program,
        loaded: _Loaded,
        memory: Memory,
        shapes: Sequence[tuple[int, ...]],
        mark: Any = None,
    ) -> None:
        routine = program.routine
        self.memory, self.loaded, self.pool = memory, loaded, current_pool()
        self.sizes = sizes = program.sizes(shapes)
        for requirement in loaded.binary.requirements:
            if substitute(requirement.margin, sizes) < 0:
                values = [substitute(value, sizes) for value in requirement.values]
                raise ShapeError(requirement.explain(values))
        results = list(tensor_types(routine.graph.result.type))
        self.first_argument = first = 1 + len(routine.symbols)
        self.first_result = first + len(shapes)
        self.words = words = (ctypes.c_int64 * (self.first_result + len(results)))()
        words[:first] = [self.pool.workers, *(int(sizes[symbol]) for symbol in routine.symbols)]
        memory.reserve(loaded.scratch_size(words))
        self.scratch = weakref.ref(memory.scratch)

        def port(word: int, shape: tuple[int, ...], dtype: str, kind: type) -> tuple[Any, ...]:
            staged: Array | None = None
            if math.prod(shape) * itemsize(dtype) <= _STAGED_BYTES:
                staged = np.empty(shape, numpy_dtype(dtype)).view(kind)
                words[word] = staged.ctypes.data
            return word, shape, numpy_dtype(dtype), staged

        given = enumerate(zip(shapes, program.arguments, strict=True), first)
        self.inputs = [port(word, shape, var.dtype, np.ndarray) for word, (shape, var) in given]
        self.outputs = [
            port(word, tuple(int(substitute(d, sizes)) for d in type_.shape), type_.dtype, Result)
            for word, type_ in enumerate(results, self.first_result)
        ]
        self.result_type = routine.graph.result.type
        self.is_single = isinstance(self.result_type, TensorType)
        self.only_output = self.outputs[0][3] if self.is_single else None
        slots = self.pool.slots | dict(zip(COLLECTIVE_SLOTS, program.exchanges, strict=False))
        self.host = host_table(mark=ctypes.cast(mark, ctypes.c_void_p).value, **slots)
        blocks = (memory.state, memory.frozen, memory.scratch)
        pointers = [
            *(b.ctypes.data for b in blocks),
            ctypes.addressof(words),
            ctypes.addressof(self.host),
        ]
        self.call: Callable[[], int] = partial(loaded.entry, *map(ctypes.c_void_p, pointers))
        self.held: Sequence[Any] = ()

    def is_stale(self) -> bool:
        """Whether the threads or the arena have been replaced since the frame was made."""
        return self.pool.retired or self.scratch() is not self.memory.scratch

    def enter(self) -> Error | None:
        """Run on the addresses that the caller has put in `words`, and give any failure."""
        status = self.call()
        return self.loaded.binary.error(status, self.memory.scratch) if status else None

    def accept(self, args: Sequence[Any]) -> bool:
        """Take `args` for the next run, if they are clean arrays of this frame's shapes."""
        if len(args) != len(self.inputs) or self.is_stale():
            return False
        for value, (word, shape, dtype, staged) in zip(args, self.inputs):  # noqa: B905
            if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != dtype:
                return False
            if staged is not None:
                staged[...] = value
            elif value.flags.c_contiguous and value.flags.aligned:
                self.words[word] = address_of(value)
                self.held = args
            else:
                return False
        return True

    def run(self) -> Any:
        results = None
        if self.only_output is None:
            results = [self._output(*port) for port in self.outputs]
        status = self.call()
        self.held = ()
        if status:
            raise self.loaded.binary.error(status, self.memory.scratch)
        if results is None:
            return self.only_output.copy()  # type: ignore[union-attr]
        if self.is_single:
            return results[0]
        pairs = zip(results, self.outputs, strict=True)
        return _nested(self.result_type, (r if port[3] is None else r.copy() for r, port in pairs))

    def _output(self, word: int, shape: tuple[int, ...], dtype: Any, staged: Any) -> Any:
        if staged is not None:
            return staged
        try:
            result = Result(shape, dtype)
        except (MemoryError, ValueError):
            nbytes = math.prod(shape) * dtype.itemsize
            raise OutOfMemoryError(f"a result of shape {shape} needs {nbytes:,} bytes") from None
        self.words[word] = address_of(result)
        return result


class _TrimmingFrame(Frame):
    """For a routine that has been through `pad_results`."""

    def run(self) -> Any:
        results, sizes = super().run()
        return _trimmed(results, iter(sizes))


def _trimmed(result: Any, sizes: Iterator[int]) -> Any:
    if isinstance(result, tuple):
        return tuple(_trimmed(each, sizes) for each in result)
    shape = tuple(next(sizes) for _ in result.shape)
    return result if shape == result.shape else result[tuple(map(slice, shape))].copy()


def _nested(type_: Type, leaves: Iterator[Array]) -> Any:
    if isinstance(type_, TensorType):
        return next(leaves)
    return tuple(_nested(field, leaves) for field in type_.fields)
