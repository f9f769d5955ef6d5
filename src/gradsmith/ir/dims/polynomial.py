"""Integer polynomials in normal form: the arithmetic of dimensions and of loop indices.

A `Dim` is an `int` or a `Poly`, and a constant is always an `int`. Polynomials and their atoms are
interned, so `==` compares normal forms at the cost of comparing pointers. Different forms may
still have equal values: ask `provably_equal` about values.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakValueDictionary

from gradsmith.errors import UndecidableError
from gradsmith.ir import hooks

CACHE_SIZE = 1 << 9  # more saves little time, and the memory of a compilation stays resident

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
interning = threading.RLock()
_NO_ATOMS: frozenset[Atom] = frozenset()


class Interned:
    """An immutable value with one instance for each distinct tuple of constructor arguments."""

    __slots__ = ("__weakref__", "_identity")
    _identity: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        identity = (cls, *fields)
        found: Self | None = _interned.get(identity)
        if found is not None:
            return found
        made = super().__new__(cls)
        made._identity = identity
        made._fill(*fields)
        with interning:
            winner: Self = _interned.setdefault(identity, made)
        return winner

    if not TYPE_CHECKING:  # mypy cannot follow a decorated constructor
        # A weak table is slow, and forgets what is soon needed again.
        __new__ = lru_cache(4 * CACHE_SIZE)(__new__)

    def _fill(self, *fields: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return self._identity[0], self._identity[1:]


class Atom(Interned):
    """A factor that polynomial arithmetic cannot see into."""

    __slots__ = ("key", "leaves", "nonnegative")
    key: str  # orders atoms; an atom's key is longer than that of any atom inside it
    leaves: frozenset[Atom]  # the variables that it depends on, itself left out
    nonnegative: bool

    @property
    def dim(self) -> Poly:
        return Poly((((self,), 1),))

    def rebuild(self, values: Mapping[Atom, Dim]) -> Dim:
        """This atom with `values` substituted inside it."""
        return self.dim

    def proofs(self, factor: Dim, rest: Dim, rising: bool) -> Iterator[tuple[Dim, ...]]:
        """Sets of claims `c >= 0` without this atom, each implying `factor * self + rest >= 0`.

        `factor` is known to be at least zero if `rising`, and at most zero otherwise.
        """
        if rising and self.nonnegative:
            yield (rest,)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Poly(Interned):
    """A sum of integer multiples of products of atoms, highest degree first."""

    __slots__ = ("atoms", "terms", "variables")
    terms: Terms
    atoms: frozenset[Atom]  # those that stand in the terms themselves
    variables: frozenset[Atom]  # those, and everything that they depend on

    def _fill(self, *fields: Any) -> None:
        (self.terms,) = fields
        self.atoms = frozenset(atom for monomial, _ in self.terms for atom in monomial)
        inner = [atom.leaves for atom in self.atoms if atom.leaves]
        self.variables = self.atoms.union(*inner) if inner else self.atoms

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIM) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other) if isinstance(other, _DIM) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return hooks.floor_divide(self, other) if isinstance(other, _DIM) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return hooks.floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        # With no atom for the remainder, `x // d * d + x % d` is `x` by plain arithmetic.
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        return _decide(self - other, f"{self} >= {other}")

    def __gt__(self, other: Dim) -> bool:
        return _decide(self - other - 1, f"{self} > {other}")

    def __le__(self, other: Dim) -> bool:
        return _decide(other - self, f"{self} <= {other}")

    def __lt__(self, other: Dim) -> bool:
        return _decide(other - self - 1, f"{self} < {other}")

    def __int__(self) -> int:
        raise UndecidableError(f"the dimension {self} is symbolic and has no fixed value")

    def __repr__(self) -> str:
        return render(self, str)


Dim: TypeAlias = int | Poly
_DIM = (int, Poly)


def render(dim: Dim, spell: Any) -> str:
    """Python text for `dim`, in which `spell(atom)` gives each atom's text."""
    text = ""
    for monomial, count in terms_of(dim):
        factors = [spell(atom) for atom in monomial]
        if abs(count) != 1 or not factors:
            factors.append(str(abs(count)))
        sign = (" - " if count < 0 else " + ") if text else ("-" if count < 0 else "")
        text += sign + " * ".join(factors)
    return text or "0"


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """The normal form of a sum of terms whose monomials are sorted."""
    counts: dict[Monomial, int] = {}
    for monomial, count in terms:
        counts[monomial] = counts.get(monomial, 0) + count
    kept = [term for term in counts.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: _rank(term[0]))
    return _of_normal_terms(kept)


@lru_cache(CACHE_SIZE)
def _rank(monomial: Monomial) -> tuple[Any, ...]:
    return -len(monomial), *(atom.key for atom in monomial)


def _of_normal_terms(terms: list[tuple[Monomial, int]]) -> Dim:
    if not terms:
        return 0
    return Poly(tuple(terms)) if terms[0][0] else terms[0][1]  # a constant would come last


@lru_cache(CACHE_SIZE)
def _add(a: Dim, b: Dim) -> Dim:
    return from_terms(terms_of(a) + terms_of(b))


@lru_cache(CACHE_SIZE)
def _multiply(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):  # the order of the terms stays
        return _of_normal_terms([(monomial, count * b) for monomial, count in terms_of(a) if b])
    return from_terms(
        (tuple(sorted(left + right, key=lambda atom: atom.key)), m * n)
        for left, m in terms_of(a)
        for right, n in terms_of(b)
    )


def variables_of(dim: Dim) -> frozenset[Atom]:
    return dim.variables if isinstance(dim, Poly) else _NO_ATOMS


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """Replace atoms by `values`, all at once."""
    if not isinstance(dim, Poly):
        return dim
    relevant = frozenset([(atom, values[atom]) for atom in dim.variables if atom in values])
    return _substitute(dim, relevant) if relevant else dim


@lru_cache(CACHE_SIZE)
def _substitute(dim: Poly, pairs: frozenset[tuple[Atom, Dim]]) -> Dim:
    values = dict(pairs)
    images = {atom: values[atom] if atom in values else atom.rebuild(values) for atom in dim.atoms}
    terms: list[tuple[Monomial, int]] = []
    for monomial, count in dim.terms:
        term: Dim = count
        for atom in monomial:
            term = term * images[atom]
        terms += terms_of(term)
    return from_terms(terms)


@lru_cache(CACHE_SIZE)
def split_linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """`(factor, rest)` with `dim == factor * atom + rest` and `atom` in neither, if they exist."""
    factor: list[tuple[Monomial, int]] = []
    rest: list[tuple[Monomial, int]] = []
    for monomial, count in terms_of(dim):
        others = tuple(other for other in monomial if other is not atom)
        if len(monomial) - len(others) > 1 or any(atom in other.leaves for other in others):
            return None
        (rest if len(others) == len(monomial) else factor).append((others, count))
    return from_terms(factor), _of_normal_terms(rest)


@lru_cache(CACHE_SIZE)
def provably_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be shown by bounding one atom at a time, outermost first."""
    if not isinstance(dim, Poly):
        return dim >= 0
    if all(count > 0 for _, count in dim.terms) and all(atom.nonnegative for atom in dim.atoms):
        return True
    for atom in sorted(dim.atoms, key=lambda atom: (-len(atom.key), atom.key)):
        if (parts := split_linear(dim, atom)) is None:
            continue
        rising = provably_nonnegative(parts[0])
        if rising or provably_nonnegative(-parts[0]):
            proofs = atom.proofs(*parts, rising)
            return any(all(map(provably_nonnegative, claims)) for claims in proofs)
    return False


def provably_at_most(a: Dim, b: Dim) -> bool:
    return provably_nonnegative(b - a)


def provably_equal(a: Dim, b: Dim) -> bool:
    return a == b or (provably_at_most(a, b) and provably_at_most(b, a))


def _decide(margin: Dim, question: str) -> bool:
    if provably_nonnegative(margin):
        return True
    if provably_nonnegative(-margin - 1):
        return False
    raise UndecidableError(f"whether {question} depends on the sizes given at run time")
