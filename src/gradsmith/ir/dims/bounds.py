"""What is known of a dimension before the counts in it are: interval arithmetic on polynomials."""

from functools import lru_cache, reduce

from gradsmith.ir.dims import (
    Atom,
    Bounded,
    Dim,
    Extremum,
    Quotient,
    counts_of,
    dim_max,
    dim_min,
    provably_nonnegative,
    substitute,
)
from gradsmith.ir.dims.polynomial import CACHE_SIZE, terms_of


def at_bounds(dim: Dim) -> Dim:
    """`dim` where every count is as large as it can be. That need not be its largest value."""
    while counts := counts_of([dim]):
        dim = substitute(dim, {count: count.bound for count in counts})
    return dim


def upper_bound(size: Dim) -> Dim:
    """A dimension without counts that `size` never exceeds."""
    return dim_max(_range(size)[1], 0) if counts_of([size]) else size


def capped(size: Dim, most: Dim) -> Dim:
    """`size`, which is known never to exceed `most`, in a form that shows `upper_bound` so."""
    return Extremum("min", size, most).dim if counts_of([size]) else size


@lru_cache(CACHE_SIZE)
def _range(dim: Dim) -> tuple[Dim, Dim]:
    low: Dim = 0
    high: Dim = 0
    for monomial, coefficient in terms_of(dim):
        ends: tuple[Dim, Dim] = (1, 1)
        for atom in monomial:
            ends = _times(ends, _range_of_atom(atom))
        least, most = ends if coefficient > 0 else ends[::-1]
        low, high = low + coefficient * least, high + coefficient * most
    return low, high


def _times(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
    if a == (1, 1) or (provably_nonnegative(a[0]) and provably_nonnegative(b[0])):
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y for x in a for y in b]
    return reduce(dim_min, corners), reduce(dim_max, corners)


def _range_of_atom(atom: Atom) -> tuple[Dim, Dim]:
    if isinstance(atom, Bounded):
        return 0, upper_bound(atom.bound)
    if not counts_of([atom.dim]):
        return atom.dim, atom.dim
    if isinstance(atom, Extremum):
        pick = dim_min if atom.which == "min" else dim_max
        low, high = map(pick, _range(atom.a), _range(atom.b))
    else:
        assert isinstance(atom, Quotient), atom
        least, most = _range(atom.numerator)
        small, large = (dim_max(end, 1) for end in _range(atom.divisor))
        if atom.nonnegative:
            return dim_max(least, 0) // large, most // small
        low, high = dim_min(least // small, least // large), dim_max(most // small, most // large)
    return (dim_max(low, 0) if atom.nonnegative else low), high
