"""Which of a model's inputs and outputs get a batch."""

from collections.abc import Mapping, Sequence

from gradsmith.frontends.onnx.rows.batching import Batching, CoupledRowsError
from gradsmith.frontends.onnx.rows.layouts import RowAxis
from gradsmith.ir import Expr, Poly, TensorType, Var


def batched(
    inputs: Mapping[Var, int], outputs: Sequence[Expr], updates: Sequence[Expr], batch: Poly
) -> tuple[dict[Expr, Var], list[Expr]]:
    """A variable with `batch` rows on the given axis of each input, and the results on those.

    An output must have an axis for the rows alone, or a loss would take them for one long row.
    """
    layouts: dict[Expr, RowAxis] = {x: RowAxis(axis) for x, axis in inputs.items()}
    batching = Batching(batch, layouts)
    roots = [batching.add(each) for each in (*outputs, *updates)]
    wanted = []
    for y in roots[: len(outputs)]:
        options = batching.layouts(y)
        apart = [each for each in options if each is not None and y.shape[each.axis] == 1]
        if options != [None] and not apart:
            raise CoupledRowsError(f"the output {y.type} has no axis for the rows")
        wanted.append(min(apart, default=None))
    if not any(wanted):
        raise CoupledRowsError("no output depends on the rows")
    if any(batching.layouts(each) != [None] for each in roots[len(outputs) :]):
        raise CoupledRowsError("a state depends on the rows")
    widened: dict[Expr, Var] = {
        x: Var(x.name_hint, TensorType(layouts[x].batched(x.shape, batch), x.dtype)) for x in inputs
    }
    return widened, batching.build(roots, [*wanted, *[None] * len(updates)], {**widened})
