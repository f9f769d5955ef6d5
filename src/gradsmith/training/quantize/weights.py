"""A quantized weight is two parameters of a graph, which its user knows under one name."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gradsmith.ir import Array, Call, Expr, TensorType, Var, postorder
from gradsmith.ir.graph import is_call
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.quantized import decoded

CODES, SCALES = PARTS = (".codes", ".scales")


class Quantized(NamedTuple):
    """The weight `name`, and the calls that expand it."""

    name: str
    calls: tuple[Call, ...]

    @property
    def type(self) -> TensorType:
        return self.calls[0].tensor_type

    def values(self, arrays: Mapping[str, Array]) -> Array:
        """The weight, from `arrays`, which has its parts."""
        codes, scales = (arrays[self.name + part] for part in PARTS)
        return decoded(codes, scales, self.calls[0].attrs.columns)


def quantized_in(roots: Iterable[Expr]) -> dict[str, Quantized]:
    found: dict[str, Quantized] = {}
    for node in postorder(roots):
        if is_call(node, op.dequantize):
            names = [arg.name_hint for arg in node.args if isinstance(arg, Var)]
            name = "".join(names[:1]).removesuffix(CODES)
            if names == [name + part for part in PARTS]:
                earlier = found[name].calls if name in found else ()
                found[name] = Quantized(name, (*earlier, node))
    return found


def in_parts(weight: Var, arrays: Iterable[Array]) -> tuple[list[Var], Expr]:
    """The parameters for the codes and the scales, and what stands for `weight`."""
    codes, scales = parts = [
        Var(weight.name_hint + part, TensorType(array.shape, array.dtype.name))
        for part, array in zip(PARTS, arrays, strict=True)
    ]
    return parts, as_dtype_of(op.dequantize(codes, scales, int(weight.shape[-1])), weight.dtype)


def whole_names(codes: Iterable[str]) -> tuple[str, ...]:
    """The names of a weight, from those of its codes."""
    return tuple(name.removesuffix(CODES) for name in codes)
