"""A step that is spread over ranks. Its entries are still read and written whole."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from gradsmith.distributed.config import ParallelConfig, as_mesh
from gradsmith.distributed.mpi import digest, is_alone, join
from gradsmith.distributed.program import MeshProgram
from gradsmith.distributed.sharding.exchanges import SMALL
from gradsmith.distributed.sharding.placement import Group, Split
from gradsmith.distributed.sharding.program import Splits, batch_of, groups_of
from gradsmith.distributed.sharding.weights import split_weights
from gradsmith.driver.pipeline import CompileOptions, run_passes
from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.ir import Array, TensorType
from gradsmith.ir.dims import symbols_of
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.ir.routine import Role, Routine, StateLayout, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.runtime.arrays import Result
from gradsmith.runtime.program import Program, as_arguments, sizes_of
from gradsmith.training.engine.engine import Engine
from gradsmith.training.step.mapped import with_mapped
from gradsmith.training.step.routines import PARAMETERS, Step

_Value = TypeVar("_Value")


def choose_mesh(given: object, loss: object) -> ParallelConfig | None:
    """The trainer's mesh or the loss's, which must not conflict."""
    own, theirs = as_mesh(given), as_mesh(getattr(loss, "parallel_config", None))
    if own and theirs and own != theirs:
        raise InvalidValueError(f"the trainer has {own}, but its loss has {theirs}")
    return own or theirs


def make_engine(step: Step, options: CompileOptions, mesh: ParallelConfig | None) -> Engine:
    if mesh is None or is_alone(mesh):
        return Engine(step, options)
    return MeshEngine(with_mapped(step), options, mesh)  # each rank copies its own part


class MeshEngine(Engine):
    """One rank's engine. All ranks must call its methods together, except `scalar` and `fill`."""

    config: ParallelConfig

    def __init__(self, step: Step, options: CompileOptions, config: ParallelConfig) -> None:
        self.config, self.ranks, self.step = config, join(config), step
        self.world, self.rank = self.ranks.world, self.ranks.world.rank
        with self.failing_together():
            self._batch = batch_of(step.train.arguments) if config.data_parallel > 1 else None
            target = self.world.common_target(options.target)
            super().__init__(step, replace(options, target=target))
            described = [(entry.name, entry.type, entry.role) for entry in step.entries]
            self.world.vote(f"create the trainer {digest(described):08x}")
            settings = self.having([Role.HYPERPARAMETER, Role.RANDOM])
            self.write({entry.name: self.scalar(entry.name) for entry in settings})

    def _plan(self, entries: Sequence[StateVar], forward: Routine) -> StateLayout:
        whole = super()._plan(entries, forward)
        model, data = groups_of(self.config, self.rank)
        options = CompileOptions(self.options.target, splits_classes=model.ranks > 1)
        graph, reads, *_ = run_passes(self.step.train._replace(writes={}), options, "patterns")
        params = {entry.name: entry.aliases for entry in self.having(PARAMETERS)}
        weights = {var: params[name] for var, name in reads.items() if name in params}
        chosen = split_weights(graph.result, weights, self.config.shard, model)
        by_name = {var.name_hint: split for var, split in chosen.items()}
        self.splits: dict[str, Splits] = {}
        slots = []
        for entry in entries:
            first, second = by_name.get(entry.like or entry.name), None
            shape = model.local_shape(entry.type.shape, first)
            if entry.like and data.ranks > 1 and int(TensorType(shape).size) >= SMALL:
                # The outermost axis in memory, so that each rank's part is one stretch of it.
                axes = (
                    a for a in whole.slots[entry.name].order or () if int(shape[a]) >= data.ranks
                )
                second = next((Split(axis, shape[axis]) for axis in axes), None)
            self.splits[entry.name] = Splits(first, second)
            type_ = TensorType(data.local_shape(shape, second), entry.type.dtype)
            slots.append(entry._replace(type=type_))
        return plan_state(slots, forward)

    def program(self, routine: Routine, **options: Any) -> Program:
        step = self.step
        known = {"train": step.train, "predict": step.predict, "finish a step": step.flush}
        purpose = next((name for name, each in known.items() if each is routine), "evaluate")
        splits_classes = routine is step.train and self.config.model_parallel > 1
        chosen = replace(self.options, splits_classes=splits_classes, **options)
        routine = routine._replace(layout=self.layout)
        return MeshProgram(purpose, routine, chosen, self.config, self.ranks, self.splits)

    def train_returning(self, names: tuple[str, ...]) -> Program:
        raise UnsupportedError(
            "on ranks, update returns only its loss", hint="leave out returns, and call predict"
        )

    def failing_together(self) -> AbstractContextManager[None]:
        return self.world.failing_together()

    def from_every_rank(self, purpose: str, value: _Value) -> list[_Value]:
        if isinstance(value, int):  # it fits in the vote itself
            return [cast(_Value, first) for first, _ in self.world.vote(purpose, value)]
        self.world.vote(purpose)
        return self.world.gather_objects(value)

    def own_rows(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._batch is None:
            return arguments
        params = self.step.train.arguments
        arrays = as_arguments(params, arguments)
        rows = int(sizes_of(params, [array.shape for array in arrays])[self._batch])
        _, data = groups_of(self.config, self.rank)
        parts = []
        for param, array in zip(params, arrays, strict=True):
            axes = (a for a, size in enumerate(param.shape) if self._batch in symbols_of([size]))
            split = next((Split(axis, rows) for axis in axes if rows), None)
            parts.append(_part(array, data, split))
        return parts

    def _part_of(self, name: str, whole: Array, rank: int) -> Array:
        """A view of what `rank` keeps of an entry."""
        for group, split in zip(groups_of(self.config, rank), self.splits[name], strict=True):
            whole = _part(whole, group, split)
        return whole

    def read(self, name: str) -> Array:
        if self.splits[name] == Splits():
            return super().read(name)
        type_, (model, data) = self.entries[name].type, self.splits[name]
        with self.lock, self.failing_together():
            whole = np.empty(tuple(map(int, type_.shape)), numpy_dtype(type_.dtype))
            self.world.vote(f"read {name}")
            for rank in range(self.config.ranks):
                row, column = divmod(rank, self.config.model_parallel)
                if (data or not row) and (model or not column):
                    place = self._part_of(name, whole, rank)
                    part = super().read(name) if rank == self.rank else place.copy(order="C")
                    self.world.broadcast(np.asarray(part), rank)
                    place[...] = part
        return whole.view(Result)

    def write(self, values: Mapping[str, Any]) -> None:
        """Rank 0's values count, so that ranks which drew different weights still start as one."""
        with self.lock, self.failing_together():
            arrays = self._to_write(values)
            self.world.vote(f"set {', '.join(arrays)}")
            for name, array in arrays.items():
                whole = np.array(array, order="C")
                self.world.broadcast(whole, 0)
                self.memory.view(name)[...] = self._part_of(name, whole, self.rank)
            self.unset -= arrays.keys()


def _part(array: Array, group: Group, split: Split | None) -> Array:
    if split is None:
        return array
    start, length = group.span(array.shape[split.axis], split.units)
    return array[(slice(None),) * split.axis + (slice(start, start + length),)]
