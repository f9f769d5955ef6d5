"""Counts at run time. A small kernel stores each, and the entry passes it to those that use it."""

from functools import lru_cache
from typing import Any

from gradsmith.ir.dims import Atom, Bounded, Counter, Poly, variables_of
from gradsmith.ir.dims.polynomial import CACHE_SIZE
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
    found: set[Bounded] = set()
    pending = [part]
    for each in pending:
        if isinstance(each, (Scalar, Poly)):
            found |= _counts(each.variables)
        elif isinstance(each, tuple):
            pending += each
        elif isinstance(each, Atom):
            pending.append(each.dim)
        elif isinstance(each, KernelSpec):
            pending += vars(each).values()
    return tuple(sorted(found, key=lambda count: count.key))


@lru_cache(CACHE_SIZE)
def _counts(variables: frozenset[Atom]) -> frozenset[Bounded]:
    inner = (_counts(variables_of(x.extent)) for x in variables if isinstance(x, Counter))
    return frozenset(x for x in variables if isinstance(x, Bounded)).union(*inner)
