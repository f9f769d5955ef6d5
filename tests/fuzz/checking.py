"""What must hold of every random program."""

from collections import Counter
from dataclasses import replace

import numpy as np

import gradsmith as gs
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import postorder
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.passes.simplify import simplify
from gradsmith.runtime.threads.pool import set_num_threads
from gradsmith.target import host_target, resolve_target, runs_here
from tests.fuzz.bounds import values_and_bounds
from tests.fuzz.graphs import data
from tests.fuzz.guarded import Guarded, concrete

_LEVELS = {name: resolve_target(name) for name in ("x86-64", "x86-64-v3", "x86-64-v4")}
# LLVM builds any width from the instructions at hand, so other machines' schedules run here too.
TARGETS = {name: target for name, target in _LEVELS.items() if runs_here(target)} | {
    "wide": replace(host_target(), vector_bytes=64, registers=32, dots_bfloat16=True),
    "neon-shaped": replace(
        host_target(), vector_bytes=16, registers=32, l2_bytes=32 << 10, dots_bfloat16=True
    ),
    "scalar": replace(host_target(), vector_bytes=0, l2_bytes=16 << 10),
}


def wrong_elements(actual, desired, bound):
    if actual.dtype.kind in "biu":
        return (actual != desired) & (bound == 0)
    with np.errstate(all="ignore"):
        error = np.abs(actual.astype(np.float64) - desired.astype(np.float64))
    return ~(error <= bound) & np.isfinite(bound) & (actual != desired)


def _bits(array):
    """The bytes of `array`, with every NaN alike."""
    return np.where(array != array, np.zeros((), array.dtype), array).tobytes()


def _expected(routine, values, sizes):
    """The value and bound of each result and write, or None if the call must fail."""
    try:
        expected = values_and_bounds(routine.values, values, sizes)
    except (gs.errors.ShapeError, IndexError):
        return None
    simple = simplify(expand(routine.values))
    if Kind.SCATTER not in map(kind_of, postorder([simple])):
        return expected
    # Simplifying moves a scatter's terms, so the order that it chooses has an allowance too.
    moved = values_and_bounds(simple, values, sizes)
    return [(value, a + b) for (value, a), (_, b) in zip(expected, moved, strict=True)]


def _compare(routine, outcome, expected, values):
    results, slots, skipped = outcome
    assert (results is None) == (expected is None), "only one of the two ways failed"
    for var, name in routine.reads.items():
        if results is None or name not in routine.writes:
            assert _bits(slots[name]) == _bits(values[var]), f"{name} changed"
    if results is None:
        return []
    outputs = [*results, *(slots[name] for name in routine.writes)]
    assert all(np.isfinite(new).all() for new in outputs[len(results) :]), "a slot is not finite"
    bounded = [np.isfinite(desired) & np.isfinite(bound) for desired, bound in expected]
    assert not skipped or not all(x.all() for x in bounded[len(results) :]), "a needless skip"
    # An element that would not be finite keeps its old value.
    expected = expected[: len(results)] + [
        (desired, np.where(np.isfinite(desired), bound, np.inf))
        for desired, bound in expected[len(results) :]
    ]
    for number, (actual, (desired, bound)) in enumerate(zip(outputs, expected, strict=True)):
        wrong = wrong_elements(actual, desired, bound)
        assert not wrong.any(), (
            f"output {number} is wrong in {wrong.sum()} of {wrong.size} elements, first at "
            f"{np.argwhere(wrong)[0]}: {actual[wrong][0]}, not {desired[wrong][0]} "
            f"within {bound[wrong][0]}"
        )
    return [_bits(output) for output in outputs]


def function_of(sample):
    return gs.Function(sample.routine.graph.params, sample.routine.values)


def check(sample, targets):
    """Raise on any fault. Returns how many elements were checked, by how tight the bound was."""
    routine, rng, tally = sample.routine, np.random.default_rng(sample.seed), Counter()
    module = gs.IRModule.from_expr(function_of(sample))
    gs.assert_structural_equal(gs.parse(module.script()), module)
    # Half of the programs skip dead rows however little that saves.
    options = {"hints": sample.hints} | ({"row_intensity": 0} if sample.seed % 2 else {})
    compiled = {
        name: Guarded(routine, CompileOptions(TARGETS[name], **options)) for name in targets
    }
    for sizes in sample.sizes:
        shapes = {x: concrete(x.shape, sizes) for x in routine.graph.params}
        if any(size < 0 for shape in shapes.values() for size in shape):
            continue
        values = {x: data(rng, shape, x.dtype) for x, shape in shapes.items()}
        expected = _expected(routine, values, sizes)
        for desired, bound in expected or ():
            close = bound <= 0.02 * (np.abs(desired.astype(np.float64)) + 1)
            tally.update(all=bound.size, exact=(bound == 0).sum(), close=close.sum())
        for name, run in compiled.items():
            try:
                bits = []
                # Bytes of 0xFF are NaN in every float type.
                for threads, poison in ((1, 0xFF), (2, 0x7B)):
                    set_num_threads(threads)
                    outcome = run(values, sizes, poison, at_end=threads == 1)
                    bits.append(_compare(routine, outcome, expected, values))
                assert bits[0] == bits[1], "one thread and two differ"
            except AssertionError as error:
                raise AssertionError(f"{name}, {sizes}: {error}") from None
            finally:
                set_num_threads(None)
    return tally
