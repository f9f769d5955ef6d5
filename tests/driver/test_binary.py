from dataclasses import replace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.driver import binary
from gradsmith.driver.fingerprint import fingerprint
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Expr, Graph, located
from gradsmith.ir.origin import Origin
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.lower.sizes import SizeHints
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import resolve_target

NATIVE = CompileOptions(resolve_target("native"))
X = np.arange(4, dtype="float32")


def routine_of(body, shape=("n",), dtype="float32", **origin):
    x = gs.Var("x", gs.TensorType(shape, dtype))
    with located(Origin(**origin)):
        return Routine(Graph((x,), body(x)))


def checked(x):
    size = x.shape[0]
    return gs.op.check_finite(gs.op.require(x * 2, size // 2 - 1, "{} is short", (size,)), "it")


def test_a_hit_compiles_nothing_and_gives_what_compiling_gives(monkeypatch):
    Program(routine_of(checked, layer="head", file="old.py", line=3))(Memory(), X)
    moved = routine_of(checked, layer="head", file="new.py", line=7)
    options = replace(NATIVE, hints=SizeHints.of(dict.fromkeys(moved.symbols, len(X))))
    expected = binary._compile(moved, options)
    monkeypatch.delattr(binary, "lower")
    assert binary.build(moved, options) == expected
    program = Program(moved)
    np.testing.assert_array_equal(program(Memory(), X), X * 2)
    with pytest.raises(FloatingPointError, match=r"new\.py:7: in head\nit is inf"):
        program(Memory(), X + np.inf)
    with pytest.raises(gs.Error, match="1 is short"):
        program(Memory(), X[:1])


def test_profiles_name_the_layers_of_their_own_model():
    for layer in ("first", "second"):
        (kernel,) = Program(routine_of(gs.op.exp, layer=layer)).profile(Memory(), X)
        assert kernel.layers == (layer,)


def test_a_redefined_composite_is_compiled_again():
    def define(factor):
        @gs.composite
        def cached_inner(x: Expr) -> Expr:
            return x * factor

        @gs.composite
        def cached_outer(x: Expr) -> Expr:
            return cached_inner(x) + 1

        return cached_outer

    for factor in (2, 3):
        result = Program(routine_of(define(factor)))(Memory(), X)
        np.testing.assert_array_equal(result, X * factor + 1)


def test_whatever_changes_the_code_changes_the_key():
    bodies = [
        lambda x: x * 0.0,
        lambda x: x * -0.0,
        lambda x: x - 1,
        lambda x: 1 - x,
        lambda x: gs.op.sum(x, axis=0),
        lambda x: gs.op.sum(x, axis=1),
        lambda x: gs.op.split(x, 2)[0],
        lambda x: gs.op.split(x, 2)[1],
    ]
    routines = [routine_of(body, (2, 2)) for body in bodies]
    routines += [routine_of(gs.op.exp, (n,), t) for n in (2, "n") for t in ("float32", "float64")]
    plain = routines[0]
    (x,), result = plain.graph
    routines.append(plain._replace(checks=(gs.op.check_finite(result),)))
    for role in (Role.STATE, Role.FROZEN):
        layout = plan_state([StateVar(name, result.type, role) for name in "ab"], plain)
        routines += [plain._replace(layout=layout, reads={x: name}) for name in "ab"]
        routines += [plain._replace(layout=layout, writes={name: result}) for name in "ab"]
    options = [CompileOptions(resolve_target(name)) for name in ("x86-64", "x86-64-v3")]
    changes = {"dropped": (1,), "precision": "bfloat16", "profiled": True}
    changes["hints"] = SizeHints((("n", 16),))
    options += [replace(options[0], **{name: value}) for name, value in changes.items()]
    keys = {fingerprint(routine, each).key for routine in routines for each in options}
    assert len(keys) == len(routines) * len(options)
