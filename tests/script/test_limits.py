"""Short texts that describe enormous things. Without its limit, each would hang the parser."""

import pytest

import gradsmith as gs
from gradsmith.script import limits
from tests.script.texts import function_of, round_trip, text_of


def repeated(first, step, times=80):
    return " | ".join([first, *[step] * times, "return x"])


BINOMIALS = ", ".join(f"d{i} + 1" for i in range(40))
DECLARED = " | ".join(f"d{i} = T.int64()" for i in range(40))
BODIES = {
    "long sum": "return " + " + ".join(["x"] * 100_000),
    "nested calls": "return " + "R.exp(" * 150 + "x" + ")" * 150,
    "minus signs": "return " + "-" * 100_000 + "x",
    "power": "return x * 9**9**9",
    "squared integer": repeated("a = 3", "a = a * a"),
    "squared dimension": repeated("a = n + 1", "a = a * a"),
    "power of a dimension": "a = (n + 1) ** 100000 | return x",
    "nested quotients": repeated("a = n", "a = (a * 3 + n) // 2 + a // (n + 1)"),
    "product of a shape": f"{DECLARED} | return R.reshape(x, ({BINOMIALS}))",
    "squared size": repeated("a = x", "a = R.reshape(R.reshape(a, (-1, 1)) * R.flatten(a), -1)"),
    "doubled list": repeated("a = [1]", "a = [a, a]"),
    "joined list": repeated("a = [1]", "a = a + a"),
    "doubled tuple": repeated("a = x", "a = (a, a)"),
    "deep tuple": repeated("a = x", "a = (a,)"),
    "doubled type": repeated("a = x.type", "a = R.Tuple(a, a)"),
    "filled constant": 'return R.const(0, "float32", shape=(2**20, 2**20))',
    "many lines": "pass | " * limits.MOST_LINES + "return x",
    "long list": "return R.const([" + "1," * limits.MOST_PUNCTUATION + "])",
    "long product": "return " + "x@" * limits.MOST_PUNCTUATION + "x",
    "huge divisor": "a = n // 2**40 // 2**40 | return x",
}


@pytest.mark.parametrize("case", BODIES)
def test_it_is_refused_with_its_limit(case):
    with pytest.raises(gs.Error, match="the limit is"):
        function_of(BODIES[case])


@pytest.mark.parametrize("body", ["a = 'ab' * 2**40", "a = [1] * 2**40", "a = 1 << 2**40"])
def test_nothing_can_be_repeated(body):
    with pytest.raises(gs.Error):
        function_of(f"{body} | return x")


@pytest.mark.parametrize("use", ["R.zeros({})", "R.const({})", "x + {}", "({},)"])
def test_an_array_that_takes_no_memory_is_never_written_out(use):
    with pytest.raises(gs.Error, match="is for attributes"):
        function_of("return " + use.format('R.array(1, "int64", shape=(2**40,))'))


def test_a_shape_cannot_grow_without_bound_inside_an_op():
    shape = tuple(f"d{i}" for i in range(40))
    with pytest.raises(gs.Error, match="the limit is"):
        function_of('return R.pad(x, 1, "reflect")', f"x: R.Tensor({shape})")


@pytest.mark.parametrize("prefix", ["f", "Rf", "fr"])
def test_an_f_string_is_refused_before_python_reads_it(prefix):
    with pytest.raises(gs.Error, match="f-string, as line 4"):
        function_of(f"a = '#' | return {prefix}'" + "{x}" * 500_000 + "'")


def test_text_may_look_like_an_f_string():
    body = r""" '''It's f"''' | R.func_attr({"f": 'a\' f'})  # f" | return x""".strip()
    assert function_of(body).attrs == {"f": "a' f"}


@pytest.mark.parametrize(
    "body",
    [
        repeated("t = R.split(x, 3, 1)", "a = R.concat(t)", times=6),
        "t = R.split(x, 30) | return x",
    ],
)
def test_bindings_are_counted_however_they_arise(monkeypatch, body):
    monkeypatch.setattr(limits, "MOST_BINDINGS", 20)
    with pytest.raises(gs.Error, match="too many bindings"):
        function_of(body)


def test_the_data_of_constants_does_not_count_as_code(monkeypatch):
    monkeypatch.setattr(limits, "MOST_CODE_CHARACTERS", 1000)
    body = f'return R.const("{"0102" * 5000}", "uint8", shape=(10000,))'
    assert function_of(body).result.data.sum() == 15000
    with pytest.raises(gs.Error, match="characters of code"):
        gs.parse(text_of(body) + "#" * 1000)


def test_calls_of_later_functions_have_a_depth():
    method = "    @R.function\n    def f{}(x: R.Tensor(())):\n        return {}\n"
    methods = [method.format(i, f"M.f{i + 1}(x)") for i in range(500)] + [method.format(500, "x")]
    with pytest.raises(gs.Error, match="the limit is"):
        gs.parse("@I.ir_module\nclass M:\n" + "".join(methods))


def test_a_long_function_and_a_wide_tuple_are_within_them():
    params = gs.Var("params", [gs.TensorType(("n",))] * 4000)
    total = params[0]
    for index in range(4000):
        total = total + params[index]
    assert len(list(round_trip(gs.Function([params], total)).bindings)) == 8001
