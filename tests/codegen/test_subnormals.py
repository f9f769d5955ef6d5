import platform

import numpy as np
import pytest

from gradsmith import op
from tests.ops.running import compiled, value


@pytest.mark.parametrize(("dtype", "eps"), [("float32", 1e-40), ("float64", 1e-310)])
def test_a_subnormal_epsilon_guards(dtype, eps):
    def guarded(x):
        norm = op.nn.normalize(x, [1], eps)
        return op.log(op.clip(x, eps)), op.log(x + eps), op.rsqrt(x + eps), x / (x + eps), norm

    x = np.zeros((512, 512), dtype)  # enough for the pool's threads to take part
    expected = np.log(x + eps), np.log(x + eps), (x + eps) ** -0.5, x, x
    np.testing.assert_allclose(value(compiled, guarded, x), expected, 1e-6)


@pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"),
    reason="other processors do not flush",
)
def test_other_programs_flush():
    def program(x):
        functions = (op.exp, op.expm1, op.log, op.log1p, op.tanh, op.erf, op.sin, op.cos)
        return x * x, x**x, x % 3, x.astype("float16"), *(each(x) for each in functions)

    assert value(compiled, program, np.float32([1e-20]))[0] == 0
