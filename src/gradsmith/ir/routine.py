"""What the compiler compiles: a graph, and the state that it reads and writes."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from gradsmith.ir.dims import Symbol, symbols_of
from gradsmith.ir.graph import Graph, flatten, unflatten
from gradsmith.ir.nodes import Expr, Tuple, Var
from gradsmith.ir.types import TensorType


class Role(StrEnum):
    PARAMETER = "parameter"
    FROZEN = "frozen"
    STATE = "state"
    OPTIMIZER = "optimizer"
    ACCUMULATOR = "accumulator"
    HYPERPARAMETER = "hyperparameter"
    RANDOM = "random"
    UNGUARDED = "unguarded"  # a tensor of the user's, which may well be meant to hold an infinity


class StateVar(NamedTuple):
    """An array of fixed shape that outlives a call. It is laid out as the one named `like` is."""

    name: str
    type: TensorType
    role: Role = Role.STATE
    start: float = 0  # the value of every element at first; weights bring their own
    like: str | None = None
    aliases: tuple[str, ...] = ()
    views: tuple[Any, ...] = ()  # a StridedView for each weight that is read out of this one
    copy_of: str | None = None  # as in Weight, and so is the next
    is_mask: bool = False
    spared: tuple[str, ...] = ()  # the state that a parameter would have if it had a gradient
    unused: bool = False  # true of the count where the loss is no plain mean
    mapped: bool = False  # it is frozen and lies elsewhere, so its place holds its address
    offset: int | None = None  # in a layout: the bytes into its block, or None if it is passed in
    order: tuple[int, ...] | None = None  # and its axes, outermost first, if not row-major

    @property
    def frozen(self) -> bool:
        return self.role is Role.FROZEN

    @property
    def owner(self) -> str:
        """The elements of one owner are updated together, or not at all."""
        return self.name if self.role is Role.ACCUMULATOR else self.like or self.name


class StateLayout(NamedTuple):
    """Where the state lies, in a block that changes and one that is frozen."""

    slots: Mapping[str, StateVar] = {}
    state_bytes: int = 0
    frozen_bytes: int = 0

    @property
    def outside_bytes(self) -> int:
        """Of the slots that lie in neither block."""
        outside = (x for x in self.slots.values() if x.mapped or x.offset is None)
        return sum(int(x.type.nbytes) for x in outside)


class Routine(NamedTuple):
    """A graph whose parameters in `reads` are state, by name, and which `writes` some of it."""

    graph: Graph
    reads: Mapping[Var, str] = {}
    writes: Mapping[str, Expr] = {}
    layout: StateLayout = StateLayout()
    checks: tuple[Expr, ...] = ()  # no results: they must pass, in this order, before any write
    forward: tuple[Expr, ...] = ()  # where there are backward passes, the roots of the other work
    requirements: tuple[Any, ...] = ()  # on sizes, kept from ops that have been simplified away
    passes: int = 0  # how many of the driver's it has been through

    @property
    def arguments(self) -> tuple[Var, ...]:
        """The parameters whose addresses a call passes."""
        passed = {name for name, slot in self.layout.slots.items() if slot.offset is None}
        reads = self.reads
        return tuple(x for x in self.graph.params if x not in reads or reads[x] in passed)

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_of(dim for argument in self.arguments for dim in argument.shape)

    @property
    def values(self) -> Expr:
        """The results, flat, then the values written."""
        return Tuple([*flatten(self.graph.result), *self.writes.values()])

    @property
    def roots(self) -> Expr:
        """All that a pass must rewrite, in one tuple for `with_roots`."""
        return Tuple([*self.values.args, *self.checks, *self.forward])

    def with_roots(self, roots: Expr) -> Routine:
        rest = iter(roots.args)
        return self._replace(
            graph=Graph(self.graph.params, unflatten(self.graph.result.type, rest)),
            writes={name: next(rest) for name in self.writes},
            checks=tuple(next(rest) for _ in self.checks),
            forward=tuple(rest),
        )
