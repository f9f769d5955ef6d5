"""`call_tir`: a call of a loop function, such as `LegalizeOps` writes."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Array, Dim, Expr, Requirement, TensorType, Tuple, TupleType, Type, const
from gradsmith.ir.dims import Atom, substitute
from gradsmith.ir.types import substitute_type
from gradsmith.ir.unify import unify
from gradsmith.loops import interpreter
from gradsmith.loops.tensor_function import TensorFunction
from gradsmith.ops.attributes import Operands, Sizes
from gradsmith.ops.composite import composite
from gradsmith.ops.definition import Kind, find_op
from gradsmith.ops.primitive import Primitive, Rules
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.primitives.views import sizes_are_nonnegative


def _loop_function(value: Any, _: Any) -> TensorFunction:
    if not isinstance(value, TensorFunction):
        raise InvalidTypeError(f"expected a function made by @T.prim_func, not {value!r:.80}")
    return value


Loops = Annotated[TensorFunction, _loop_function]


def _bind_sizes(func: TensorFunction, args: Sequence[Type], given: Sizes) -> dict[Atom, Dim]:
    if (len(args), len(given)) != (len(func.inputs), len(func.sizes)):
        raise InvalidTypeError(
            f"{func.name} takes {len(func.inputs)} tensors and {len(func.sizes)} tir_vars, "
            f"but got {len(args)} and {len(given)}"
        )
    return unify(
        ["tir_vars", *(f"{func.name}'s argument {each.buffer}" for each in func.inputs)],
        [TensorType(each.dim for each in func.sizes), *(each.type for each in func.inputs)],
        [TensorType(given), *args],
    )


class RunLoops(Rules):
    """Every buffer that the loop function `func` allocates, after it has run on `inputs`."""

    kind = Kind.OPAQUE
    func: Loops
    inputs: Operands
    tir_vars: Sizes = ()

    def sizes(self) -> dict[Atom, Dim]:
        """The function's own dimensions, in the caller's terms."""
        return _bind_sizes(self.func, [x.type for x in self.inputs], self.tir_vars)

    def infer(self) -> TupleType:
        sizes = self.sizes()
        return TupleType(substitute_type(each.type, sizes) for each in self.func.allocated)

    def requirements(self) -> Iterable[Requirement]:
        sizes = self.sizes()
        for margin, message, values in self.func.size_checks:
            shown = tuple(substitute(value, sizes) for value in values)
            yield Requirement(substitute(margin, sizes), message, shown)
        yield from sizes_are_nonnegative(tuple(sizes.values()))
        for each in self.func.allocated:
            yield from sizes_are_nonnegative(tuple(substitute(n, sizes) for n in each.type.shape))

    def reference(self, *inputs: Array) -> Any:
        declared = zip(self.func.inputs, inputs, strict=True)
        given = [TensorType(array.shape, tensor.type.dtype) for tensor, array in declared]
        return interpreter.run(self.func, inputs, _bind_sizes(self.func, given, self.tir_vars))


run_loops = Primitive("run_loops", RunLoops)


@composite
def call_tir(func: Loops, args: Operands, tir_vars: Sizes = ()) -> Expr:
    """The result of the loop function `func` on `args`. `tir_vars` fill its size parameters."""
    buffers = (each.buffer for each in (*func.inputs, *func.allocated))
    values = dict(zip(buffers, (*args, *run_loops(func, args, tir_vars)), strict=True))
    sizes = _bind_sizes(func, [x.type for x in args], tir_vars)
    # Loops are safe on any data, so checks may follow them. But only a check that a result depends
    # on is run, hence this count, which is never negative.
    count: Expr = const(0, "int64")
    for name, buffer, attrs in func.value_checks:
        checked = find_op(name)(values[buffer], **attrs.substitute(sizes))
        count += reduce_sum((checked < 0).astype("int64"))

    def result(part: Any) -> Expr:
        if isinstance(part, tuple):
            return Tuple(map(result, part))
        value = values[part]
        return where(count >= 0, value, const(0, value.dtype)) if func.value_checks else value

    return result(func.result)
