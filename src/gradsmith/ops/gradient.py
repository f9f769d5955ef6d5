"""A gradient as a node of the graph. `passes.autodiff.expand` replaces it with a backward pass."""

from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Constant, Expr, Tuple, TupleType, const
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import GRAD, WATCH, flatten, unflatten
from gradsmith.ir.types import same_type
from gradsmith.ops.attributes import Int, Operands
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Primitive, Rules
from gradsmith.ops.primitives.markers import Identity


class Watch(Identity):
    """`x`, as a value of its own: a gradient by it leaves out the other uses of `x`."""

    tag: Int = 0


watch = Primitive(WATCH, Watch)


class VectorJacobianProduct(Rules):
    """For each of `wrt`, the gradient of the sum of all `outputs * seeds`, with `seeds` held fixed.

    It is zero where no differentiable path leads from that value to an output.
    """

    kind = Kind.OPAQUE
    outputs: Operands
    wrt: Operands
    seeds: Operands

    def infer(self) -> TupleType:
        for value in (*self.outputs, *self.wrt):
            if not is_float(value.dtype):
                raise InvalidTypeError(f"{value!r} is {value.type}, and only floats have gradients")
        if any(isinstance(value, Constant) for value in self.wrt):  # a script repeats its text
            raise InvalidValueError(
                "a constant is no value of its own, to take a gradient by",
                hint="use c = op.grad.watch(constant), both in the outputs and in wrt",
            )
        if len(self.seeds) != len(self.outputs):
            raise InvalidValueError(f"{len(self.outputs)} outputs have {len(self.seeds)} seeds")
        for output, seed in zip(self.outputs, self.seeds, strict=True):
            if not same_type(output.type, seed.type):
                error = ShapeError if output.dtype == seed.dtype else InvalidTypeError
                raise error(f"the output {output!r} is {output.type}, but its seed is {seed.type}")
        return TupleType(value.type for value in self.wrt)

    def reference(self, *operands: Any) -> Any:
        raise AssertionError("gradients are expanded before a graph is run")


vjp = Primitive(GRAD, VectorJacobianProduct)


def grad(outputs: Any, wrt: Any, seeds: Any = None) -> Expr:
    """The gradient of `outputs` by `wrt`, which is a tuple of gradients if `wrt` is a list.

    Each argument is one value or a list. `seeds` weigh the elements of `outputs`, whose gradients
    are summed. A scalar's seed may be left out, and is then 1.
    """
    values, by = flatten(_values("outputs", outputs)), _values("wrt", wrt)
    if seeds is None:
        seeds = [None] * len(values)
    elif not isinstance(seeds, list | tuple):
        seeds = flatten(seeds) if isinstance(seeds, Expr) else [seeds]
    if len(seeds) == len(values):
        seeds = list(map(_seed, values, seeds))
    return unflatten(by.type, iter(vjp(values, flatten(by), seeds)))


def _values(name: str, given: Any) -> Expr:
    if isinstance(given, list | tuple):
        return Tuple(_values(name, each) for each in given)
    if not isinstance(given, Expr):
        raise InvalidTypeError(f"grad: {name} takes values of the graph, not {given!r:.80}")
    return given


def _seed(output: Expr, seed: Any) -> Expr:
    if seed is None and output.ndim:
        raise InvalidTypeError(
            f"grad: only a scalar has a gradient without a seed, but {output!r} is {output.type}",
            hint="reduce it with sum or mean, or pass seeds of its shape",
        )
    return seed if isinstance(seed, Expr) else const(1 if seed is None else seed, output.dtype)
