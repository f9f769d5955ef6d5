"""The target of a `Reshape` that was written for the exporter's sizes, at other sizes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import mul

from gradsmith.ir import Dim, Shape
from gradsmith.ir.dims import Atom, exact_quotient, product, substitute, symbols_of


def resized_target(source: Shape, target: Sequence[Dim], exported: Mapping[Atom, Dim]) -> Shape:
    """`target`, grown so that each axis of `source` with an `exported` symbol keeps its place in
    row-major order. Where that does not settle it, `target` as it is."""
    old, new = ([substitute(size, exported) for size in shape] for shape in (source, target))
    if new.count(-1) == 1:
        new[new.index(-1)] = exact_quotient(product(old), -product(new)) or -1
    if product(old) != product(new):
        return tuple(target)
    grown = list(new)
    for size, was, run in zip(source, old, _runs(old), strict=True):
        if not (symbols := [each for each in symbols_of([size]) if each in exported]):
            continue
        if holders := [axis for axis, other in enumerate(_runs(new)) if _within(run, other)]:
            # An axis of one element lies on a border. It takes a free axis of its size, if any.
            axis = next((axis for axis in holders if grown[axis] == was), holders[-1])
            grown[axis] = grown[axis] // was * size
            continue
        parts = [axis for axis, other in enumerate(_runs(new)) if _within(other, run)]
        for symbol in symbols:
            if len(equal := [axis for axis in parts if new[axis] == exported[symbol]]) == 1:
                grown[equal[0]] = symbol.dim
    computed = (pair for pair in zip(target, grown, strict=True) if not isinstance(pair[0], int))
    agrees = all(given == size for given, size in computed)
    return tuple(grown if agrees and product(grown) == product(source) else target)


def _runs(shape: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """For each axis, the product of the sizes before it, and that times its own."""
    return list(pairwise(accumulate(shape, mul, initial=1)))


def _within(part: tuple[Dim, Dim], whole: tuple[Dim, Dim]) -> bool:
    return None not in (exact_quotient(part[0], whole[0]), exact_quotient(whole[1], part[1]))
