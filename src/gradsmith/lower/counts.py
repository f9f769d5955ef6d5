"""Counts at run time. A small kernel stores each, and the entry passes it to those that use it."""

from collections.abc import Iterator
from typing import Any

from gradsmith.ir.dims import Atom, Bounded, Counter, Poly
from gradsmith.loops.scalars import Buffer, Scalar
from gradsmith.loops.statements import Store
from gradsmith.lower.kernel import Kernel, KernelContext, KernelSpec


class CountSpec(KernelSpec):
    """Nothing fuses with it, since even the bounds of its users' loops must wait for it."""

    output: Buffer
    value: Scalar

    def generate(self, context: KernelContext) -> Kernel:
        return Kernel("count", [Store(self.output, 0, self.value)])


def counts_used(part: Any) -> tuple[Bounded, ...]:
    """The counts that a nest or a kernel spec mentions, in a fixed order."""
    return tuple(sorted(set(_counts(part)), key=lambda count: count.key))


def _counts(part: Any) -> Iterator[Bounded]:
    if isinstance(part, KernelSpec | tuple):
        for each in vars(part).values() if isinstance(part, KernelSpec) else part:
            yield from _counts(each)
    elif isinstance(part, Atom):
        yield from _counts(part.dim)
    elif isinstance(part, Scalar | Poly):
        for atom in part.variables:
            if isinstance(atom, Bounded):
                yield atom
            elif isinstance(atom, Counter):
                yield from _counts(atom.extent)
