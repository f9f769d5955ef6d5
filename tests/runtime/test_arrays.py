import numpy as np
import pytest

import gradsmith as gs
from tests.ops.running import compiled, function_of, tensor


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    moved[...] = x
    return moved


FORMS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "float64": lambda x: x.astype("float64"),
    "list": np.ndarray.tolist,
}


@pytest.fixture(scope="module")
def scaled():
    x, labels = tensor("n", 5), tensor("n", 1, dtype="int64", name="labels")
    return function_of(compiled, [x, labels], x * labels.astype("float32"))


@pytest.mark.parametrize("rows", [3, 3000])  # small arrays are copied in, and large ones are not
@pytest.mark.parametrize("form", FORMS)
def test_any_array_gives_the_result_of_a_clean_one(scaled, form, rows):
    x, labels = np.arange(rows * 5, dtype="float32").reshape(rows, 5), np.full((rows, 1), 2)
    scaled(np.zeros_like(x), labels)
    np.testing.assert_array_equal(scaled(FORMS[form](x), FORMS[form](labels)), 2 * x)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "uint64"])
def test_labels_may_have_any_integer_type(scaled, dtype):
    assert scaled(np.ones((1, 5)), np.array([[7]], dtype)).tolist() == [[7] * 5]


@pytest.mark.parametrize(
    "labels",
    [[[0.5]], [[np.nan]], [[2.0**63]], np.array([[2**63]], "uint64"), [["1"]], [[1j]], [1], None],
    ids=repr,
)
def test_what_cannot_be_labels_is_an_error_that_names_them(scaled, labels):
    with pytest.raises(gs.Error, match="labels"):
        scaled(np.ones((1, 5)), labels)


def test_results_are_the_callers_own(scaled):
    first = scaled(np.ones((1, 5)), [[1]])
    scaled(np.ones((1, 5)), [[2]])
    assert first.numpy().tolist() == [[1] * 5]
