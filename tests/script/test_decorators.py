import dataclasses
import linecache
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.ops.interpreter import evaluate
from gradsmith.script import I, R, T
from tests.script.texts import function_of, round_trip

WIDTH = 3
SOURCE = """from gradsmith.script import R
@R.function
def f(x: R.Tensor((2,))):
    return -x
print(f.ret_type)
"""


def run(module, name, *arrays):
    params, result = module.graph(name)
    return evaluate(result, dict(zip(params, map(np.float32, arrays), strict=True)))


def test_the_enclosing_scope_supplies_constants_types_functions_and_composites():
    config, offset = SimpleNamespace(scale=2.0), np.arange(3, dtype=np.float32)
    vector = R.Tensor((WIDTH,), dtype="float32")

    @gs.composite
    def cube(x):
        return x * x * x

    @R.function
    def negate(x: R.Tensor(("n",))):
        return -x

    def two_levels_down():
        @I.ir_module
        class Module:
            reused = negate

            @R.function
            def main(x: vector) -> vector:
                return gs.op.add(cube(negate(x)) * config.scale, offset) + Module.reused(x)

        return Module

    assert run(two_levels_down(), "main", [1, 2, 3]).tolist() == [-3, -17, -55]


def test_functions_call_siblings_in_any_order_at_their_own_sizes():
    @I.ir_module(check_well_formed=False)
    class Module:
        """A docstring."""

        @R.function(pure=True)
        def main(x: R.Tensor(shape=(T.int64(2), 3), dtype="float32")):
            cls = Module
            flat: R.Tensor((6,), "float32") = cls.flatten(x)
            return Module.flatten(R.reshape(flat, R.shape([3, 2])))

        @R.function(private=True)
        def flatten(x: R.Tensor(("a", "b"))) -> R.Tensor(None, "float32", ndim=1):
            a, b = T.int64(), T.int64()
            return R.reshape(x, (a * b,)) * a

    assert run(round_trip(Module), "main", np.ones((2, 3))).tolist() == [6] * 6


def test_a_method_of_an_ordinary_class_is_a_lone_function():
    @dataclasses.dataclass(frozen=True)
    class Holder:
        rows = "n"

        @R.function
        def f(x: R.Tensor((rows, 3)), y: R.Tensor((rows, 3))):
            return x + y

    gs.assert_structural_equal(Holder.f, function_of("return x + y"))


def test_relax_spellings_of_the_imports():
    from gradsmith.script import ir, ir_module, relax, tir
    from gradsmith.script.parser import relax as parser_relax

    assert (ir, relax, tir, parser_relax, ir_module) == (I, R, T, R, I.ir_module)
    assert R.nn.relu is gs.op.nn.relu and R.add is gs.op.add
    assert R.Tensor(("n", 3), "int64") == gs.TensorType(("n", 3), "int64")


def test_an_error_has_the_file_the_line_and_its_text():
    with pytest.raises(gs.Error, match="cannot broadcast") as caught:

        @R.function
        def f(x: R.Tensor((2,)), y: R.Tensor((3,))):
            return x + y

    file, line, text = caught.value.where.rsplit(":", 2)
    assert (file, text) == (__file__, " return x + y")
    assert linecache.getline(file, int(line)).strip() == "return x + y"


def test_python_functions_are_not_run():
    calls = []

    def helper(x):
        calls.append(x)

    with pytest.raises(gs.Error, match="cannot call 'helper'"):

        @R.function
        def f(x: R.Tensor((2,))):
            return helper(x)

    assert not calls


def test_a_variable_from_outside_is_refused():
    stray = gs.Var("stray", R.Tensor((2,)))
    with pytest.raises(gs.Error, match="uses stray without defining it"):

        @R.function
        def f(x: R.Tensor((2,))):
            return x + stray


def test_lost_source_is_explained():
    with pytest.raises(gs.Error, match=r"(?s)cannot find the source of f.*gs\.parse"):
        exec(compile(SOURCE, "<stdin>", "exec"), {})


def test_a_notebook_cell_has_source(monkeypatch, capsys):
    cell = (len(SOURCE), None, SOURCE.splitlines(keepends=True), "<cell 1>")
    monkeypatch.setitem(linecache.cache, "<cell 1>", cell)
    exec(compile(SOURCE, "<cell 1>", "exec"), {})
    assert capsys.readouterr().out == "float32[2]\n"


def test_a_command_line_has_source():
    done = subprocess.run([sys.executable, "-c", SOURCE, "extra"], capture_output=True, text=True)
    assert done.stdout == "float32[2]\n", done.stderr


@pytest.mark.parametrize(
    "misuse",
    [lambda: R.function(3), lambda: I.ir_module(len), lambda: R.function(fast=1), R.dataflow],
)
def test_misused_words_are_errors(misuse):
    with pytest.raises(gs.Error):
        misuse()
