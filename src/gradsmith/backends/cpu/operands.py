"""Operands of the attention and cross-entropy kernels, as scalars over counters of their own."""

from typing import NamedTuple

from gradsmith.backends.cpu.gemm.kernel import split_address
from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ir.dims import Atom, Counter, substitute
from gradsmith.loops.scalars import Load, Rewriter, Scalar
from gradsmith.loops.statements import Pointer, Store
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor


class Operand(NamedTuple):
    """A tensor in a spec: `operand(*at)` is an element."""

    value: Scalar
    counters: tuple[Counter, ...]

    def __call__(self, *at: Dim) -> Scalar:
        return Rewriter(dict(zip(self.counters, at, strict=True)))(self.value)

    @property
    def shape(self) -> Shape:
        return tuple(counter.extent for counter in self.counters)

    def address(self, *at: Dim) -> Pointer:
        """Where an element of a stored operand is."""
        assert isinstance(self.value, Load)
        values: dict[Atom, Dim] = dict(zip(self.counters, at, strict=True))
        return Pointer(self.value.buffer, substitute(self.value.index, values))

    def store(self, value: Scalar, *at: Dim) -> Store:
        return Store(*self.address(*at), value)

    def last_offset(self, index: Dim) -> Dim:
        """How far `index` on the last axis lies from 0, in an operand made by `addressed`."""
        zeros = [0] * (len(self.counters) - 1)
        return self.address(*zeros, index).index - self.address(*zeros, 0).index

    @property
    def has_plain_rows(self) -> bool:
        """Whether the micro-kernel can read its rows in place."""
        *rows, last = self.counters
        return all(split_address(self.value, row, last) for row in rows)


def _counters(shape: Shape) -> tuple[Counter, ...]:
    return tuple(Counter(f"o{axis}", size) for axis, size in enumerate(shape))


def operand(stages: StageBuilder, node: Expr) -> Operand:
    counters = _counters(node.shape)
    at = tuple(0 if counter.extent == 1 else counter.dim for counter in counters)
    return Operand(stages.element(node, at), counters)


def stored(tensor: Tensor, shape: Shape) -> Operand:
    """Axes of size 1 keep their counters, because a vector can be stored only along one."""
    counters = _counters(shape)
    return Operand(tensor.place(tuple(counter.dim for counter in counters)), counters)


def addressed(stages: StageBuilder, node: Expr) -> Operand:
    """An operand whose rows the micro-kernel can read in place, copied if it has to be."""
    found = operand(stages, node)
    return found if found.has_plain_rows else stored(stages.dense(node), node.shape)
