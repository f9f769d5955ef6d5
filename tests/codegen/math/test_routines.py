import numpy as np

from tests.codegen.math.machines import DTYPES, MACHINES, bare, compiled
from tests.codegen.math.samples import (
    any_floats,
    around,
    assert_same,
    dense,
    pairs,
    specials,
    subnormals,
)


@DTYPES
def test_fmod_is_exact(dtype):
    edges = pairs(np.concatenate([specials(dtype), subnormals(dtype), any_floats(dtype, 50)]))
    mixed = dense(dtype), np.random.default_rng(0).permutation(dense(dtype))
    for a, b in (edges, mixed):
        with np.errstate(invalid="ignore"):
            assert_same(bare("fmod", a, b), np.fmod(a, b))


@DTYPES
def test_mod_in_vectors(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(2, 10_001)) * 2 ** rng.uniform(-40, 40, (2, 10_001))).astype(dtype)
    np.testing.assert_array_equal(compiled("native", "mod", a, b), np.mod(a, b))


@MACHINES
@DTYPES
def test_sqrt_is_correctly_rounded(run, dtype):
    x = np.concatenate([dense(dtype), around([2, 4, 9], dtype)])
    if run is bare:
        x = np.concatenate([x, subnormals(dtype), -subnormals(dtype)])
    with np.errstate(invalid="ignore"):
        assert_same(run("sqrt", x), np.sqrt(x))
