"""Running a module's loop function one element at a time. It is a reference, and very slow."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.ir import Array, Dim
from gradsmith.ir.dims import Atom, Extremum, Quotient
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.dtypes import is_float, is_integer, numpy_dtype, truncated
from gradsmith.loops.guards import Guard
from gradsmith.loops.nests import nest
from gradsmith.loops.opcodes import OPCODES
from gradsmith.loops.scalars import Apply, Buffer, Computed, Const, IndexValue, Load, Local, Scalar
from gradsmith.loops.statements import Assign, Body, For, If, Let, Store
from gradsmith.loops.tensor_function import TensorFunction


def run(
    function: TensorFunction, inputs: Sequence[Array], sizes: Mapping[Atom, Dim]
) -> tuple[Array, ...]:
    """The buffers that `function` allocates, given its inputs and the values of its dimensions."""
    machine, guard = _Machine(sizes), Guard(function)
    allocated = tuple(
        np.zeros([machine.index(dim) for dim in type_.shape], numpy_dtype(type_.dtype))
        for _, type_ in function.allocated
    )
    tensors = zip(function.inputs + function.allocated, (*inputs, *allocated), strict=True)
    machine.memory.update((tensor.buffer, array.reshape(-1)) for tensor, array in tensors)
    with np.errstate(all="ignore"):
        for parallel, body in function.stages:
            machine.run(nest(parallel, guard.body(body)))
    return allocated


class _Machine:
    def __init__(self, sizes: Mapping[Atom, Dim]) -> None:
        self.indices = {name: int(size) for name, size in sizes.items()}
        self.memory: dict[Buffer, Array] = {}
        self.locals: dict[Local, Any] = {}

    def run(self, body: Body) -> None:
        for statement in body:
            match statement:
                case For(counter, start, stop, inner):
                    for index in range(self.index(start), self.index(stop)):
                        self.indices[counter] = index
                        self.run(inner)
                case If(condition, taken, otherwise):
                    self.run(taken if self.scalar(condition) else otherwise)
                case Store(buffer, offset, value):
                    self.memory[buffer][self.index(offset)] = self.scalar(value)
                case Assign(local, value):
                    self.locals[local] = self.scalar(value)
                case Let(name, offset):
                    self.indices[name] = self.index(offset)

    def index(self, index: Dim) -> int:
        exact = sum(count * math.prod(map(self.atom, atoms)) for atoms, count in terms_of(index))
        return (exact + 2**63) % 2**64 - 2**63

    def atom(self, atom: Atom) -> int:
        if isinstance(atom, Quotient):
            return self.index(atom.numerator) // max(self.index(atom.divisor), 1)
        if isinstance(atom, Extremum):
            return (min if atom.which == "min" else max)(self.index(atom.a), self.index(atom.b))
        return int(self.scalar(atom.value)) if isinstance(atom, Computed) else self.indices[atom]

    def scalar(self, node: Scalar) -> Any:
        value, dtype = self.compute(node), numpy_dtype(node.dtype)
        return value if type(value) is dtype.type else np.asarray(value).astype(dtype)[()]

    def compute(self, node: Scalar) -> Any:
        if isinstance(node, Const):
            return node.value
        if isinstance(node, IndexValue):
            return self.index(node.index)
        if isinstance(node, Load):
            return self.memory[node.buffer][self.index(node.index)]
        if isinstance(node, Local):
            return self.locals[node]
        assert isinstance(node, Apply), node
        if node.op == "guarded":
            return self.scalar(node.args[1] if self.scalar(node.args[0]) else node.args[2])
        args = [self.scalar(arg) for arg in node.args]
        if node.op == "bitcast":
            return args[0].view(node.dtype)
        if reference := OPCODES[node.op].reference:
            return reference(*args)
        assert node.op == "cast", node.op
        if is_float(node.args[0].dtype) and is_integer(node.dtype):
            return truncated(np.asarray(args[0]), node.dtype)
        return args[0]
