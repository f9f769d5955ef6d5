import itertools

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import symbol
from tests.ops.running import both_runners, function_of, interpreted, tensor

n, m = symbol("n"), symbol("m")
BOUNDS = [None, -(2**63), -5, -2, -1, 0, 1, 3, 5, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_symbolic_axis_is_sliced_as_python_slices(step):
    x = tensor("n", dtype="int64")
    slices = [slice(*pair, step) for pair in itertools.product(BOUNDS, BOUNDS)]
    parts = [op.strided_slice(x, [0], [each.start], [each.stop], [step]) for each in slices]
    run = function_of(interpreted, [x], parts)
    for size in range(7):
        found = [part.tolist() for part in run(np.arange(size))]
        assert found == [list(range(size))[each] for each in slices]


@pytest.mark.parametrize("bound", [m, -m, n - 1, n - 3, m - n, n // 2, 2 - m], ids=str)
def test_a_symbolic_bound_is_pythons_or_an_error(bound):
    x, ruler = tensor("n", dtype="int64"), tensor("m")
    ends = [(bound, None), (None, bound)]
    parts = [op.strided_slice(x, [0], [a], [b], [step]) for a, b in ends for step in (1, -2)]
    run = function_of(interpreted, [x, ruler], parts)
    for size, other in itertools.product(range(6), range(6)):
        at = eval(str(bound), {"n": size, "m": other})
        try:
            found = [part.tolist() for part in run(np.arange(size), np.zeros(other))]
        except gs.Error as error:
            assert "must not change its sign" in str(error)
            assert (at < 0) != (eval(str(bound), {"n": 99, "m": 99}) < 0)
        else:
            items = list(range(size))
            assert found == [items[at:], items[at::-2], items[:at], items[:at:-2]]


def test_a_slice_that_provably_fits_has_a_clean_size():
    def size(length, begin, end, **more):
        return op.strided_slice(tensor(length), [0], [begin], [end], **more).shape[0]

    assert size(n + m, 0, n) == n
    assert size(n + m, n, None) == m
    assert size(n + 2, 1, -1) == n
    assert size(2 * n, 0, 2**63 - 1, strides=[2]) == n
    assert size(n, None, None, strides=[-1]) == n
    assert size(1024, 0, n, assume_inbound=True) == n


def test_slices_of_equal_length_have_equal_types():
    x = tensor("n")
    types = [
        op.strided_slice(x, [0], [begin], [end]).type
        for begin, end in [(1, None), (None, -1), (0, n - 1), (None, 3), (-3, None)]
    ]
    assert types[0] == types[1] == types[2]
    assert types[3] == types[4]


@both_runners
def test_assume_inbound_is_checked(runner):
    x = tensor("n")
    run = function_of(runner, [x], op.strided_slice(x, [0], [1], [4], assume_inbound=True))
    assert run(np.arange(4.0)).tolist() == [1, 2, 3]
    with pytest.raises(gs.Error, match="1 to 3 do not fit in an axis of size 3"):
        run(np.arange(3.0))


@both_runners
def test_equal_parts_need_a_size_that_divides(runner):
    x = tensor("n")
    first, second = op.split(x, 2)
    run = function_of(runner, [x], first * second)
    assert run(np.arange(4.0)).tolist() == [0, 3]
    with pytest.raises(gs.Error, match="size of 5 into 2 equal parts"):
        run(np.arange(5.0))


def test_flat_and_paired_widths_are_one_attribute():
    x = tensor(2, 3)
    assert op.pad(x, [1, 2, 3, 4]).attrs == op.pad(x, [(1, 2), (3, 4)]).attrs
    assert op.pad(x, 1).shape == (4, 5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: op.split(x, 2, axis=1), r"axis 1 of float32\[4, 3\] into 2 equal parts"),
        (lambda x: op.split(x, 0), "into 0 equal parts"),
        (lambda x: op.split(tensor("n"), 10**9), "the limit is 65,536"),
        (lambda x: op.split(tensor("n"), range(1 << 16)), "the limit is 65,536"),
        (lambda x: op.strided_slice(x, [0], [0], [1], [0]), "stride cannot be zero"),
        (lambda x: op.strided_slice(x, [0, 1], [0], [1]), "an entry for each"),
        (lambda x: op.pad(x, [1, 1]), r"float32\[4, 3\] needs a width before and after"),
        (lambda x: op.pad(x, [(1, 1, 1), 1]), "needs a width before and after"),
        (lambda x: op.pad(x, [-3, -2, 0, 0]), "negative"),
        (lambda x: op.pad(x, 1, "mirror"), "constant, reflect, replicate, circular"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(gs.Error, match=message):
        build(tensor(4, 3))
