"""Which of a model's inputs and outputs get a batch."""

from collections.abc import Sequence

from gradsmith.frontends.onnx.rows.batching import Batching, CoupledRowsError
from gradsmith.frontends.onnx.rows.layouts import Rows
from gradsmith.ir import Expr, Poly, TensorType, Var


def batched(
    inputs: Sequence[Var], outputs: Sequence[Expr], updates: Sequence[Expr], batch: Poly
) -> tuple[dict[Expr, Var], list[Expr]]:
    """A variable of `batch` rows for each of `inputs`, and `outputs` and `updates` on those.

    An output must have an axis for the rows alone, or a loss would take them for one long row.
    """
    batching = Batching(batch, dict.fromkeys(inputs, Rows(0)))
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
        x: Var(x.name_hint, TensorType((batch, *x.shape[1:]), x.dtype)) for x in inputs
    }
    return widened, batching.build(roots, [*wanted, *[None] * len(updates)], {**widened})
