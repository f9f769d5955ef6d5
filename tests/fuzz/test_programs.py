"""A quick run of the random programs, and proof that their checks can fail."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import gradsmith as gs
from gradsmith.backends.cpu import rows
from gradsmith.ir import Tuple, postorder
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from tests.fuzz.bounds import values_and_bounds
from tests.fuzz.checking import TARGETS, check, function_of, wrong_elements
from tests.fuzz.graphs import sample
from tests.ops.running import tensor


@pytest.mark.parametrize("target", TARGETS)
def test_seeded_programs(target):
    for seed in range(list(TARGETS).index(target), 80, len(TARGETS)):
        print(f"python -m tests.fuzz --programs 1 --seed {seed} --target {target} --show")
        check(sample(random.Random(seed)), [target])


@settings(
    max_examples=40, deadline=None, derandomize=True, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(st.randoms(use_true_random=False, note_method_calls=False), st.sampled_from(list(TARGETS)))
def test_programs_that_shrink(choices, target):
    program = sample(choices)
    note(function_of(program).script())
    check(program, [target])


def test_programs_hold_every_kind_of_kernel():
    roots = [expand(sample(random.Random(seed)).routine.values) for seed in range(100)]
    kinds = {kind_of(node) for node in postorder(roots)}
    names = "ELEMENTWISE REINDEX REDUCE CONTRACT GATHER SCATTER SCAN CHECK DECODE"
    assert kinds >= {Kind[name] for name in names.split()}


def test_a_loop_that_drops_its_tail_is_caught(monkeypatch):
    whole = rows.vector_loop
    monkeypatch.setattr(
        rows, "vector_loop", lambda name, n, lanes, *rest: whole(name, n - n % lanes, lanes, *rest)
    )
    with pytest.raises(AssertionError, match="is wrong in"):
        for seed in range(10):
            check(sample(random.Random(seed)), ["wide"])


def test_bounds_are_zero_for_exact_sums_and_small_for_rounded_ones():
    x, data = tensor(50), np.arange(50, dtype="float32") / 4
    root = Tuple([gs.op.sum(x * x), gs.op.sum(gs.op.tanh(x))])
    (squares, none), (total, bound) = values_and_bounds(root, {x: data}, {})
    assert (squares, none) == (40425 / 16, 0)
    assert not wrong_elements(np.tanh(data).cumsum()[-1:], total, bound).any()
    for wrong in (total * 1.0001, np.nan):
        assert wrong_elements(np.array([wrong], "float32"), total, bound).all()


@pytest.mark.parametrize(("at_end", "offset"), [(True, 100), (False, -1)])
@pytest.mark.posix
def test_one_byte_outside_a_fence_crashes(at_end, offset):
    code = (
        "import ctypes, resource; from tests.fuzz.guarded import fenced;"
        f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); block = fenced(100, 0, {at_end});"
        f"ctypes.string_at(block.ctypes.data + {offset}, 1)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_a_wide_convolution_is_exact_on_exact_data_and_else_close():
    x, w = tensor(1, 16, 6, 6), tensor(16, 16, 3, 3, name="w")
    noise = np.random.default_rng(0)
    data = {each: noise.integers(-4, 5, each.shape).astype("float32") for each in (x, w)}
    root = Tuple([gs.op.nn.conv2d(each, w) for each in (x, gs.op.tanh(x))])
    (_, none), (y, bound) = values_and_bounds(root, data, {})
    assert not none.any()
    assert 0 < bound.min() <= bound.max() < np.abs(y).max() / 500
