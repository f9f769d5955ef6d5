import itertools

import numpy as np
import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Call, postorder
from gradsmith.ops.composite import expand
from tests.ops.running import interpreted, tensor, value


def primitives(expr):
    return [node.op.name for node in postorder([expand(expr)]) if isinstance(node, Call)]


def test_matmul_is_numpys_for_every_mix_of_ranks_and_unit_axes():
    rng = np.random.default_rng(0)
    shapes = [shape for rank in (1, 2, 3, 4) for shape in itertools.product((1, 2), repeat=rank)]
    for first, second in itertools.product(shapes, shapes):
        a, b = rng.integers(9, size=first), rng.integers(9, size=second)
        if first[-1] == second[-2:][0]:
            np.testing.assert_array_equal(value(interpreted, op.matmul, a, b), a @ b, strict=True)


def test_einsum_is_numpys_on_random_subscripts():
    rng = np.random.default_rng(0)
    sizes = {"a": 2, "b": 3, "c": 1, "D": 4}
    for _ in range(300):
        terms, arrays = [], []
        for _ in range(rng.integers(1, 4)):
            letters = "".join(rng.choice(list(sizes), rng.integers(4)))
            own = {letter: rng.choice([size, size, 1]) for letter, size in sizes.items()}
            batch = [rng.choice([size, 1]) for size in (3, 2)][rng.integers(3) :]
            terms.append(letters + "..." * bool(batch))
            arrays.append(rng.integers(9, size=[own[letter] for letter in letters] + batch))
        used = rng.permutation(sorted(set("".join(terms)) - {"."})).tolist()
        result = rng.choice(["", "->..." + "".join(used[: rng.integers(4)])])
        text = ",".join(terms) + result
        found = value(interpreted, lambda *xs, text=text: op.einsum(xs, text), *arrays)
        np.testing.assert_array_equal(found, np.einsum(text, *arrays), text, strict=True)


def test_nothing_is_copied_around_the_contraction():
    assert primitives(op.linear(tensor("n", 5, 4), tensor(3, 4), tensor(3))) == ["contract", "add"]
    assert primitives(tensor("n", 1, 5, 4) @ tensor(7, 4, 3)) == ["reshape", "contract"]


def test_every_spelling_of_no_out_dtype_is_one():
    x = tensor(2, 2)
    assert len({op.matmul(x, x, out_dtype=each).attrs for each in ("", None, "void")}) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: tensor("batch", 784) @ tensor(128, 784),
            r"float32\[batch, 784\] by float32\[128, 784\]: 784 columns against 128 rows\n"
            "hint: the right operand would fit if transposed",
        ),
        (lambda: tensor(2, "k") @ tensor(1, 3), "k columns against 1 rows"),
        (lambda: tensor(2, 1, 1) @ tensor(3, 1, 1), r"\[2, 1, 1\] by float32\[3, 1, 1\]"),
        (lambda: tensor() @ tensor(3), "use multiply"),
        (lambda: tensor(3) @ tensor(3, dtype="float64"), "dtypes .* differ"),
        (lambda: op.linear(tensor(2, 4), tensor(4, 3)), "4 columns against 3 input features"),
        (lambda: op.linear(tensor(2, 4), tensor(1, 4), tensor(5)), r"bias float32\[5\]"),
        (lambda: op.einsum([tensor(2, 3), tensor(4)], "ij,j"), r"3\] and float32\[4\]: 3 against"),
        (lambda: op.einsum([tensor(2, 3)], "ii"), "no diagonal"),
        (lambda: op.einsum([tensor(2, 3)], "i"), "does not fit the rank"),
        (lambda: op.einsum([tensor(2)], "i,i"), "takes 2 operands, not 1"),
        (lambda: op.einsum([tensor(2)], "i->j"), "operands' letters"),
        (lambda: op.einsum([tensor(2)], "i.->"), "not of the form"),
    ],
)
def test_bad_calls(build, message):
    with pytest.raises(gs.Error, match=message):
        build()
