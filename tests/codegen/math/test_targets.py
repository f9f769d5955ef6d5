import re

import pytest

from gradsmith.codegen.objects import emit_assembly
from gradsmith.ir.dtypes import HALVES
from gradsmith.target import resolve_target
from tests.codegen.math.machines import kernel_text

ARITIES = {"pow": 2, "fmod": 2, "fma": 3} | dict.fromkeys(
    ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "floor", "ceil", "round"],
    1,
)
CALL = re.compile(r"^\s+(?:callq?|tail|bl?|b\.w|jmp)\s+([A-Za-z_]\w*)", re.MULTILINE)


@pytest.mark.parametrize(
    "name",
    ["x86-64", "aarch64-linux-gnu", "riscv64-linux-gnu", "wasm32-wasi", "cortex-m4", "cortex-m7"],
)
def test_nothing_calls_a_library(name):
    target = resolve_target(name)
    kernels = [(op, [dtype] * n) for op, n in ARITIES.items() for dtype in ("float32", "float64")]
    kernels += [("astype", [half], "float32") for half in HALVES]
    kernels += [("astype", ["float32"], half) for half in HALVES]
    inside, outside = set(), set()
    for kernel in kernels:
        assembly = emit_assembly(kernel_text(target, *kernel), target)
        for callee in CALL.findall(assembly):
            (inside if f"\n{callee}:" in assembly else outside).add(callee)
    assert "fold_angle" in inside  # so the pattern does find this target's calls
    # Cortex-M has its float64 and 64-bit division from the compiler's own support code.
    assert {callee for callee in outside if not callee.startswith("__aeabi_")} == set()
