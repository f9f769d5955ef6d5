"""Looking rows up in a table."""

from typing import Annotated, Any

from gradsmith.errors import OutOfRangeError, ShapeError
from gradsmith.ir import Expr
from gradsmith.ops.attributes import Operand, integer, optional
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import along
from gradsmith.ops.primitives.arithmetic import equal, where
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.markers import check_index, stop_gradient


@composite("nn.embedding")
def embedding(
    weight: Operand, indices: Operand, padding_idx: Annotated[Any, optional(integer)] = None
) -> Expr:
    """`weight[indices]`. A negative index is an error. Row `padding_idx` gets no gradient."""
    if weight.ndim != 2:
        raise ShapeError(f"the weight must be (rows, features), not {weight.type}")
    size = weight.shape[0]
    checked = check_index(indices, size, what="embedding index")
    rows = gather(weight, [checked])
    if padding_idx is None:
        return rows
    if isinstance(size, int) and not -size <= padding_idx < size:
        raise OutOfRangeError(f"padding_idx {padding_idx} is out of range for {size} rows")
    is_padding = equal(checked, padding_idx + size if padding_idx < 0 else padding_idx)
    return where(along(is_padding, 0, rows.ndim), stop_gradient(rows), rows)
