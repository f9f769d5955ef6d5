"""A linear layer for each group of rows."""

from gradsmith.errors import ShapeError
from gradsmith.ir import Expr
from gradsmith.ir.dtypes import INTEGERS
from gradsmith.ops.attributes import Operand
from gradsmith.ops.composite import composite
from gradsmith.ops.primitive import common_dtype
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.domains import check_domain
from gradsmith.ops.primitives.grouped import grouped_product
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.primitives.slices import slice_, unslice


@composite
def grouped_matmul(x: Operand, weight: Operand, ends: Operand) -> Expr:
    """`x[ends[g - 1]:ends[g]] @ weight[g]` for each `g`, with `x` (m, k) and `weight` (g, k, n).

    The first group starts at row 0, and rows after the last end give zeros. This is how the
    experts of a mixture compute only their own tokens.
    """
    common_dtype([ends], INTEGERS)
    if ends.ndim != 1 or x.ndim != 2:
        raise ShapeError(f"expected a matrix of rows and a vector of ends: {x.type}, {ends.type}")
    ends, (groups,) = as_dtype_of(ends, "int64"), ends.shape
    starts = slice_(unslice(ends, (1,), (groups + 1,), (1,)), (0,), (groups,), (1,))
    faults = reduce_sum(((ends < starts) | (ends > x.shape[0])).astype("int64"))
    message = "the ends of the groups must rise from 0, and not pass the number of rows"
    return grouped_product(x, weight, ends + check_domain(faults, message))
