"""Symbolic dimensions: names, floor division, minimum and maximum over polynomials."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir import hooks
from gradsmith.ir.dims.polynomial import (
    CACHE_SIZE,
    Atom,
    Dim,
    Monomial,
    Poly,
    from_terms,
    provably_at_most,
    provably_equal,
    provably_nonnegative,
    render,
    split_linear,
    substitute,
    terms_of,
    variables_of,
)

__all__ = [
    "Atom", "Bounded", "Counter", "Dim", "Extremum", "Poly", "Quotient", "Symbol", "ceil_divide",
    "counts_of", "dim_max", "dim_min", "exact_quotient", "key_of", "product", "provably_at_most",
    "provably_equal", "provably_nonnegative", "round_up", "split_linear", "substitute", "symbol",
    "symbols_of", "variables_of",
]  # fmt: skip

_MOST_NEW_TERMS = 256
_MOST_PRODUCT_TERMS = 1024  # they double with each size such as n + 1


def key_of(dim: Dim) -> str:
    return render(dim, lambda atom: atom.key)


class Symbol(Atom):
    """`Symbol(name)`: a size that is known at run time, zero or more."""

    __slots__ = ("name",)
    name: str

    def _fill(self, *fields: Any) -> None:
        (self.name,) = fields
        self.key, self.leaves, self.nonnegative = self.name, frozenset(), True

    def __repr__(self) -> str:
        return self.name


class Bounded(Atom):
    """`Bounded(name, bound)`: a count, which is a size in `[0, bound]` that depends on data."""

    __slots__ = ("bound", "name")
    name: str
    bound: Dim

    def _fill(self, *fields: Any) -> None:
        self.name, self.bound = fields
        self.key = f"{self.name!r}[{key_of(self.bound)}]"
        self.leaves, self.nonnegative = variables_of(self.bound), True

    def rebuild(self, values: Mapping[Atom, Dim]) -> Dim:
        return Bounded(self.name, substitute(self.bound, values)).dim

    def proofs(self, factor: Dim, rest: Dim, rising: bool) -> Iterator[tuple[Dim, ...]]:
        yield (rest if rising else factor * self.bound + rest,)

    def __repr__(self) -> str:
        return f"({self.name} <= {self.bound})"


class Counter(Atom):
    """`Counter(name, extent)`: a loop variable in `[0, extent)`.

    It carries its range so that index arithmetic simplifies without any context.
    """

    __slots__ = ("extent", "name")
    name: str
    extent: Dim

    def _fill(self, *fields: Any) -> None:
        self.name, self.extent = fields
        self.key = f"{self.name}<{key_of(self.extent)}>"
        self.leaves, self.nonnegative = frozenset(), True

    def proofs(self, factor: Dim, rest: Dim, rising: bool) -> Iterator[tuple[Dim, ...]]:
        yield (rest if rising else factor * (self.extent - 1) + rest,)

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    """`Quotient(numerator, divisor)`, rounded down. Write `a // b`, which simplifies."""

    __slots__ = ("divisor", "numerator")
    numerator: Dim
    divisor: Dim

    def _fill(self, *fields: Any) -> None:
        self.numerator, self.divisor = fields
        self.key = f"({key_of(self.numerator)})/({key_of(self.divisor)})"
        self.leaves = variables_of(self.numerator) | variables_of(self.divisor)
        self.nonnegative = provably_nonnegative(self.numerator)

    def rebuild(self, values: Mapping[Atom, Dim]) -> Dim:
        # A divisor is a size. Where it is zero the tensor is empty and the quotient is not used.
        divisor = substitute(self.divisor, values)
        if isinstance(divisor, int) and divisor < 1:
            divisor = 1
        return substitute(self.numerator, values) // divisor

    def proofs(self, factor: Dim, rest: Dim, rising: bool) -> Iterator[tuple[Dim, ...]]:
        yield from super().proofs(factor, rest, rising)
        divisor = self.divisor
        bound = self.numerator - divisor + 1 if rising else self.numerator
        slack = divisor - 1 if isinstance(divisor, int) else 0
        yield (factor * bound + divisor * rest + slack,)

    def __repr__(self) -> str:
        top, bottom = (
            text if text.isidentifier() or text.isdigit() else f"({text})"
            for text in (str(self.numerator), str(self.divisor))
        )
        return f"({top} // {bottom})"


class Extremum(Atom):
    """`Extremum("min" | "max", a, b)`. Write `dim_min` or `dim_max`, which simplify."""

    __slots__ = ("a", "b", "which")
    which: str
    a: Dim
    b: Dim

    def _fill(self, *fields: Any) -> None:
        self.which, self.a, self.b = fields
        self.key = f"{self.which}({key_of(self.a)},{key_of(self.b)})"
        self.leaves = variables_of(self.a) | variables_of(self.b)
        needs = all if self.which == "min" else any
        self.nonnegative = needs(map(provably_nonnegative, (self.a, self.b)))

    def rebuild(self, values: Mapping[Atom, Dim]) -> Dim:
        return _extremum(self.which, substitute(self.a, values), substitute(self.b, values))

    def proofs(self, factor: Dim, rest: Dim, rising: bool) -> Iterator[tuple[Dim, ...]]:
        if any(isinstance(atom, Bounded) for atom in self.leaves):  # as in `min(count, 1) * margin`
            yield from super().proofs(factor, rest, rising)
        cases = (factor * self.a + rest, factor * self.b + rest)
        if rising == (self.which == "max"):
            yield from ((case,) for case in cases)
        else:
            yield cases

    def __repr__(self) -> str:
        return f"{self.which}({self.a}, {self.b})"


def symbol(name: str) -> Poly:
    """The user's dimension `name`. Names that start with "$" are the compiler's own."""
    if name.startswith("$"):
        raise ShapeError(f"the name of a dimension cannot start with $, as {name!r} does")
    return Symbol(name).dim


def symbols_of(dims: Iterable[Dim]) -> list[Symbol]:
    """The symbols in `dims`, in order of first appearance."""
    found = (sorted(variables_of(dim), key=lambda atom: atom.key) for dim in dims)
    return list(dict.fromkeys(a for atoms in found for a in atoms if isinstance(a, Symbol)))


def counts_of(dims: Iterable[Dim]) -> list[Bounded]:
    """The counts in `dims`, each after those in its bound."""
    found = {atom for dim in dims for atom in variables_of(dim) if isinstance(atom, Bounded)}
    return sorted(found, key=lambda count: (len(count.key), count.key)) if found else []


def product(dims: Iterable[Dim]) -> Dim:
    return _product(*dims)


@lru_cache(CACHE_SIZE)
def _product(*dims: Dim) -> Dim:
    total: Dim = 1
    for dim in dims:
        if len(terms_of(total)) * len(terms_of(dim)) > _MOST_PRODUCT_TERMS:
            raise ShapeError(
                f"the product of a shape has too many terms: the limit is {_MOST_PRODUCT_TERMS:,}"
            )
        total = total * dim
    return total


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_divide(a, multiple) * multiple


def dim_min(a: Dim, b: Dim) -> Dim:
    return _extremum("min", a, b)


def dim_max(a: Dim, b: Dim) -> Dim:
    return _extremum("max", a, b)


@lru_cache(CACHE_SIZE)
def _extremum(which: str, a: Dim, b: Dim) -> Dim:
    for low, high in ((a, b), (b, a)):
        if provably_at_most(low, high):
            return low if which == "min" else high
    return Extremum(which, *sorted((a, b), key=key_of)).dim


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_division(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`(q, r)` with `dim == q * divisor + r`, where the leading term divides no term of `r`.

    A remainder can grow exponentially, and one that does is left undivided.
    """
    leading, scale = terms_of(divisor)[0]
    quotient: Dim = 0
    whole, longest = dim, len(terms_of(dim)) + _MOST_NEW_TERMS
    while len(terms_of(dim)) <= longest:
        step = from_terms(
            (rest, count // scale)
            for monomial, count in terms_of(dim)
            if count % scale == 0 and (rest := _without(monomial, leading)) is not None
        )
        if step == 0:
            return quotient, dim
        quotient, dim = quotient + step, dim - step * divisor
    return 0, whole


@lru_cache(CACHE_SIZE)
def exact_quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor` if that is a polynomial."""
    if divisor == 0:
        return None
    quotient, remainder = _long_division(dim, divisor)
    return quotient if remainder == 0 else None


def _is_digit(dim: Dim, base: Dim) -> bool:
    return provably_nonnegative(dim) and provably_at_most(dim + 1, base)


def _factors_to_cancel(dim: Dim, divisor: Dim) -> Iterator[Dim]:
    """Factors that `divisor` may share with the larger terms of `dim`."""
    leading, scale = terms_of(divisor)[0]
    for monomial, count in sorted(terms_of(dim), key=lambda term: -abs(term[1])):
        shared = tuple(dict.fromkeys(atom for atom in monomial if atom in leading))
        yield from_terms([(shared, math.gcd(count, scale))])
    for atom in sorted(variables_of(dim), key=lambda atom: atom.key):
        if isinstance(atom, Counter):
            yield atom.extent


@lru_cache(CACHE_SIZE)
def _floor_divide(dim: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ShapeError(f"cannot divide the dimension {dim} by zero")
    if provably_nonnegative(-divisor) and not provably_nonnegative(divisor):  # a count of nothing
        return _floor_divide(-dim, -divisor)
    whole, rest = _long_division(dim, divisor)
    if isinstance(divisor, int):
        carried = dict(terms_of(rest)).get((), 0) // divisor
        if not _is_digit(rest, divisor):
            whole, rest = whole + carried, rest - carried * divisor
    if rest == 0 or _is_digit(rest, divisor):
        return whole
    # (g * high + low) // (g * d) is high // d when low is a digit in base g.
    for factor in _factors_to_cancel(rest, divisor):
        smaller = exact_quotient(divisor, factor)
        if factor != 1 and smaller is not None and smaller != 1:
            high, low = _long_division(rest, factor)
            if low == 0 or _is_digit(low, factor):
                return whole + high // smaller
    match terms_of(rest):
        case [((Quotient() as inner,), 1)] | [((Quotient() as inner,), 1), ((), _)]:
            shifted = inner.numerator + (rest - inner.dim) * inner.divisor
            return whole + shifted // (inner.divisor * divisor)
    return whole + Quotient(rest, divisor).dim


hooks.floor_divide = _floor_divide
