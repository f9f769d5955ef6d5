import numpy as np
import pytest

import gradsmith as gs
from gradsmith.driver import binary
from gradsmith.driver.fingerprint import fingerprint
from gradsmith.driver.pipeline import Source
from gradsmith.ir import Expr, Graph, located
from gradsmith.ir.origin import Origin
from gradsmith.lower.memory.state import Slot, StateLayout, plan_state
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import resolve_target

NATIVE = resolve_target("native")
X = np.arange(4, dtype="float32")


def graph_of(body, shape=("n",), dtype="float32", **origin):
    x = gs.Var("x", gs.TensorType(shape, dtype))
    with located(Origin(**origin)):
        return Graph((x,), body(x))


def source_of(*args, **kwargs):
    return Source(graph_of(*args, **kwargs), StateLayout({}), {}, {})


def checked(x):
    size = x.shape[0]
    return gs.op.check_finite(gs.op.require(x * 2, size // 2 - 1, "{} is short", (size,)), "it")


def test_a_hit_compiles_nothing_and_gives_what_compiling_gives(monkeypatch):
    binary.build(source_of(checked, layer="head", file="old.py", line=3), NATIVE)
    moved = source_of(checked, layer="head", file="new.py", line=7)
    expected = binary._compile(moved, NATIVE, False)
    monkeypatch.delattr(binary, "lower")
    assert binary.build(moved, NATIVE) == expected
    program = Program(moved.graph)
    np.testing.assert_array_equal(program(Memory(), X), X * 2)
    with pytest.raises(FloatingPointError, match=r"new\.py:7: in head\nit is inf"):
        program(Memory(), X + np.inf)
    with pytest.raises(gs.Error, match="1 is short"):
        program(Memory(), X[:1])


def test_profiles_name_the_layers_of_their_own_model():
    for layer in ("first", "second"):
        (kernel,) = Program(graph_of(gs.op.exp, layer=layer)).profile(Memory(), X)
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
        result = Program(graph_of(define(factor)))(Memory(), X)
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
    sources = [source_of(body, (2, 2)) for body in bodies]
    sources += [source_of(gs.op.exp, (n,), t) for n in (2, "n") for t in ("float32", "float64")]
    graph = sources[0].graph
    for frozen in (False, True):
        layout = plan_state([Slot(name, graph.result.type, frozen) for name in "ab"], graph, {})
        sources += [Source(graph, layout, {graph.params[0]: name}, {}) for name in "ab"]
        sources += [Source(graph, layout, {}, {name: graph.result}) for name in "ab"]
    sources.append(sources[0]._replace(dropped=(1,)))
    targets = [resolve_target(name) for name in ("x86-64", "x86-64-v3")]
    keys = {fingerprint(source, target).key for source in sources for target in targets}
    assert len(keys) == len(sources) * len(targets)
