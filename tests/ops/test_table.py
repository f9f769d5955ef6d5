"""Every check on every row of the op table. The rows are in cases_*.py; see table.py."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ir import Call, postorder
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.ir.graph import flatten
from gradsmith.ops.definition import public_ops
from tests.ops.running import both_runners
from tests.ops.table import concrete, leaves

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
    for case in import_module(f"tests.ops.{path.stem}").CASES
]
STEP = 1e-6


@both_runners
@pytest.mark.parametrize("case", CASES, ids=str)
def test_value(case, runner):
    run = runner(case.module, "main")
    for _, sizes, args in case.samples():
        results = zip(leaves(run(*args)), case.expected(args, sizes), strict=True)
        for (actual, desired), declared in zip(results, flatten(case.result), strict=True):
            assert actual.dtype == numpy_dtype(declared.dtype)
            assert actual.shape == desired.shape == concrete(declared.shape, sizes)
            if is_float(declared.dtype):
                largest = np.abs(desired[np.isfinite(desired)]).max(initial=0)
                gs.testing.assert_allclose(actual, desired, 0, case.precision * largest)
            else:
                np.testing.assert_array_equal(actual, desired)


def slope(case, args, sizes, cotangents, position, direction):
    """The central difference of the expected results, in float64, along one direction."""
    ends = []
    for step in (STEP, -STEP):
        moved = [*args]
        moved[position] = np.asarray(args[position].astype(np.float64) + step * direction)
        results = zip(
            case.expected(moved, sizes, case.surrogate), flatten(case.result), strict=True
        )
        ends.append([y.astype(np.float64) for y, declared in results if is_float(declared.dtype)])
    pairs = zip(*ends, cotangents, strict=True)
    return sum(np.sum((high - low) * dy.astype(np.float64)) for high, low, dy in pairs) / (2 * STEP)


@both_runners
@pytest.mark.parametrize("case", [case for case in CASES if case.wanted], ids=str)
def test_gradient(case, runner):
    run = runner(case.module, "pullback")
    for rng, sizes, args in case.samples():
        cotangents = [
            np.asarray(rng.standard_normal(concrete(dy.shape, sizes))).astype(numpy_dtype(dy.dtype))
            for dy in case.cotangents
        ]
        for position, gradient in zip(case.wanted, run(*args, *cotangents), strict=True):
            assert (gradient.dtype, gradient.shape) == (args[position].dtype, args[position].shape)
            gradient = np.asarray(gradient, np.float64)
            # A random direction sees every element. Vector tails go wrong at the last one, so it
            # also gets a direction, and a tolerance, of its own.
            last = (np.arange(gradient.size) == gradient.size - 1).reshape(gradient.shape)
            for direction in (*rng.standard_normal((2, *gradient.shape)), last):
                expected = slope(case, args, sizes, cotangents, position, direction)
                scale = np.linalg.norm(direction) * max(np.abs(gradient).max(initial=0), 1)
                allowed = max(2 * case.precision, 1e-7) * scale
                assert abs(np.sum(gradient * direction) - expected) <= allowed, (position, sizes)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_script_round_trip(case):
    gs.assert_structural_equal(gs.parse(case.module.script()), case.module)


def test_every_op_has_a_row():
    builtin = set(public_ops())
    assert sorted(builtin - {case.op.name for case in CASES}) == []


def test_every_row_calls_its_op():
    for case in CASES:
        calls = (node for node in postorder([case.result]) if isinstance(node, Call))
        assert case.op in {call.op for call in calls}, case
