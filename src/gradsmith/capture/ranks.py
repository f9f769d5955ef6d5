"""A jitted step on data ranks. It is traced on the whole batch, and each rank runs its rows."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gradsmith.capture.binding import Bound
from gradsmith.capture.history import Caution, Key
from gradsmith.capture.ports import TensorPort
from gradsmith.capture.python.places import Place
from gradsmith.capture.routine import CapturedStep, routine_of
from gradsmith.capture.trace import StepTrace
from gradsmith.capture.variant import Variant, draw_seed, interface_of
from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.mpi import World, digest, join, raised_everywhere
from gradsmith.distributed.sharding.exchanges import collectives_of
from gradsmith.distributed.sharding.program import Splits, shard_routine
from gradsmith.driver.fingerprint import fingerprint
from gradsmith.driver.pipeline import CompileOptions, run_passes
from gradsmith.errors import Error, InvalidValueError, ShapeError, UnsupportedError
from gradsmith.frontends.torch.tensors import view_of
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.dims import Symbol, symbols_of
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program, sizes_of

_BATCH = Symbol("batch")
_OWNED = ("_parameters", "_buffers")
_MISFIT = -1

# The version at which each tensor was last known to be the same on all ranks.
_agreed: Any = WeakIdKeyDictionary()
_serials = count()


def _refuse(error: Error) -> NoReturn:
    raise raised_everywhere(error)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(view_of(tensor).tobytes())


def _is_unverified(tensor: torch.Tensor) -> bool:
    return bool(_agreed.get(tensor) != _version(tensor))


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def _is_weight(port: TensorPort) -> bool:
    holder = port.place.holder
    return isinstance(port.tensor, torch.nn.Parameter) or bool(holder and holder.key in _OWNED)


def _agree(world: World, tensors: Mapping[str, tuple[torch.Tensor, bool]]) -> bool:
    """Make sure that the ranks have equal `tensors`, and say whether any had to change.

    Those marked as weights start from rank 0's values, as in DistributedDataParallel.
    """
    own = [path for path, (tensor, _) in tensors.items() if _is_unverified(tensor)]
    world.vote("compare the step's tensors")
    suspects = set().union(*world.gather_objects(own)).intersection(tensors)
    sums = {path: (_checksum(tensors[path][0]), tensors[path][0] in _agreed) for path in suspects}
    every = world.gather_objects(sums)
    shared = sorted(suspects.intersection(*every))
    differing = [path for path in shared if len({each[path][0] for each in every}) > 1]
    for path in differing:
        if not tensors[path][1] or any(each[path][1] for each in every):
            _refuse(
                InvalidValueError(
                    f"{path} differs between the ranks",
                    hint="change it alike on all of them, and pass a rank's rows as an argument",
                )
            )
    for path in differing:
        array = view_of(tensors[path][0])
        world.broadcast(first := np.array(array, order="C"), 0)
        array[...] = first
    for path in suspects:
        _agreed[tensors[path][0]] = _version(tensors[path][0])
    return bool(differing)


class Mesh:
    """The ranks of one jitted function. All of them must call it together."""

    def __init__(self, config: ParallelConfig, options: CompileOptions) -> None:
        self.config, self.ranks = config, join(config)
        self.world = self.ranks.world
        self.options = replace(options, target=self.world.common_target(options.target))

    def failing_together(self) -> AbstractContextManager[None]:
        return self.world.failing_together()

    def variant(self, traced: Callable[..., StepTrace], form: Any, memory: Memory) -> Variant:
        """`traced(kind, seed=...)` runs the function in a trace that `kind` makes."""
        with torch.random.fork_rng(devices=()):
            seed = self.world.vote("compile a step", draw_seed())[0][0]
        kind = partial(_WholeBatchTrace, self.world, {})
        while True:  # a branch may have been decided on weights that were not yet rank 0's
            trace = traced(kind, seed=lambda: seed)
            step = routine_of(trace)
            ports = [port for group in step.ports[:2] for port in group]
            if not _agree(self.world, {p.place.path: (p.tensor, _is_weight(p)) for p in ports}):
                return _MeshVariant(self, trace, step, form, memory)

    def program(self, routine: Routine) -> Program:
        """This rank's part of `routine`, provided that all ranks exchange and write the same."""
        options, splits = self.options, dict.fromkeys(routine.layout.slots, Splits())

        def shard(rank: int, whole: Routine) -> Routine:
            keeps_logits = options.memory_limit is None
            return shard_routine(whole, splits, self.config, rank, keeps_logits, _BATCH)

        own = replace(options, shard=partial(shard, self.world.rank))
        routine = run_passes(routine, own, "gradients")
        program = Program(routine, own, self.ranks.host)
        first = shard(0, routine) if self.world.rank else program.routine
        shared = [*collectives_of([first.roots]), *first.checks, *first.writes.values()]
        key = fingerprint(Routine(Graph((), Tuple(shared))), options, list(first.writes)).key
        if len({each for each, _ in self.world.vote("compare steps", digest(key))}) > 1:
            _refuse(
                UnsupportedError(
                    "gs.jit cannot compile this step: it is not the same on all ranks",
                    hint="compute the same values on each, and test the rank outside the step",
                )
            )
        return program


class _WholeBatchTrace(StepTrace):
    """`gathered` keeps the rows of all ranks, so that another try needs no exchange."""

    def __init__(self, world: World, gathered: dict[Key, Any], *args: Any) -> None:
        super().__init__(*args)
        self._world, self._gathered = world, gathered
        self._dynamic = self._axes = dict(self._dynamic)

    def left_open(self) -> Caution:
        return super().left_open() & ~Caution.SIZES  # the rows must stay symbolic

    def _input(self, place: Place, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        named = self._axes.get(place.path, {})
        axis = next((axis for axis, name in named.items() if name == _BATCH.name), 0)
        if not tensor.ndim or named.get(axis, "") is None:
            return super()._input(place, key, tensor)
        if key not in self._gathered:
            try:
                with _disable_current_modes():
                    self._gathered[key] = self._gather(place.path, tensor, axis)
            except Error as error:
                self._gathered[key] = error
        if isinstance(found := self._gathered[key], Error):
            raise found
        self._axes[place.path] = {0: "size", **named, axis: _BATCH.name}
        whole = found[0]
        if (seen := super()._input(place, key, whole)) is whole:
            self.recording.refuse(
                f"ranks share out the rows of {place.path}, so the step must take any number",
                "give the ranks two rows or more in all, and do not change the argument in place",
            )
        return seen

    def _gather(self, path: str, own: torch.Tensor, axis: int) -> tuple[torch.Tensor, list[int]]:
        self._world.vote(f"compile a step for {path}")
        parts = self._world.gather_objects(own.detach().clone())
        others = [(x.dtype, *x.shape[:axis], *x.shape[axis + 1 :]) for x in parts]
        if len(set(others)) > 1:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in parts)
            _refuse(ShapeError(f"on the ranks, {path} is {shapes}", hint="only rows may differ"))
        rows = [x.shape[axis] for x in parts]
        if rows != (first := next(iter(self._gathered.values()), (None, rows))[1]):
            _refuse(
                ShapeError(
                    f"the ranks have {rows} rows of {path}, but {first} of the first argument",
                    hint=f"if all ranks pass all of it, use dynamic={{{path!r}: {{0: None}}}}",
                )
            )
        return torch.cat(parts, axis).requires_grad_(own.requires_grad), rows


class _MeshVariant(Variant):
    """It fits a call only if it does on every rank."""

    def __init__(
        self, mesh: Mesh, trace: StepTrace, step: CapturedStep, form: Any, memory: Memory
    ) -> None:
        written, fixed, passed = step.ports
        self._passed = [port.var for port in passed]
        if _BATCH not in symbols_of(size for var in self._passed for size in var.shape):
            raise UnsupportedError(
                "gs.jit cannot share out this step: no argument has rows",
                hint="pass each rank's part of the batch as a tensor",
            )
        interface = interface_of(trace, step, (*written, *fixed))
        super().__init__(interface, mesh.program(step.routine), form, memory)
        self._world, self._purpose = mesh.world, f"take step {next(_serials)}"
        self._held = [(port.place.path, _is_weight(port)) for port in (*written, *fixed)]
        self._whole = [_BATCH not in symbols_of(var.shape) for var in self._passed]
        self._names = [place.path for place in step.numbers]
        self._bounds = np.zeros(mesh.config.ranks + 1, np.int64)

    def bind(self, arguments: Any) -> Any:
        world, bound = self._world, self._guards(arguments)
        try:
            sizes = {} if type(bound) is str else sizes_of(self._passed, Bound(*bound).shapes)
        except ShapeError:
            bound = "the sizes of its arguments"
        if type(bound) is str:
            world.vote(self._purpose, _MISFIT)
            return bound
        bound, rows = Bound(*bound), int(sizes.pop(_BATCH))
        shapes, held = bound.shapes, bound.held
        alike = {f"the size {name}": size for name, size in sizes.items()}
        alike |= zip(self._names, bound.numbers, strict=True)
        inputs = zip(self._passed, bound.inputs, self._whole, strict=True)
        alike |= {var.name_hint: _checksum(x) for var, x, is_whole in inputs if is_whole}
        votes = world.vote(self._purpose, 2 * rows + any(map(_is_unverified, held)), digest(alike))
        if any(first == _MISFIT for first, _ in votes):
            return "another rank's objects"
        if len({second for _, second in votes}) > 1:
            self._refuse_unlike(alike)
        if any(first % 2 for first, _ in votes):
            pairs = zip(self._held, held, strict=True)
            _agree(world, {path: (tensor, is_weight) for (path, is_weight), tensor in pairs})
        self._bounds[:] = bounds = [*accumulate((first // 2 for first, _ in votes), initial=0)]
        found = self._placed(bound, (*shapes, (bounds[-1], bounds[world.rank], 0), (len(bounds),)))
        if any(misfit for misfit, _ in world.vote(self._purpose, type(found) is str)):
            return found if type(found) is str else "another rank's arguments"
        native = found[0].native
        native.words[native.first_result - 1] = self._bounds.ctypes.data
        return found

    def _refuse_unlike(self, own: Mapping[str, Any]) -> None:
        every = self._world.gather_objects(own)
        name = next(x for theirs in every for x in theirs if theirs[x] != every[0].get(x))
        _refuse(
            InvalidValueError(
                f"{name} differs between the ranks", hint="only their rows of the batch may differ"
            )
        )

    def _shapes(self, passed: Sequence[Any]) -> list[Any]:
        return [*super()._shapes(passed[:-2]), *passed[-2:]]

    def run(self, prepared: Any, seed: Callable[[], int]) -> Any:
        shared = self._world.vote(self._purpose, seed())[0][0] if self._draws else 0
        try:
            return super().run(prepared, lambda: shared)
        finally:
            for tensor in prepared[1].held:
                _agreed[tensor] = _version(tensor)

    def _failure(self, error: Error) -> Error:
        raised_everywhere(error)  # the checks are voted on, and every rank makes the whole update
        return error
