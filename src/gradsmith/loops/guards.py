"""Making a loop function from text safe to run, whatever it says."""

from __future__ import annotations

from gradsmith.ir.dims import Dim
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.scalars import (
    Apply,
    Buffer,
    Computed,
    Load,
    Scalar,
    apply,
    guarded,
    index_value,
    number,
)
from gradsmith.loops.statements import Assign, Body, For, If, Let, Statement, Store
from gradsmith.loops.tensor_function import TensorFunction


class Guard:
    """Rewrites bodies so that a load out of bounds gives zero and such a store does nothing.

    Every access is tested on the very number that addresses it. A proof would not do: it is about
    exact integers, and an index from text may overflow.
    """

    def __init__(self, function: TensorFunction) -> None:
        self.sizes = {each.buffer: each.type.size for each in function.inputs + function.allocated}

    def body(self, body: Body) -> list[Statement]:
        return [self.statement(each) for each in body]

    def inside(self, buffer: Buffer, index: Dim) -> Scalar:
        offset = index_value(index)
        return (offset >= 0) & (offset < index_value(self.sizes[buffer]))

    def statement(self, statement: Statement) -> Statement:
        match statement:
            case For(counter, start, stop, body):
                return For(counter, start, stop, self.body(body))
            case If(condition, body, otherwise):
                return If(self.scalar(condition), self.body(body), self.body(otherwise))
            case Store(buffer, index, value):
                return If(self.inside(buffer, index), [Store(buffer, index, self.scalar(value))])
            case Assign(local, value):
                return Assign(local, self.scalar(value))
            case Let(name, index) if not isinstance(index, int):
                (computed,) = index.atoms
                assert isinstance(computed, Computed), computed
                return Let(name, Computed(apply("max", self.scalar(computed.value), 0)).dim)
        raise AssertionError(f"{statement} is not one of a script's statements")

    def scalar(self, node: Scalar) -> Scalar:
        if isinstance(node, Load):
            return guarded(self.inside(node.buffer, node.index), node, number(0, node.dtype))
        if not isinstance(node, Apply):
            return node
        args = tuple(map(self.scalar, node.args))
        if node.op in ("shl", "shr", "sar"):  # LLVM leaves a shift by the whole width undefined
            args = args[0], args[1] & (8 * itemsize(node.dtype) - 1)
        return Apply(node.op, node.dtype, args)
