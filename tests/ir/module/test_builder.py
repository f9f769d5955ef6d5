import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.script import I, R

x, y = (gs.Var(name, R.Tensor(("n", 3), "float32")) for name in "xy")


def test_it_builds_what_the_script_does():
    bb = gs.BlockBuilder()
    with bb.function("half", attrs={"inline": True}):
        half = bb.emit_func_output(x / 2, [x])
    with bb.function("main", [x, y]):
        with bb.dataflow():
            total = bb.emit(op.exp(x) + op.tanh(y), "total")
            alias = bb.emit_output(total)
            pair = bb.emit_output((total, half(total)))
        bb.emit_func_output([-alias, pair])

    @I.ir_module
    class Expected:
        @R.function
        def half(a: R.Tensor(("m", 3))):
            R.func_attr({"inline": True})
            return a / 2

        @R.function
        def main(a: R.Tensor(("m", 3)), b: R.Tensor(("m", 3))):
            with R.dataflow():
                left = R.exp(a)
                right = R.tanh(b)
                total = left + right
                alias = total
                halved = Expected.half(total)
                pair = (total, halved)
                R.output(alias, pair)
            negated = -alias
            return negated, pair

    gs.assert_structural_equal(bb.get(), Expected)
    assert gs.well_formed(bb.get())
    assert bb.get()["main"].params == (x, y)
    assert total.name_hint == "total"


def test_a_shared_call_is_bound_once_where_it_is_visible():
    shared = op.exp(x)
    bb = gs.BlockBuilder()
    with bb.function("main", x):
        with bb.dataflow():
            bb.emit(shared * shared)
            first = bb.emit_output(-shared)
        bb.emit_func_output(first + shared)
    names = [[value.op.name for _, value in block.bindings] for block in bb.get()["main"].blocks]
    assert names == [["exp", "multiply", "negative"], ["exp", "add"]]


def test_a_function_of_nested_calls_is_one_dataflow_block():
    @R.function
    def expected(a: R.Tensor(("n", 3))):
        with R.dataflow():
            out = R.exp(-a)
            R.output(out)
        return out

    function = gs.Function([x], op.exp(-x))
    gs.assert_structural_equal(function, expected)
    assert function.ret_struct_info == function.ret_type == x.type
    assert list(gs.IRModule.from_expr(function)) == ["main"]
    assert list(gs.IRModule.from_expr(function.with_attr("global_symbol", "f"))) == ["f"]


def leak(bb):
    with bb.dataflow():
        local = bb.emit(-x, "local")
    bb.emit(-local)


def nest(bb):
    with bb.dataflow(), bb.dataflow():
        pass


def end_early(bb):
    with bb.dataflow():
        bb.emit_func_output(x)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (leak, "local is local to a dataflow block"),
        (nest, "do not nest"),
        (end_early, "after the dataflow block"),
        (lambda bb: None, "has no result"),
        (lambda bb: bb.emit_output(x), "inside `with bb.dataflow"),
        (lambda bb: bb.emit_func_output(x + y), "uses y without defining it"),
        (lambda bb: bb.emit_func_output(x, [x]), "parameters of main once"),
        (lambda bb: [bb.emit_func_output(x), bb.emit(x)], "cannot follow"),
        (lambda bb: bb.function("main").__enter__(), "already has a function"),
    ],
)
def test_misuse_is_an_error_that_leaves_the_builder_usable(misuse, message):
    bb = gs.BlockBuilder()
    with pytest.raises(gs.Error, match=message), bb.function("main", [x]):
        misuse(bb)
    with pytest.raises(gs.Error, match=r"inside `with bb\.function"):
        bb.emit(x)
    with bb.function("main", [x]):
        bb.emit_func_output(x)
    assert list(bb.get()) == ["main"]
