"""Running a module's loop function one element at a time. It is a reference, and very slow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.ir import Array, Dim
from gradsmith.ir.dims import Atom, Extremum, Quotient
from gradsmith.ir.dims.polynomial import terms_of
from gradsmith.ir.dtypes import is_float, is_integer, numpy_dtype, truncated
from gradsmith.loops.guards import Guard
from gradsmith.loops.nests import nest
from gradsmith.loops.scalars import Apply, Buffer, Computed, Const, IndexValue, Load, Local, Scalar
from gradsmith.loops.statements import Assign, Body, For, If, Let, Store
from gradsmith.loops.tensor_function import TensorFunction

_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "min": np.minimum, "max": np.maximum, "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "ne": np.not_equal, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "not": np.invert, "shl": np.left_shift, "sar": np.right_shift, "sqrt": np.sqrt,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "exp": np.exp, "expm1": np.expm1,
    "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "erf": math.erf, "sin": np.sin,
    "cos": np.cos, "pow": np.power, "fmod": np.fmod, "round_float16": np.float16,
    "round_bfloat16": lambda x: numpy_dtype("bfloat16").type(x),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "shr": lambda a, b: a.view(f"u{a.itemsize}") >> b.view(f"u{b.itemsize}"),
    "fma": lambda a, b, c: float(a) * float(b) + float(c),
    "select": lambda condition, a, b: a if condition else b,
    "nonnegative": lambda x: x >= 0,
}  # fmt: skip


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
        if node.op != "cast":
            return _FUNCTIONS[node.op](*args)
        if is_float(node.args[0].dtype) and is_integer(node.dtype):
            return truncated(np.asarray(args[0]), node.dtype)
        return args[0]
