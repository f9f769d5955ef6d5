"""Looking rows up in a table."""

from typing import Annotated, Any

from gradsmith.errors import OutOfRangeError, ShapeError
from gradsmith.ir import Dim, Expr
from gradsmith.ops.attributes import Flag, Operand, integer, optional
from gradsmith.ops.composite import composite
from gradsmith.ops.nn.common import along
from gradsmith.ops.primitives.arithmetic import equal, where
from gradsmith.ops.primitives.indexed import gather
from gradsmith.ops.primitives.markers import check_index, stop_gradient


def looked_up(size: Dim, indices: Expr, padding_idx: int | None) -> tuple[Expr, Expr | None]:
    """The checked `indices` into `size` rows, and which of them are padding, if any can be."""
    checked = check_index(indices, size, what="embedding index")
    if padding_idx is None:
        return checked, None
    if isinstance(size, int) and not -size <= padding_idx < size:
        raise OutOfRangeError(f"padding_idx {padding_idx} is out of range for {size} rows")
    return checked, equal(checked, padding_idx + size if padding_idx < 0 else padding_idx)


@composite("nn.embedding")
def embedding(
    weight: Operand,
    indices: Operand,
    padding_idx: Annotated[Any, optional(integer)] = None,
    sparse: Flag = False,
) -> Expr:
    """`weight[indices]`. A negative index is an error. Row `padding_idx` gets no gradient.

    `sparse` changes no value: it records that PyTorch's optimizers expect a sparse gradient.
    """
    if weight.ndim != 2:
        raise ShapeError(f"the weight must be (rows, features), not {weight.type}")
    checked, is_padding = looked_up(weight.shape[0], indices, padding_idx)
    rows = gather(weight, [checked])
    if is_padding is None:
        return rows
    return where(along(is_padding, 0, rows.ndim), stop_gradient(rows), rows)
