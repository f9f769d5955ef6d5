from dataclasses import replace

import pytest

from gradsmith.backends.cpu.gemm.micro_kernel import tile_shape
from gradsmith.ir import symbol
from gradsmith.target import host_target, resolve_target
from tests.backends.cpu.gemm.test_kernel import FORMS, assert_exact, product

WIDE = replace(host_target(), vector_bytes=64, registers=32, l2_bytes=32 << 10)


@pytest.mark.parametrize(
    ("cpu", "rows", "columns", "shape"),
    [
        ("x86-64-v4", 600, 512, (6, 4)),
        ("x86-64-v4", symbol("n"), 96, (8, 3)),
        ("x86-64-v4", symbol("n"), 32, (8, 2)),
        ("x86-64-v4", symbol("n"), 10, (8, 1)),
        ("x86-64-v4", symbol("n"), symbol("m"), (6, 4)),
        ("x86-64-v4", 0, 0, (6, 4)),
        ("x86-64-v3", symbol("n"), 32, (6, 2)),
        ("x86-64-v3", symbol("n"), 5, (8, 1)),
    ],
)
def test_a_narrow_result_gets_a_narrow_tile(cpu, rows, columns, shape):
    assert tile_shape(resolve_target(cpu), "float32", rows, columns) == shape


@pytest.mark.parametrize("form", FORMS[::3])
@pytest.mark.parametrize("columns", [7, 29, 93])
def test_narrow_tiles_cover_the_product(form, columns):
    program = product(form, {"m": "m", "n": columns, "k": "k"}, WIDE)
    for rows, depth in ((131, 300), (7, 3), (1, 0)):
        assert_exact(program, form, {"m": rows, "n": columns, "k": depth})


@pytest.mark.parametrize(
    "cpu", ["x86_64-linux-gnu:x86-64-v3", "x86_64-linux-gnu:x86-64-v4", "aarch64-linux-gnu"]
)
def test_the_sums_stay_in_registers(cpu):
    assembly = product(FORMS[0], {"m": "m", "n": 128, "k": 256}, cpu).dumps()["assembly"]
    start = assembly.index("multiply_float32:")
    lines = assembly[start : assembly.index(".Lfunc_end", start)].splitlines()
    products = [n for n, line in enumerate(lines) if "fmadd" in line or "fmla" in line]
    between = lines[products[0] : products[-1]]
    assert not [x for x in between if "sp" in x and ("mm" in x or "\tq" in x)]
