"""Whatever scalar form the parser accepts, the compiler must accept too."""

import contextlib

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.loops.opcodes import OPCODES, SCALAR_DTYPES
from gradsmith.script import R
from tests.ops.running import compiled, interpreted, value

SIGNS = ["+", "-", "*", "/", "//", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!="]
FORMS = [
    *(f"a {sign} b" for sign in SIGNS),
    *(f"T.{op.word}({', '.join('aba'[: op.arity])})" for op in OPCODES.values() if op.word),
    *(f"T.{dtype}(a)" for dtype in SCALAR_DTYPES),
    *(f'T.bitcast(a, "{dtype}")' for dtype in SCALAR_DTYPES if dtype != "float32"),
    'T.bitcast(a + 1065353216, "float32")',  # near 1.0: a step reads denormals as zero
    "-a", "~a", "T.select(a < b, a, b)", "a if a < b else b",
]  # fmt: skip


def loops_over_pairs(dtype, forms):
    stores = "; ".join(f"out[{k} * 36 + i * 6 + j] = T.float64({f})" for k, f in enumerate(forms))
    return gs.parse(f"""
        @T.prim_func
        def f(x: T.Buffer((6,), "{dtype}")):
            out = T.alloc_buffer(({len(forms)}, 36), "float64")
            for i, j in T.parallel(6, 6):
                a = x[i]; b = x[j]; {stores}
            return out
    """)


@pytest.mark.parametrize("dtype", SCALAR_DTYPES)
def test_compiled_forms_agree_with_numpy(dtype):
    accepted = []
    for form in FORMS:
        with contextlib.suppress(gs.Error):
            loops_over_pairs(dtype, [form])
            accepted.append(form)
    assert len(accepted) > 20
    loops, x = loops_over_pairs(dtype, accepted), np.array([0, 1, -1, 2.5, -7, 9]).astype(np.int64)
    x = (x / 2 if dtype.startswith("float") else x).astype(dtype)
    ours, numpys = (
        value(run, lambda x: R.call_tir(loops, [x]), x) for run in (compiled, interpreted)
    )
    for form, actual, desired in zip(accepted, ours, numpys, strict=True):
        np.testing.assert_allclose(actual, desired, rtol=1e-6, err_msg=form)
