"""What a library is made from, in terms that need no trainer."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gradsmith.export import state_file
from gradsmith.ir import Dim, Requirement, TensorType, postorder
from gradsmith.ir.dims import Symbol
from gradsmith.ir.dims.bounds import upper_bound
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.lower.plan import Plan
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.ops.composite import expand
from gradsmith.runtime.memory import Memory

TAG_BYTES = 8


@dataclass(frozen=True)
class Model:
    """`train` and `loss` take inputs and targets, and `predict` the inputs."""

    train: Routine
    memory: Memory
    optimizer: str
    weights: Mapping[str, Sequence[str]]  # the slots that are weights, with their other names
    lr: str | None  # the float64 slot of the learning rate, if there is just one
    predict: Routine | None = None
    loss: Routine | None = None
    former: state_file.State | None = None  # another layout of its state file that it must load

    @cached_property
    def state(self) -> state_file.State:
        slots, view = self.memory.layout.slots, self.memory.view
        arrays = {name: view(name) for name, placed in slots.items() if not placed.frozen}
        return state_file.State(self.optimizer, frozen_digest(self.memory), arrays)

    @property
    def changing_weights(self) -> list[str]:
        return [name for name in self.weights if name in self.state.arrays]

    @property
    def tag_offset(self) -> int:
        return -(-self.memory.layout.state_bytes // TAG_BYTES) * TAG_BYTES

    @property
    def state_bytes(self) -> int:
        """The slots, then `tag` once a file has been loaded."""
        return self.tag_offset + TAG_BYTES

    @property
    def frozen_bytes(self) -> int:
        """`tag` on a line of its own, then the slots. Nothing if there are none."""
        nbytes = self.memory.layout.frozen_bytes
        return nbytes and ALIGNMENT + nbytes

    @property
    def file_bytes(self) -> int:
        arrays = self.state.arrays.values()
        return len(state_file.header(self.state)) + sum(array.nbytes for array in arrays)

    @cached_property
    def tag(self) -> bytes:
        """Marks memory as laid out for this very library."""
        places = [(name, p.offset, p.order) for name, p in self.memory.layout.slots.items()]
        text = state_file.header(self.state) + ascii(places).encode()
        return hashlib.sha256(text).digest()[:TAG_BYTES]

    @cached_property
    def frozen_block(self) -> bytes:
        slots = self.memory.frozen[: self.memory.layout.frozen_bytes]
        return self.tag.ljust(ALIGNMENT, b"\0") + slots.data


def frozen_digest(memory: Memory) -> str:
    slots = memory.layout.slots
    return state_file.digest((name, memory.view(name)) for name in slots if slots[name].frozen)


class Port(NamedTuple):
    """An array that the caller passes with its size."""

    name: str
    type: TensorType
    written: bool


@dataclass(frozen=True)
class PublicCall:
    """A function of the library that runs a graph, for a loss or else for arrays."""

    name: str
    routine: Routine
    plan: Plan
    gives_loss: bool

    @property
    def results(self) -> list[TensorType]:
        return list(tensor_types(self.routine.graph.result.type))

    @property
    def symbols(self) -> list[Symbol]:
        return self.routine.symbols

    @cached_property
    def ports(self) -> list[Port]:
        ports = [Port(var.name_hint, var.tensor_type, False) for var in self.routine.arguments]
        results = [] if self.gives_loss else self.results
        for number, type_ in enumerate(results):
            ports.append(Port(f"output_{number}" if len(results) > 1 else "output", type_, True))
        return ports

    @cached_property
    def margins(self) -> list[Dim]:
        """Dimensions suit the call if none of these is negative."""
        margins = [each.margin for each in self.plan.failures if isinstance(each, Requirement)]
        sizes = (size for port in self.ports for size in port.type.shape)
        return [*margins, *(size for size in dict.fromkeys(sizes) if not isinstance(size, int))]

    @cached_property
    def extents(self) -> list[Dim]:
        """What must fit an index, besides the scratch memory's size and the ports'.

        Kernels count through tensors that are never stored, too. Doubling leaves room for loops
        that round a size up to whole tiles.
        """
        nodes = postorder([expand(self.routine.values)])
        sizes = (upper_bound(x.type.size) for x in nodes if isinstance(x.type, TensorType))
        return [2 * size for size in dict.fromkeys([*(s.dim for s in self.symbols), *sizes])]
