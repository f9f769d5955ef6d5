"""Dimensions against plain integer arithmetic."""

import itertools
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.errors import ShapeError, UndecidableError
from gradsmith.ir.dims import (
    Counter,
    Symbol,
    ceil_divide,
    dim_max,
    dim_min,
    exact_quotient,
    provably_at_most,
    provably_equal,
    provably_nonnegative,
    round_up,
    split_linear,
    substitute,
    symbol,
)
from gradsmith.ir.dims.text import as_dim

N, M = Symbol("n"), Symbol("m")
n, m = N.dim, M.dim
ROW, LANE = Counter("row", n), Counter("lane", 4)
ATOMS = {"n": N, "m": M, "row": ROW, "lane": LANE}
POINTS = [
    {"n": size, "m": other, "row": row, "lane": lane}
    for size, other, lane in itertools.product((1, 2, 3, 7), (0, 1, 2, 5), (0, 1, 3))
    for row in sorted({0, size // 2, size - 1})
]
SYMBOLIC = {"min": dim_min, "max": dim_max}
PLAIN = {"min": min, "max": max}
# Divisors are sizes of tensors that are not empty; `n` is at least 1 wherever `row` exists.
DIVISORS = st.sampled_from(
    [2, 3, 4, 8, 12, -2, -3, "n", ("add", "m", 1), ("mul", "n", 4), ("mul", "n", ("add", "m", 2))]
)
thorough = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def trees(names=tuple(ATOMS)):
    return st.recursive(
        st.integers(-5, 9) | st.sampled_from(names),
        lambda inner: (
            st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
            | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, DIVISORS)
        ),
        max_leaves=7,
    )


def compute(tree, values, functions=PLAIN):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    name, *operands = tree
    function = functions.get(name) or getattr(operator, name)
    return function(*(compute(each, values, functions) for each in operands))


def as_symbolic(tree):
    return compute(tree, {name: atom.dim for name, atom in ATOMS.items()}, SYMBOLIC)


def at(dim, point):
    return substitute(dim, {ATOMS[name]: value for name, value in point.items()})


@thorough
@given(trees())
def test_simplified_arithmetic_has_the_value_of_integers(tree):
    dim = as_symbolic(tree)
    assert [at(dim, point) for point in POINTS] == [compute(tree, point) for point in POINTS]


@thorough
@given(trees(), trees())
def test_what_is_proved_is_true(a, b):
    margins = [compute(b, point) - compute(a, point) for point in POINTS]
    if provably_at_most(as_symbolic(a), as_symbolic(b)):
        assert min(margins) >= 0
    if provably_equal(as_symbolic(a), as_symbolic(b)):
        assert set(margins) == {0}


@thorough
@given(trees(("n", "m")), trees(("n", "m")))
def test_substituting_a_dimension_is_composing(outer, inner):
    size = ("max", inner, 0)
    composed = substitute(as_symbolic(outer), {M: as_symbolic(size)})
    for point in POINTS[::5]:
        assert at(composed, point) == compute(outer, {**point, "m": compute(size, point)})


@thorough
@given(trees(("n", "m")))
def test_text_reads_back_as_the_same_dimension(tree):
    dim = as_symbolic(tree)
    assert as_dim(str(dim)) == dim


def test_substitution_is_simultaneous():
    assert substitute(n - 2 * m, {N: m, M: n}) == m - 2 * n


def test_equal_forms_are_one_object_and_constants_are_ints():
    assert (n + 1) * (n - 1) is n * n - 1
    assert type(n - n + 3) is int
    assert pickle.loads(pickle.dumps(n // 2 + m)) is n // 2 + m


def test_flat_offsets_come_apart_again():
    flat = ROW.dim * 4 + LANE.dim
    assert (flat // 4, flat % 4) == (ROW.dim, LANE.dim)
    flat = LANE.dim * n + ROW.dim
    assert (flat // n, flat % n) == (LANE.dim, ROW.dim)
    assert n // 2 // 3 == n // 6


@pytest.mark.parametrize(
    "margin",
    [
        n - 1 - ROW.dim,
        4 * n - 1 - (ROW.dim * 4 + LANE.dim),
        m % 3,
        2 - m % 3,
        m - m // 2,
        round_up(m, 8) - m,
        5 - dim_min(m, 5),
        dim_max(m, n) - n,
    ],
    ids=str,
)
def test_everyday_bounds_are_proved(margin):
    assert provably_nonnegative(margin)


@pytest.mark.parametrize("margin", [n - 1, n - m, 2 - LANE.dim, n - 2 - ROW.dim], ids=str)
def test_false_bounds_are_not_proved(margin):
    assert not provably_nonnegative(margin)


def test_comparisons_answer_or_say_that_they_cannot():
    assert n + 1 > n and not n + 1 <= n
    with pytest.raises(UndecidableError, match="n > m"):
        _ = n > m
    with pytest.raises(UndecidableError, match="symbolic"):
        int(n)


def test_quotients_and_linear_parts():
    assert exact_quotient(n * m * 6 + n * 3, n * 3) == m * 2 + 1
    assert exact_quotient(n + 1, n) is None
    assert exact_quotient(n, 0) is None
    assert ceil_divide(7, 2) == 4
    assert split_linear(n * m + 3, N) == (m, 3)
    assert split_linear(n * n, N) is None
    assert split_linear(n // 2, N) is None
    with pytest.raises(ShapeError, match="by zero"):
        n // 0


def test_text_is_read_as_arithmetic():
    assert as_dim(" 2 * n + max(m, 1) ") == 2 * symbol("n") + dim_max(m, 1)


def test_a_division_that_would_explode_is_left_as_it_is():
    dim = as_dim("*".join("a" * 40) + "//(a+b+c+d+e+f+g+h)")
    assert substitute(dim, {Symbol(name): 2 for name in "abcdefgh"}) == 2**36


def test_the_compilers_own_names_are_refused():
    with pytest.raises(ShapeError, match="cannot start with"):
        symbol("$task")


NESTED_REMAINDERS = "(" * 40 + "n" + "".join(f"*3+m)%(k+{i})" for i in range(40))


@pytest.mark.parametrize(
    "text",
    [
        "", "n +", "n / 2", "n ** 2", "1.5", "f(n)", "1 // 0", "(" * 900, True, 2.0, None, "$task",
        NESTED_REMAINDERS,
    ],
)  # fmt: skip
def test_what_is_not_a_dimension_is_refused(text):
    with pytest.raises(ShapeError):
        as_dim(text)
