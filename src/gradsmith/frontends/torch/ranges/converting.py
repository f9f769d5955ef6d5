"""A folded loop as a scan."""

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.formulas import span
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.ranges.folding import Read
from gradsmith.frontends.torch.sizes import TraceSizes
from gradsmith.ir import Dim, Expr
from gradsmith.ops import op
from gradsmith.ops.tensor.shapes import moved, reshaped


def scanned(
    body: Callable[[list[Any]], Sequence[MutableTensor]],
    write: Callable[[MutableTensor, Expr], None],
    count: Dim,
    carried: Sequence[MutableTensor],
    reads: Sequence[Read],
    shared: Sequence[Any],
) -> list[MutableTensor]:
    """What `folding.python_loop` computes."""
    in_place: list[int] = []

    def turn(values: list[Expr], slices: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        given = [
            *values,
            *slices,
            *(x.read() if isinstance(x, MutableTensor) else x for x in shared),
        ]
        args = [MutableTensor(x) if isinstance(x, Expr) else x for x in given]
        results = body(args)
        for n, (old, arg) in enumerate(zip(given, args, strict=True)):
            if isinstance(arg, MutableTensor) and arg.read() is not old:
                if n >= len(values) or [y for y in results if y.shares_with(arg)] != [results[n]]:
                    raise UnsupportedError("it writes to a tensor from outside it")
                in_place.append(n)
        made = [y.read() for y in results]
        return [reshaped(y, x.shape) for y, x in zip(made, values, strict=False)], made[
            len(values) :
        ]

    xs = [moved(span(x.read(), axis, first, count), axis, 0) for x, axis, first in reads]
    finals, stacked = op.scan(turn, [x.read() for x in carried], xs, count)
    results = [MutableTensor(y) for y in (*finals, *stacked)]
    for n in in_place:
        write(carried[n], finals[n])
        results[n] = carried[n]
    return results


def last_turn(sizes: TraceSizes, stacked: MutableTensor) -> MutableTensor:
    count, *shape = stacked.read().shape
    sizes.require(f"{count} >= 1", count - 1)
    return MutableTensor(op.reshape(span(stacked.read(), 0, count - 1, 1), shape))
