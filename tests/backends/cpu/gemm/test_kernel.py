from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import host_target, resolve_target
from tests.fuzz.guarded import Guarded
from tests.training.models import var

FORMS = ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn"]
# With a small cache, small products are cut in every way that large ones are.
CRAMPED = replace(host_target(), l2_bytes=32 << 10)
PAIRED = replace(host_target(), vector_bytes=64, registers=32, dots_bfloat16=True)


def product(form, sizes, target, dtype="float32"):
    terms = form.split("->")[0].split(",")
    params = tuple(var(f"x{n}", [sizes[c] for c in term], dtype) for n, term in enumerate(terms))
    result = gs.op.contract(*(x.astype("float32") for x in params), form)
    return Program(Routine(Graph(params, result)), CompileOptions(resolve_target(target)))


def assert_exact(program, form, sizes, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    terms = form.split("->")[0].split(",")
    arrays = [rng.integers(-9, 10, [sizes[c] for c in term]) for term in terms]
    found = program(Memory(), *(x.astype(dtype) for x in arrays))
    np.testing.assert_array_equal(found, np.einsum(form, *arrays))


@pytest.mark.parametrize("form", FORMS)
def test_the_mc_kc_and_nc_blocks_cover_the_product(form):
    program = product(form, {"m": 131, "n": 1237, "k": "k"}, CRAMPED)
    for depth in (300, 1, 0):
        assert_exact(program, form, {"m": 131, "n": 1237, "k": depth})


@pytest.mark.parametrize("form", FORMS)
def test_bfloat16_terms_are_paired_at_any_depth(form):
    program = product(form, {"m": 13, "n": 70, "k": "k"}, PAIRED, "bfloat16")
    for depth in (1100, 65, 32, 17, 1, 0):
        assert_exact(program, form, {"m": 13, "n": 70, "k": depth}, ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("target", "instruction", "dtype", "is_used"),
    [
        ("x86_64-linux-gnu:znver4", "vdpbf16ps", "bfloat16", True),
        ("x86_64-linux-gnu:znver4", "vdpbf16ps", "float16", False),
        ("x86_64-linux-gnu:cascadelake", "vdpbf16ps", "bfloat16", False),
        ("aarch64-linux-gnu:neoverse-v1", "bfdot", "bfloat16", True),
    ],
)
def test_the_dot_instruction_is_used_where_it_exists(target, instruction, dtype, is_used):
    program = product(FORMS[0], {"m": "m", "n": 128, "k": 256}, target, dtype)
    assert (instruction in program.dumps()["assembly"]) == is_used


def test_packing_a_quantized_matrix_by_columns_reads_no_scale_past_its_end():
    """Its last MR blocks lie beyond the last group of 32 columns."""
    codes, scales = var("codes", (70, 160), "int8"), var("scales", (70, 5), "bfloat16")
    x = var("x", (70, 130))
    result = gs.op.contract(gs.op.dequantize(codes, scales, 130), x, "km,kn->mn")
    run = Guarded(Routine(Graph((codes, scales, x), Tuple([result]))), CompileOptions(PAIRED))
    rng = np.random.default_rng(0)
    values = {each: rng.integers(-9, 10, each.shape) for each in (codes, scales, x)}
    given = {each: array.astype(each.dtype) for each, array in values.items()}
    (found,), _, _ = run(given, {}, poison=0xFF, at_end=True)
    weight = values[codes] * values[scales].repeat(32, axis=1)
    np.testing.assert_array_equal(found, weight[:, :130].T @ values[x])
