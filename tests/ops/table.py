"""The op table's machinery. Add a `Case` to `CASES` in any cases_*.py here, and get every check.

    Case(op.take, ["f32[n, 3]", indices("i64[m]", "n")], {"axis": 0}, expect=lambda x, i: x[i])

An operand is a type, an `Operand`, None, or a list of those. Each symbol is bound to 1, to an odd
size and to one past a vector tail, so write "n + 2" where 1 is too small. `expect` gets floats as
float64 arrays, lists as lists, and the values of symbols in its keyword-only parameters.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

import gradsmith as gs
from gradsmith.ir import Expr, Poly, postorder
from gradsmith.ir.dims import substitute, symbols_of
from gradsmith.ir.dims.text import as_dim
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.ir.graph import flatten
from gradsmith.passes.autodiff.reverse import gradients

DTYPES = {
    "f32": "float32", "f64": "float64", "f16": "float16", "bf16": "bfloat16", "bool": "bool",
    "u8": "uint8", "i8": "int8", "i32": "int32", "i64": "int64",
}  # fmt: skip
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}

# Each round binds a row's symbols, in order, to these. 17 and 33 are one past a multiple of every
# vector width, and unequal sizes catch axes that are mixed up.
ROUNDS = {"one": (1, 1, 1, 1), "odd": (7, 5, 3, 9), "tail": (33, 17, 2, 4)}


@dataclass(frozen=True)
class Operand:
    """A type, and `draw(rng, shape, size)` for its values, where `size("n + 1")` is an int."""

    text: str
    draw: Callable[..., Any] | None = None

    @property
    def type(self):
        dtype, dims = re.fullmatch(r"(\w+)\[(.*)\]", self.text).groups()
        entries = [entry.strip() for entry in dims.split(",") if entry.strip()]
        return gs.TensorType([int(e) if e.isdigit() else e for e in entries], DTYPES[dtype])

    def sample(self, rng, sizes):
        dtype, shape = self.type.dtype, concrete(self.type.shape, sizes)
        if self.draw:
            values = self.draw(rng, shape, lambda dim: substitute(as_dim(dim), sizes))
        elif is_float(dtype):
            values = rng.standard_normal(shape)
        else:
            low, high = {"bool": (0, 2), "uint8": (0, 10)}.get(dtype, (-9, 10))
            values = rng.integers(low, high, shape)
        return np.asarray(values).astype(numpy_dtype(dtype))


def between(text, low, high):
    return Operand(text, lambda rng, shape, size: rng.uniform(low, high, shape))


def positive(text):
    return between(text, 0.5, 3) if is_float(Operand(text).type.dtype) else between(text, 1, 6)


def indices(text, bound, wrap=False):
    """Integers below the dimension `bound`; with `wrap`, negative ones too."""
    return Operand(
        text, lambda rng, shape, size: rng.integers(-size(bound) * wrap, size(bound), shape)
    )


def among(text, *choices):
    return Operand(text, lambda rng, shape, size: rng.choice(choices, shape))


def concrete(shape, sizes):
    return tuple(substitute(dim, sizes) for dim in shape)


def leaves(value):
    """The entries of nested lists and tuples, in order, without the Nones."""
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [] if value is None else [value]


def _refilled(layout, values):
    if isinstance(layout, list | tuple):
        return [_refilled(each, values) for each in layout]
    return None if layout is None else next(values)


@dataclass(eq=False)
class Case:
    op: Any
    operands: list
    attrs: dict = field(default_factory=dict)
    _: KW_ONLY
    expect: Callable[..., Any]
    # `call(*operands)` builds the result, where `op(*operands, **attrs)` cannot.
    call: Callable[..., Any] | None = None
    # What to take differences of, for an op whose gradient is by design not that of its value.
    surrogate: Callable[..., Any] | None = None
    # Positions among the flat operands to differentiate by. By default, all the floating ones.
    wrt: tuple | None = None
    # Relative to the largest expected value. By default, it follows the narrowest dtype.
    tolerance: float | None = None

    def __str__(self):
        attrs = [f"{name}={value}" for name, value in self.attrs.items()]
        return f"{self.op.name}({', '.join([spec.text for spec in self.specs] + attrs)})"

    @cached_property
    def specs(self):
        return [Operand(each) if isinstance(each, str) else each for each in leaves(self.operands)]

    @cached_property
    def inputs(self):
        return [gs.Var(f"x{position}", spec.type) for position, spec in enumerate(self.specs)]

    @cached_property
    def result(self) -> Expr:
        operands = _refilled(self.operands, iter(self.inputs))
        return self.call(*operands) if self.call else self.op(*operands, **self.attrs)

    @cached_property
    def symbols(self):
        dims = [dim for var in self.inputs for dim in var.shape]
        dims += [d for n in postorder([self.result]) if hasattr(n, "attrs") for d in n.attrs.dims()]
        return symbols_of(dims)

    @cached_property
    def rulers(self):
        """Extra parameters for the symbols that no operand has by itself."""
        bare = {dim for var in self.inputs for dim in var.shape if isinstance(dim, Poly)}
        missing = [name for name in self.symbols if name.dim not in bare]
        return [gs.Var(f"ruler_{name}", gs.TensorType((name.dim,), "bool")) for name in missing]

    @cached_property
    def wanted(self):
        """The positions of the operands whose gradients are checked."""
        if not any(is_float(y.dtype) for y in flatten(self.result)):
            return ()
        floats = tuple(i for i, var in enumerate(self.inputs) if is_float(var.dtype))
        return floats if self.wrt is None else self.wrt

    @cached_property
    def cotangents(self):
        floats = (y for y in flatten(self.result) if is_float(y.dtype))
        return [gs.Var(f"dy{i}", gs.TensorType(y.shape, y.dtype)) for i, y in enumerate(floats)]

    @cached_property
    def module(self):
        """`main` is the op, and `pullback` takes its results' gradients to its operands'."""
        params = self.inputs + self.rulers
        functions = {"main": gs.Function(params, self.result)}
        if self.wanted:
            floats = (y for y in flatten(self.result) if is_float(y.dtype))
            terms = [gs.op.sum(y * dy) for y, dy in zip(floats, self.cotangents, strict=True)]
            target = sum((term.astype(terms[0].dtype) for term in terms[1:]), terms[0])
            found = gradients(target, [self.inputs[position] for position in self.wanted])
            functions["pullback"] = gs.Function(params + self.cotangents, found, name="pullback")
        return gs.IRModule(functions)

    @cached_property
    def precision(self):
        dtypes = [value.dtype for value in self.inputs + flatten(self.result)]
        return self.tolerance or max(TOLERANCES.get(dtype, 0) for dtype in dtypes)

    def samples(self):
        """For each round: a generator, the symbols' values, and the arguments of `main`."""
        for seed, values in enumerate(ROUNDS.values()):
            rng, sizes = np.random.default_rng(seed), dict(zip(self.symbols, values, strict=False))
            args = [spec.sample(rng, sizes) for spec in self.specs]
            yield rng, sizes, args + [np.zeros(concrete(r.shape, sizes), bool) for r in self.rulers]

    def expected(self, args, sizes, function=None):
        """The flat results of `expect`, or of `function`, on the arguments of `main`."""
        function = function or self.expect
        wide = (arg.astype(np.float64) if is_float(arg.dtype.name) else arg for arg in args)
        named = {}
        if inspect.isfunction(function):
            keywords = inspect.getfullargspec(function).kwonlyargs
            named = {name.name: value for name, value in sizes.items() if name.name in keywords}
        with np.errstate(all="ignore"):
            return [
                np.asarray(y) for y in leaves(function(*_refilled(self.operands, wide), **named))
            ]
