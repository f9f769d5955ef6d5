import contextlib
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradsmith as gs
from gradsmith.ir.dims import Symbol
from gradsmith.ops.definition import public_ops
from gradsmith.ops.interpreter import evaluate
from tests.script.texts import function_of, round_trip, text_of

X, Y = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[2, 2, 2], [1, 5, 9]])
MODULE = """\
import numpy as np
import gradsmith as gs
from gradsmith.script import ir as I, relax as rx, tir as T

HIDDEN = 2 * 2

@I.ir_module
class Net:
    I.module_attrs({"param_num": 1})

    @rx.function
    def backbone(x: rx.Tensor(("n", 3)), w: gs.TensorType((3, HIDDEN))):
        n = T.int64()
        with rx.dataflow():
            y: rx.Tensor((n, 4), "float32") = gs.op.tanh(x @ w)
            z = rx.reshape(Net.twice(y)[0], (n * 2, -1))
            rx.output(z)
        return z

    @rx.function
    def twice(x: rx.Tensor(("m", "k"))) -> rx.Tuple(rx.Tensor(("m", "k"))):
        return (x * rx.const(2, "float32"),)
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return -x * 2 + y / 4 - 1", -X * 2 + Y / 4 - 1),
        ("return x**2 // y % 3", X**2 // Y % 3),
        ("return ((x < y) & ~(x == y)).astype(x.dtype)", X < Y),
        ("x = x + y | x += y | x, y = y, x | return y", X + 2 * Y),
        ("t = (x, (y, [x + y])) | return t[1][-1][0]", X + Y),
        ("a, (b, c) = x, (y, -y) | return R.concat([a, *(b, c)], axis=1)", np.hstack([X, Y, -Y])),
        ("a, b, c = R.split(x, 3, axis=1) | return c - a", np.full((2, 1), 2)),
        ("return x / x.type.shape[0] * x.struct_info.shape[1]", X / 2 * 3),
        ("n, unused = T.int64(), T.int64() | return R.reshape(x, (3, n))", X.reshape(3, 2)),
        ("return R.reshape(x, x.shape[::-1] + (min(1, 2),))", X.reshape(3, 2, 1)),
        ("k = 4 | return x * k**-0.5 * len(x.shape)", X),
        ('"Doc." | pass | a: R.Tensor = x | b: R.Tensor(ndim=2) = a | return b', X),
        ("a = -x | with R.dataflow(): b = -a; R.output(b) | c = b + a | return c", 0 * X),
    ],
)
def test_forms_compute_what_python_would(body, expected):
    params, result = round_trip(function_of(body)).graph()
    actual = evaluate(result, dict(zip(params, (X, Y), strict=True)), {Symbol("n"): 2})
    np.testing.assert_array_equal(actual, np.float32(expected), strict=True)


def test_nested_calls_are_bound_innermost_first():
    function = function_of("return R.exp(-x) + R.tanh(y)")
    assert [value.op.name for _, value in function.bindings] == ["negative", "exp", "tanh", "add"]
    assert {value.origin.line for _, value in function.bindings} == {3}


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("a = -x | return a +", 4, "invalid syntax"),
        ("return z", 3, "z is not defined"),
        ("return R.nn.missing(x)", 3, "no op named 'nn.missing'"),
        ("return R.add( | x, | x @ y, | )", 5, "matmul"),
        ("a: R.Tensor((2, 3)) = x | return a", 3, r"a is float32\[n, 3\], not the declared"),
        ('a: R.Tensor(dtype="int32") = x | return a', 3, "not the declared"),
        ("with R.dataflow(): x = -x | return x", 4, "x is local to a dataflow block"),
        ("with R.dataflow(): R.output(x) | return x", 3, "variables of its block"),
        ("with R.dataflow(): a = x; R.output(a); b = x | return a", 3, "last statement"),
        ("with R.dataflow(): return x", 3, "last statement"),
        ("k = T.int64() | return R.zeros((k,), 'float32')", 4, "dimension k is in no parameter"),
        ("a, b = x, y, x | return a", 3, "3 values into 2"),
        ("return (x, y)[2]", 3, "no entry 2"),
        ("return x[0]", 3, "only tuples are indexed"),
        ("x[0] = y | return x", 3, "only names"),
        ("R.exp(x) | return x", 3, "not used"),
        ("a = -x", 2, "must end by returning"),
        ("for i in x: pass | return x", 3, "kind of statement"),
        ("return x if y else y", 3, "kind of expression"),
        ("return x * (1 / n)", 3, "dim_value"),
        ("return x * (1 // 0)", 3, "by zero"),
        ("return x.args", 3, "but no args"),
        ("return R.add.rules", 3, "cannot read the attribute"),
        ("return R._ops", 3, "no op named"),
        ("return open('file', 'w')", 3, "open is not defined"),
    ],
)
def test_errors_show_the_file_and_the_line(body, line, message):
    text = text_of(body)
    with pytest.raises(gs.Error, match=message) as caught:
        gs.parse(text, "net.py")
    assert caught.value.where == f"net.py:{line}: {text.splitlines()[line - 1].strip()}"


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('x: rx.Tensor(("n", 3))', "x", "parameter x needs a type"),
        ('x: rx.Tensor(("n", 3))', "x: rx.Tensor(ndim=2)", "needs a type with a shape"),
        ("HIDDEN))):", "HIDDEN)) = 1):", "cannot have defaults"),
        ("w: gs", "x: gs", "same name"),
        ('Tuple(rx.Tensor(("m", "k")', 'Tuple(rx.Tensor(("k", "m")', "but declares"),
        ("Net.twice(y)", "Net.twice(y, y)", "takes 1 arguments"),
        ("Net.twice(y)", "Net.thrice(y)", "no function thrice"),
        ("return (x *", "return (Net.backbone(x, x) *", "recursive: backbone -> twice -> backbone"),
        ("def twice", "def backbone", "already has a function"),
        ("@I.ir_module\n", "", "must have one decorator"),
        ("2 * 2", "np.ones(3)", "np is not defined"),
        ("2 * 2", "gs.compile", "cannot use gradsmith.compile"),
        ("HIDDEN = 2 * 2", "print(1)", "only imports, constants"),
        ("HIDDEN = 2 * 2", text_of("return x") + "HIDDEN = 4", "not several"),
        (MODULE, "# nothing", "defines no module"),
    ],
)
def test_faulty_modules_are_refused(before, after, message):
    with pytest.raises(gs.Error, match=message):
        gs.parse(MODULE.replace(before, after))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MODULE.replace("\n", "\r\n").replace("    ", "\t"),
        MODULE.replace("\n", "\r"),
        MODULE.replace("        with", "\t\twith"),
        re.sub("(?m)^(?=.)", "  ", MODULE),
        MODULE.encode("utf-8-sig"),
        MODULE.encode("utf-16"),
    ],
    ids=["windows", "returns", "mixed tabs", "margin", "utf-8", "utf-16"],
)
def test_text_reads_alike_however_it_was_saved(text):
    gs.assert_structural_equal(gs.parse(text), gs.parse(MODULE))


@pytest.mark.parametrize("text", [None, b"\xff\x00\x80", "x = '\0'", "x = '\ud800'"])
def test_what_is_not_text_is_refused(text):
    with pytest.raises(gs.Error):
        gs.parse(text)


@pytest.mark.parametrize(
    "place",
    [
        "HIDDEN = {}\n@R.function\ndef f(x: R.Tensor(())): return x",
        "@R.function(name={})\ndef f(x: R.Tensor(())): return x",
        "@R.function\ndef f(x: {}): return x",
        "@R.function\ndef f(x: R.Tensor([{!r}])): return x",
        "@R.function\ndef f(x: R.Tensor(()) = {}): return x",
        "@R.function\ndef f(x: R.Tensor(())): return {}",
        "@I.ir_module\nclass M({}): pass",
        "@T.prim_func\ndef f(x: T.Buffer(())): return {}",
    ],
)
def test_no_text_is_executed(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text("open('ran', 'w').close()")
    for code in ("open('ran', 'w')", "__import__('helper')", "helper.width"):
        with contextlib.suppress(gs.Error):
            gs.parse("import helper\n" + place.format(code))
    assert not (tmp_path / "ran").exists()


TOKENS = re.findall(r'"[^"]*"|\w+|\s+|.', MODULE)
SPARE = [
    "-1",
    "0",
    "1e999",
    "2**62",
    "None",
    "()",
    "[]",
    "{}",
    "''",
    "*",
    "int",
    "R.sum",
    "x.shape",
]
WORDS = [position for position, token in enumerate(TOKENS) if re.match(r'["\w]', token)]
edits = st.tuples(
    st.sampled_from(WORDS) | st.integers(0, len(TOKENS) - 1),
    st.sampled_from([TOKENS[position] for position in WORDS] + SPARE) | st.text(max_size=4),
)


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(st.lists(edits, min_size=1, max_size=2))
def test_a_damaged_script_gives_our_error_or_a_valid_module(changes):
    text = "".join({**dict(enumerate(TOKENS)), **dict(changes)}.values())
    module = None
    with contextlib.suppress(gs.Error):
        module = gs.parse(text)
    assert module is None or gs.well_formed(module)


OPS = sorted(public_ops())
ARGUMENTS = [
    "x", "x", "y", "k", "b", "s", "[x, y]", "[k]", "n", "n - 1", "0", "1", "2", "-1", "2**62",
    "0.5", "1e999", "None", "True", "()", "(0,)", "(1, 1)", "(n, 3)", "[[1, 2]]", "'int32'",
    "'ab,cb->ac'", "{}",
]  # fmt: skip
OPERANDS = (
    'x: R.Tensor(("n", 3)), y: R.Tensor(("n", 2, 4, 4)), k: R.Tensor(("n",), "int64"), '
    'b: R.Tensor((), "bool"), s: R.Tensor(())'
)


def test_any_op_on_any_arguments_gives_our_error_or_a_valid_function():
    draw = random.Random(0)
    for name in OPS * 8:
        op = public_ops()[name]
        given = op.parameters[: draw.randint(len(op.parameters) - len(op.defaults), 20)]
        args = (draw.choice("xxykbs" if each.role == "tensor" else ARGUMENTS) for each in given)
        with contextlib.suppress(gs.Error):
            function = function_of(f"return R.{name}({', '.join(args)})", OPERANDS)
            assert gs.well_formed(function)


def test_a_decorated_function_may_call_grad():
    @gs.script.R.function
    def gradient(x: gs.TensorType((3,))):
        return gs.grad(gs.op.sum(x * x), x)

    found = gs.testing.interpret(gs.IRModule.from_expr(gradient), "main", [1, 2, 3])
    assert found.tolist() == [2, 4, 6]
