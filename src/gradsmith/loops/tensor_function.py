"""Loop functions that a module can hold: loops from whole tensors to whole tensors.

Unlike the back end's own `LoopFunction`s they may come from text, so they run behind a `Guard`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gradsmith.ir import Poly, Requirement, TensorType, hooks
from gradsmith.ir.attrs import Attrs
from gradsmith.ir.dims import Counter, Symbol
from gradsmith.loops.printer import CanonicalPrinter
from gradsmith.loops.scalars import Buffer
from gradsmith.loops.statements import Body


class TensorBuffer(NamedTuple):
    """A buffer that holds a tensor in row-major order."""

    buffer: Buffer
    type: TensorType


class LoopStage(NamedTuple):
    """`body` for every value of the `parallel` counters, in any order. Its locals are its own."""

    parallel: tuple[Counter, ...]
    body: Body


class ValueCheck(NamedTuple):
    """What `buffer` holds in the end must pass `op`, the name of an op that checks."""

    op: str
    buffer: Buffer
    attrs: Attrs


@dataclass(frozen=True, eq=False, repr=False)
class TensorFunction:
    """Reads `inputs`, fills `allocated`, which start as zeros, and returns some of those.

    Two are equal if they differ only in names.
    """

    name: str
    inputs: tuple[TensorBuffer, ...]
    sizes: tuple[Symbol, ...]  # dimensions that are passed beside the inputs
    allocated: tuple[TensorBuffer, ...]
    size_checks: tuple[Requirement, ...]  # must hold before the function runs
    value_checks: tuple[ValueCheck, ...]
    stages: tuple[LoopStage, ...]
    result: Any  # a buffer, or nested tuples of them

    @cached_property
    def _form(self) -> str:
        printer = CanonicalPrinter()

        def plain(value: Any) -> Any:
            if isinstance(value, Poly):
                return printer.index(value)
            if isinstance(value, Buffer | Symbol):
                return printer.name(value)
            if isinstance(value, TensorType):
                return plain(value.shape), value.dtype
            if isinstance(value, Attrs):
                return plain(value.key)
            return tuple(map(plain, value)) if isinstance(value, tuple) else value

        # Dimensions are numbered where they stand alone, which is the same place under any names.
        alone = (dim for each in self.inputs for dim in each.type.shape if isinstance(dim, Poly))
        plain((*self.sizes, *(dim for dim in alone if len(dim.variables) == 1)))
        head = plain((self.inputs, self.sizes, self.allocated, self.size_checks, self.value_checks))
        stages = [
            printer.loop(parallel, str(plain(tuple(each.extent for each in parallel))), body)
            for parallel, body in self.stages
        ]
        return repr((head, stages, plain(self.result)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorFunction) and self._form == other._form

    def __hash__(self) -> int:
        return hash(self._form)

    def script(self) -> str:
        return hooks.script(self)

    def show(self) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return f"<loop function {self.name}>"
